"""Files of `torch.save` in both directions, with the real PyTorch as the oracle."""

import argparse
import collections
import io
import json
import random
import shutil
import subprocess
import warnings
import zipfile

import numpy as np
import pytest

import gpuio
from gpuio import FormatError
from tests import gpu
from tests.formats.torch_files import zipped

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore::UserWarning"),  # PyTorch calls much of this experimental.
]

ON_GPU = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda:0", marks=ON_GPU)]
WHERE_SAVED = {"cpu": {"device": "cpu"}, "cuda:0": {}}
"""With these keywords, a load puts each tensor on the device that it was saved from."""
OLD_DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8"),
]
NEW_DTYPES = [
    *("uint16", "uint32", "uint64", "complex32", "bits16", "float4_e2m1fn_x2"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"),
]


@pytest.fixture(scope="module")
def blocking():
    with gpuio.Context(blocking=True) as ctx:
        yield ctx


def bits_of(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.is_complex() and plain.element_size() == 16:
        plain = torch.view_as_real(plain)
    return plain.view(getattr(torch, f"int{8 * plain.element_size()}")).tolist()


def described(value, storages, has_views):
    """Return all that can be seen of a value. `storages` numbers the storages that it has met."""

    def describe(item):
        return described(item, storages, has_views)

    if isinstance(value, dict):
        attributes = describe(vars(value)) if hasattr(value, "__dict__") else None
        return type(value), [(describe(k), describe(v)) for k, v in value.items()], attributes
    if isinstance(value, list | tuple):
        return type(value), list(map(describe, value))
    if torch.is_storage(value):
        return type(value), value.tolist()
    if not isinstance(value, torch.Tensor):
        return type(value), value
    kind = type(value), value.dtype, value.device, value.layout, value.requires_grad
    if value.is_nested:
        return kind, list(map(bits_of, value.unbind()))
    if value.is_meta:
        return kind, value.shape, value.stride()
    if value.is_quantized:
        return kind, value.qscheme(), value.int_repr().tolist(), value.dequantize().tolist()
    if value.layout != torch.strided:
        is_coalesced = value.is_sparse and value.is_coalesced()
        return kind, is_coalesced, value._nnz(), value.detach().to_dense().tolist()
    if not has_views:
        return kind, value.shape, bits_of(value)
    storage = value.untyped_storage()
    number = storages.setdefault(storage.data_ptr(), len(storages)) if value.numel() else None
    view = number, storage.nbytes(), value.storage_offset(), value.stride(), value._base is None
    return kind, value.shape, bits_of(value), view, value.is_conj(), describe(vars(value))


def assert_alike(found, expected, has_views=True):
    assert described(found, {}, has_views) == described(expected, {}, has_views)


def training_state(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(20, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 20)
    ).to(device)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(6, device=device)).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "parameters": dict(model.named_parameters(remove_duplicate=False)),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7]).state_dict(),
        "rng": [torch.get_rng_state(), random.Random(0).getstate()],
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1, requires_grad=True), (1, None): 2**80, 2.5: -(2**31)},
        "text": ["", "é\ud800", b"\0\xff", bytearray(b"x"), {1, "a"}, 1 - 2j, float("inf"), True],
        "torch": [
            torch.Size([2, 3]),
            torch.device("cuda:1"),
            torch.device("cpu"),
            torch.sparse_csr,
        ],
        torch.float16: {torch.per_tensor_affine: torch.tensor(3, device=device)},
    }


def unusual_tensors(device):
    torch.manual_seed(0)
    dense = torch.randn(4, 6, device=device).relu()
    scales, zeros = torch.rand(4, device=device) + 0.1, torch.arange(4, device=device)
    twice = torch.tensor([[1, 1, 0]], device=device)
    state = {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor(twice, dense[:3], (5, 6)),
        "compressed": [dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 3))],
        "sparse parameter": torch.nn.Parameter(dense.to_sparse()),
        "by tensor": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8).t(),
        "by channel": torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        "meta": torch.empty(2, 3, device="meta").T,
        "nested": torch.nested.nested_tensor([dense[:1], dense[1:]]),
        "conjugate": torch.randn(3, dtype=torch.complex64, device=device).conj(),
        "empty": [torch.empty(0, 3, device=device), torch.empty(2, 0, device=device)],
        "channels last": dense.reshape(1, 4, 2, 3).contiguous(memory_format=torch.channels_last),
    }
    state["negated"] = state["conjugate"].clone().conj().imag
    if device == "cpu":
        state["4 bits"] = torch.quantize_per_tensor(dense[:3, :5].clone(), 0.5, 1, torch.quint4x2)
        state["float zeros"] = torch.quantize_per_channel(dense, scales, scales, 0, torch.quint8)
    for name in OLD_DTYPES + NEW_DTYPES:
        state[name] = torch.randint(256, (2, 32), device=device).byte().view(getattr(torch, name))
    return state


def random_views(chance, device, count=12):
    """Return views of a few storages, with any offsets, and with strides that may overlap."""
    dtypes = torch.float32, torch.bfloat16, torch.int64
    storages = [(torch.arange(600, device=device) % 251).to(dtype) for dtype in dtypes]
    views = {}
    for number in range(count):
        shape = [chance.choice([0, 1, 1, 2, 3, 3, 4, 5]) for _ in range(chance.randrange(4))]
        strides = [chance.choice([0, 1, 1, 2, 3, 5, 15, 25]) for _ in shape]
        base = chance.choice([*storages, storages[0].clone()])
        views[f"view {number}"] = base.as_strided(shape, strides, chance.randrange(200))
    return views


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_load_gives_what_torch_load_gives(blocking, tmp_path, device, is_zip, protocol):
    state = {**training_state(device), "unusual": unusual_tensors(device)}
    if not is_zip:  # PyTorch cannot read back these from that format.
        for name in (*NEW_DTYPES, "nested"):
            del state["unusual"][name]
    state["storage"] = torch.arange(3, device=device)._typed_storage()
    state["parameters"]["1.bias"].note = state["a.b"].note = {"shard": torch.ones(2)}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(state, path := tmp_path / "last.ckpt", **options)
    found = blocking.load(path, framework="torch", **WHERE_SAVED[device])
    assert_alike(found, torch.load(path, weights_only=False))
    assert found["parameters"]["0.weight"] is found["parameters"]["2.weight"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("capture_bytes", ["16KiB", None])
def test_torch_load_reads_a_save(tmp_path, device, mmap, capture_bytes):
    state, path = {**training_state(device), **unusual_tensors(device)}, tmp_path / "x.pt"
    with gpuio.Context(blocking=True, capture_bytes=capture_bytes) as ctx:
        assert ctx.save(path, state, metadata={"note": "é"}) == path.stat().st_size
        assert_alike(
            ctx.load(path, framework="torch", **WHERE_SAVED[device]), state, has_views=False
        )
        assert ctx.inspect(path).metadata == {"note": "é"}
    found = torch.load(path, weights_only=True, mmap=mmap)
    assert_alike(found, state, has_views=False)
    assert_alike(found["model"], state["model"])
    assert found["parameters"]["0.weight"] is found["parameters"]["2.weight"]
    assert found["channels last"].stride() == state["channels last"].stride()
    assert zipfile.ZipFile(path).testzip() is None
    if unzip := shutil.which("unzip"):
        subprocess.run([unzip, "-tqq", path], check=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_any_views_load_whole_in_part_and_in_place(blocking, tmp_path, device, seed):
    views = random_views(chance := random.Random(seed), device)
    torch.save(views, path := tmp_path / "x.pt", _use_new_zipfile_serialization=seed % 3 > 0)
    expected = torch.load(path)
    if seed % 3 == 2:  # A zip tool has packed it again.
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
            members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        path.write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
    found = blocking.load(path, framework="torch", device=device)
    assert_alike(found, expected)

    names = chance.sample(list(views), 5)
    keys = {name: np.s_[1::2] for name in names[:2] if views[name].ndim}
    found = blocking.load(path, names=names, slices=keys, framework="torch", device=device)
    assert_alike(found, {n: views[n][keys.get(n, ...)] for n in names}, has_views=False)

    into = {name: torch.empty(view.shape, device=device) for name, view in views.items()}
    blocking.load(path, into=into, cast=True)
    assert_alike(into, {name: view.float() for name, view in views.items()}, has_views=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_saved_views_keep_their_values_and_share_a_tensor_that_holds_them(
    blocking, tmp_path, device, seed
):
    views = random_views(random.Random(seed), device)
    first = next(iter(views.values()))
    views["whole"] = first.as_strided((600,), (1,), 0)
    blocking.save(path := tmp_path / "x.pth", views)
    assert_alike(found := torch.load(path), views, has_views=False)
    assert zipfile.ZipFile(path).testzip() is None
    for each in (views, found):
        each["whole"] += 1
    assert_alike(found, views, has_views=False)


@pytest.mark.parametrize("framework", ["numpy", "jax", pytest.param("cupy", marks=ON_GPU)])
def test_views_come_in_any_framework(blocking, tmp_path, framework):
    pytest.importorskip(framework)
    views = {
        k: v for k, v in random_views(random.Random(1), "cpu").items() if v.is_floating_point()
    }
    views["conjugate"] = torch.randn(3, 2, dtype=torch.complex64).conj().T
    views["negated"] = torch.randn(3, dtype=torch.complex64).conj().imag
    torch.save(views, path := tmp_path / "x.pt")
    for name, found in blocking.load(path, framework=framework).items():
        on_host = np.asarray(found.get() if framework == "cupy" else found)
        assert str(on_host.dtype) == str(views[name].dtype).removeprefix("torch.")
        assert on_host.astype(complex).tolist() == views[name].to(torch.complex128).tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_resumes_in_place(blocking, tmp_path, device):
    saved = training_state(device)
    state = {"model": saved["model"], "lazy": torch.tensor([1j], device=device).conj(), "step": 7}
    torch.save(state, path := tmp_path / "x.pt")
    into = {"model": training_state(device)["model"], "lazy": state["lazy"] * 0, "step": 0}
    for tensor in into["model"].values():
        tensor.zero_()
    assert_alike(blocking.load(path, into=into), state, has_views=False)


@pytest.mark.parametrize("device", DEVICES)
def test_thousands_of_parameters_and_views_load(blocking, tmp_path, device):
    rows = [torch.full((2, 4), float(n), device=device) for n in range(1100)]
    state = [torch.nn.Parameter(row) if n % 2 else row.T for n, row in enumerate(rows)]
    torch.save(state, path := tmp_path / "x.pt")
    assert_alike(blocking.load(path, framework="torch", device=device), torch.load(path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_shards_load_by_their_index_or_their_folder(blocking, tmp_path, is_zip):
    state, files = training_state("cpu")["model"], {}
    for number, names in enumerate((list(state)[:3], list(state)[3:]), 1):
        files |= dict.fromkeys(names, file := f"pytorch_model-0000{number}-of-00002.bin")
        shard = {name: state[name] for name in names}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=is_zip)
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    for source in (index, tmp_path):
        found = blocking.load(source, framework="torch", device="cpu")
        assert_alike(dict(found), dict(state), has_views=False)


def test_one_tensor_goes_both_ways(blocking, tmp_path):
    tensor, path = torch.arange(6).reshape(2, 3).T, tmp_path / "x.pt"
    blocking.save(path, tensor)
    assert_alike(torch.load(path), tensor, has_views=False)
    torch.save(tensor, path)
    assert_alike(blocking.load(path, framework="torch", device="cpu"), torch.load(path))
    assert blocking.load(path, into=torch.zeros_like(tensor)).equal(tensor)


def test_a_file_with_no_checksums_or_another_alignment_loads(blocking, tmp_path, monkeypatch):
    config = pytest.importorskip("torch.utils.serialization.config")
    state, path = training_state("cpu"), tmp_path / "x.pt"
    with config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        torch.save(state, path)
    assert_alike(blocking.load(path, framework="torch", device="cpu"), torch.load(path))


def test_indices_that_reach_outside_a_tensor_are_refused(blocking, tmp_path):
    bad = torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)
    torch.save({"bad": bad}, path := tmp_path / "x.pt")
    with pytest.raises(FormatError, match=r"x\.pt: .*sparse tensor that is damaged"):
        blocking.load(path, framework="torch", device="cpu")

    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    nested._nested_tensor_strides()[1] = 1000
    torch.save(nested, path)
    with pytest.raises(FormatError, match="reaches beyond its values"):
        blocking.load(path, framework="torch", device="cpu")


def test_programs_and_other_objects_are_refused_by_name(blocking, tmp_path):
    module, path = torch.nn.Linear(2, 2), tmp_path / "x.pt"
    for value, name in (
        (module, r"torch\.nn\.modules\.linear\.Linear"),
        ({"args": argparse.Namespace(lr=1)}, r"argparse\.Namespace"),
        (collections.defaultdict(list), r"collections\.defaultdict"),
    ):
        for is_zip in (True, False):
            torch.save(value, path, _use_new_zipfile_serialization=is_zip)
            with pytest.raises(FormatError, match=name):
                blocking.load(path)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(module, torch.ones(2)), path)
    with pytest.raises(FormatError, match="TorchScript"):
        blocking.load(path)
