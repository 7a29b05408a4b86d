"""Whatever `torch.save` keeps, a save keeps. `torch.load` is the oracle."""

import collections
import io
import json
import pathlib
import random

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gpuio
from tests import gpu

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning")]

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "state_v2_torch.safetensors"
needs_gpu = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def file(tmp_path):
    return tmp_path / "x.safetensors"


@pytest.fixture
def plain():
    """A context that names no device."""
    with gpuio.Context() as ctx:
        yield ctx


def described(value):
    """Return plain data that differs if anything about two values does."""
    if isinstance(value, dict):
        items = [(repr(key), described(item)) for key, item in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "__match_args__", ()), [*map(described, value)]
    if isinstance(value, io.BytesIO):
        return value.getvalue(), value.tell()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if not isinstance(value, torch.Tensor):
        return type(value), value
    kind = type(value), value.dtype, value.layout, value.device, value.shape, value.requires_grad
    value = value.detach()
    if value.is_quantized:
        is_packed = value.dtype in (torch.quint4x2, torch.quint2x4)
        rest = value.q_per_channel_scales() if is_packed else value.dequantize()
        return kind, value.qscheme(), value.int_repr().tolist(), rest.tolist()
    if value.is_sparse:
        return kind, value.is_coalesced(), value._indices().tolist(), value._values().tolist()
    if value.layout != torch.strided:
        return kind, value.values().tolist(), value.cpu().to_sparse_coo()._indices().tolist()
    return kind, value.resolve_conj().resolve_neg().tolist()


def assert_kept(ctx, file, state, **options):
    torch.save(state, stream := io.BytesIO())
    expected = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    ctx.save(file, state)
    found = ctx.load(file, **options)
    assert described(found) == described(expected)
    with safe_open(file, "pt") as opened:
        sizes = {name: opened.get_tensor(name).nbytes for name in opened.keys()}  # noqa: SIM118
    assert sizes == {name: each.nbytes for name, each in ctx.inspect(file).tensors.items()}
    return found


def constants():
    dtypes = {torch.float16: 1, (torch.qint8, torch.Size([2])): 2, torch.device("cuda", 1): 3}
    others = [torch.bfloat16, torch.device("cpu"), torch.Size([]), torch.Size([2, 3])]
    return [dtypes, {torch.int8}, *others, torch.sparse_csr, torch.per_tensor_affine]


def sparse_tensors(device):
    dense = (torch.arange(48.0).reshape(2, 4, 6) % 3).to(device)
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], torch.ones(3, 2), (5, 2), device=device)
    csr = dense[0].to_sparse_csr()
    parts = csr.crow_indices().int(), csr.col_indices().flip(0).int(), csr.values()
    return {
        "coo": dense.to_sparse(),
        "repeated": repeated,
        "empty": [
            torch.zeros(3, 2, device=device).to_sparse(layout=each)
            for each in (torch.sparse_coo, torch.sparse_csr)
        ],
        "csr": csr,
        "unsorted": torch.sparse_csr_tensor(*parts, csr.shape, device=device),
        "hybrid": dense.to_sparse_csr(dense_dim=1),
        "batched": dense.to_sparse_csc(),
        "bsr": dense[0].to_sparse_bsr((2, 3)),
        "bsc": dense[0].to_sparse_bsc((2, 2)),
        "complex": (dense[0].double() * 1j).to_sparse(),
        "parameter": torch.nn.Parameter(dense.to_sparse()),
    }


def quantized_tensors(device):
    dense = torch.linspace(-3, 3, 15, device=device).reshape(3, 5)
    scales, zeros = torch.tensor([[0.125, 0.25, 0.5], [0, 1, 2]], device=device)
    made = {
        str(dtype): torch.quantize_per_tensor(dense, 0.125, 3, dtype)
        for dtype in (torch.qint8, torch.quint8, torch.qint32)
    }
    made["view"] = made["torch.qint8"].t()[1:]
    made["channels"] = torch.quantize_per_channel(
        dense, scales.double(), zeros.long(), 0, torch.qint8
    )
    for dtype in (torch.quint8, torch.quint4x2, torch.quint2x4) if device == "cpu" else ():
        made[f"float {dtype}"] = torch.quantize_per_channel(dense, scales, zeros, 0, dtype)
    return made


def dense_tensors(device):
    numbers = torch.arange(6.0, device=device).reshape(2, 3)
    wide = numbers.double() * (1 + 2j)
    return {
        "complex128": [wide, wide.conj(), wide.t(), wide[0, 1], wide.clone().conj().imag],
        "complex32": torch.view_as_complex(numbers.half().t().contiguous()).conj(),
        "parameters": [torch.nn.Parameter(numbers, each) for each in (True, False)],
        "leaf": numbers.clone().requires_grad_(),
        "empty": [torch.empty(0, 2, device=device), torch.empty(0)],
        "max": numbers.max(0),
    }


@pytest.mark.parametrize("make", [sparse_tensors, quantized_tensors, dense_tensors])
def test_every_kind_of_tensor_comes_back_as_pytorch_gives_it(plain, file, device, make):
    assert_kept(plain, file, make(device))


def test_constants_come_back_as_values_and_as_keys(plain, file):
    assert_kept(plain, file, constants())


def test_the_fixture_opens(plain):
    assert described(plain.load(FIXTURE)) == described(state_of_fixture())


def state_of_fixture():
    makers = sparse_tensors, quantized_tensors, dense_tensors
    return [constants(), *(make("cpu") for make in makers), np.arange(2)]


def test_a_sparse_tensor_is_pytorch_s_whatever_the_framework_and_follows_device(
    plain, file, device
):
    plain.save(file, {"w": torch.ones(1), "s": (saved := torch.eye(2).to_sparse_csr())})
    found = plain.load(file, framework="numpy")
    assert type(found["w"]) is np.ndarray and described(found["s"]) == described(saved)
    assert described(plain.load(file, device=device)["s"]) == described(saved.to(device))
    assert set(load_file(file)) == {"w", "s.values", "s.crow_indices", "s.col_indices"}


def test_parameters_are_plain_arrays_in_another_framework_and_are_filled_in_place(plain, file):
    plain.save(file, [torch.nn.Parameter(torch.ones(2))])
    assert described(plain.load(file, framework="numpy")) == described([np.ones(2, "f4")])
    assert plain.load(file, into=[torch.zeros(2)])[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("coo.indices", lambda a: a + 1),
        ("coo.indices", lambda a: a[:, ::-1]),
        ("coo.values", lambda a: a[1:]),
        ("csr.col_indices", lambda a: a + 1),
        ("csr.col_indices", lambda a: a - 2),
        ("csr.col_indices", lambda a: a.astype("i4")),
        ("csr.crow_indices", lambda a: a * 2),
        ("csr.crow_indices", lambda a: a[[0, 3, 2, 1, 4]]),
        ("csr.crow_indices", lambda a: a[[0, 4]]),
        ("bsr.values", lambda a: a[:, :0]),
        ("channels.integers", lambda a: a[1:]),
        ("channels.integers", lambda a: a.astype("i4")),
        ("channels.scales", lambda a: a[1:]),
    ],
)
def test_parts_that_disagree_are_refused(plain, file, device, name, change):
    key = name.partition(".")[0]
    plain.save(
        file, {key: (quantized_tensors if key == "channels" else sparse_tensors)(device)[key]}
    )
    with safe_open(file, "np") as opened:
        metadata, arrays = opened.metadata(), load_file(file)
    save_file(arrays | {name: change(arrays[name]).copy()}, file, metadata)
    with pytest.raises(gpuio.FormatError, match=r"x\.safetensors: .*tensor that is damaged"):
        plain.load(file)


def with_tree(file, tree, **tensors):
    stored = {"version": 2, "tree": tree, "host": list(tensors), "framework": None, "others": {}}
    save_file(tensors, file, {"gpuio.state": json.dumps(stored)})


def test_a_quantized_tensor_is_no_part_of_another(plain, file):
    quantized = {"quantized": ["qint32", [2], {"tensor": "w"}, 0.5, 0, None]}
    with_tree(file, [{"torch_bits": ["complex32", quantized]}], w=np.ones(2, "i4"))
    with pytest.raises(gpuio.FormatError, match="a part is not dense"):
        plain.load(file)


@pytest.mark.parametrize("name", ["load", "_dynamo", "float999"])
def test_a_constant_is_nothing_else_of_pytorch_s(plain, file, name):
    with_tree(file, [{"torch_constant": [name]}])
    with pytest.raises(gpuio.FormatError, match=f"'{name}', which this PyTorch lacks"):
        plain.load(file)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (torch.Generator, r"\['a'\] is of the type Generator.*get_state"),
        (lambda: torch.nn.Linear(1, 1), r"Linear.*its state_dict\(\)"),
        (lambda: torch.ones(1).untyped_storage(), "UntypedStorage"),
        (lambda: torch.empty(1, device="meta"), "'a'.*the device meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "'a'.*nested tensor"),
        (lambda: torch.ones(1, 1).to_mkldnn(), "'a'.*bytes are not its values"),
        (lambda: {torch.ones(1): 1}, "a tensor.*in a key"),
    ],
    ids=range(7),
)
def test_anything_else_is_refused_by_name(plain, file, make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        plain.save(file, {"a": make()})


@pytest.mark.parametrize("options", [{}, {"framework": "torch"}])
def test_random_states_beside_weights_come_back_as_they_were(plain, file, device, options):
    state = {"model": torch.nn.Linear(2, 2, device=device).state_dict()}
    state |= {"python": random.getstate(), "numpy": np.random.get_state()}
    state |= {"torch": torch.get_rng_state(), "generator": np.random.MT19937(1).state}
    state["cuda"] = torch.cuda.get_rng_state_all() if device != "cpu" else []
    found = assert_kept(plain, file, state, **options)
    torch.set_rng_state(found["torch"])
    torch.cuda.set_rng_state_all(found["cuda"])


def test_random_states_in_a_flat_dict_come_back_as_they_were(plain, file, device):
    state = dict(torch.nn.Linear(2, 2, device=device).named_parameters())
    state |= {"torch": torch.get_rng_state(), "numpy": np.random.get_state()[1]}
    torch.set_rng_state(assert_kept(plain, file, state)["torch"])


@pytest.mark.parametrize("name", ["last.ckpt", "pytorch_model.bin"])
def test_a_tensor_of_pytorch_s_gives_a_shared_suffix_its_format(plain, tmp_path, name):
    plain.save(tmp_path / name, {"model": {"w": torch.ones(1)}, "mean": np.ones(1)})
    assert torch.load(tmp_path / name, weights_only=True)["model"]["w"].item() == 1


def test_a_compressed_sparse_tensor_still_requires_a_gradient_in_a_pt_file(plain, tmp_path):
    plain.save(tmp_path / "x.pt", [torch.eye(2).to_sparse_csr().requires_grad_()])
    assert torch.load(tmp_path / "x.pt", weights_only=True)[0].requires_grad


@needs_gpu
def test_each_tensor_comes_back_in_its_own_framework(plain, file):
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    state = [cupy.ones(2), torch.ones(2).cuda(), torch.ones(2), np.ones(2), jax.numpy.ones(2)]
    plain.save(file, state)
    for new, old in zip(plain.load(file), state, strict=True):
        assert (type(new), new.device, new.tolist()) == (type(old), old.device, [1, 1])


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return {"blob": io.BytesIO(b"abc"), "dtype": self.weight.dtype, "seen": {1, b"a"}}

    def set_extra_state(self, state):
        self.restored = state


def test_a_training_run_resumes_exactly(plain, file, device):
    def begin():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 3, sparse=True), WithExtraState(3, 1))
        sgd = torch.optim.SGD(model.to(device)[0].parameters(), 0.1, momentum=0.9)
        adam, schedulers = torch.optim.AdamW(model[1].parameters()), torch.optim.lr_scheduler
        steps = [schedulers.MultiStepLR(sgd, [1, 3]), schedulers.CosineAnnealingLR(sgd, 9)]
        return {
            "model": model,
            "sgd": sgd,
            "adam": adam,
            "chained": schedulers.ChainedScheduler(steps),
            "cycle": schedulers.OneCycleLR(adam, 0.1, 20),
            "plateau": schedulers.ReduceLROnPlateau(adam),
            "scaler": torch.amp.GradScaler(torch.device(device).type),
        }

    def train(run):
        for token in (1, 4):
            run["model"].zero_grad()
            run["scaler"].scale(run["model"](torch.tensor([token], device=device)).sum()).backward()
            for name in ("sgd", "adam"):
                run["scaler"].step(run[name])
            run["scaler"].update()
            run["chained"].step(), run["cycle"].step(), run["plateau"].step(token)
        return described([each.data for each in run["model"].parameters()])

    train(first := begin())
    found = assert_kept(plain, file, {name: each.state_dict() for name, each in first.items()})
    assert found["sgd"]["state"][0]["momentum_buffer"].is_sparse
    for name, each in (second := begin()).items():
        each.load_state_dict(found[name])
    assert second["model"][1].restored["blob"].read() == b"abc"
    assert train(second) == train(first)


def test_a_quantized_model_gives_the_same_output(plain, file):
    def make(seed):
        torch.manual_seed(seed)
        layers = collections.OrderedDict(a=torch.nn.Linear(4, 4), b=torch.nn.Linear(4, 2))
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layers))

    first, second = make(0), make(1)
    second.load_state_dict(assert_kept(plain, file, first.state_dict()))
    assert torch.equal(first(torch.ones(1, 4)), second(torch.ones(1, 4)))
