"""The files of `torch.save`, without PyTorch. `test_torch_oracle.py` compares with the real one."""

import collections
import enum
import io
import pickle
import random
import struct
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import gpuio
from gpuio import FormatError, UnavailableError
from gpuio.checkpoints import _fill, _framing_checksums
from gpuio.formats import _pickle, pytorch
from gpuio.formats.pickle_writer import pickle_of_tensor
from gpuio.formats.pytorch_writer import TorchArchive
from tests.checkpoints.files import assert_same, bytes_read, random_array, weights
from tests.formats.fuzz import parse
from tests.formats.torch_files import (
    WRITERS,
    Named,
    Reduced,
    Storage,
    deflated_file,
    members_of,
    new_file,
    old_file,
    tensor,
    view,
    zipped,
)
from tests.support import MiB, run_python
from tests.transports.objects.proxy import FaultProxy


@pytest.fixture
def blocking():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


@pytest.fixture
def put(tmp_path):
    def put(data, name="x.pt"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return put


def pickled(data):
    return zipped({"data.pkl": data})


def random_views(chance):
    """Return views with any offsets and strides, both for a file and as NumPy's arrays."""
    storages = [Storage(np.arange(900).astype(dtype)) for dtype in ("f4", "i2", "c8")]
    state, expected = {}, {}
    for name in map(str, range(10)):
        shape = tuple(chance.choice([0, 1, 2, 3, 4, 5, 6]) for _ in range(chance.randrange(4)))
        strides = tuple(chance.choice([0, 1, 1, 2, 3, 6, 36]) for _ in shape)
        storage, offset = chance.choice(storages), chance.randrange(300)
        state[name] = view(storage, offset, shape, strides)
        in_bytes = [stride * storage.array.itemsize for stride in strides]
        expected[name] = as_strided(storage.array[offset:], shape, in_bytes)
    return state, expected


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_nested_state_comes_back(blocking, put, write, protocol):
    model = collections.OrderedDict(w=tensor(weight := random_array((3, 4), "i8")))
    model._metadata = {"": {"version": 1}}
    plain = {
        "numbers": [0, 255, 65535, -1, 2**31, -(2**200), 1.5, 2j, True, None, np.float32(0.5)],
        "text": ("", "é" * 300, b"", b"\xff" * 300, bytearray(b"x"), {1, (2, 3)}, frozenset("a")),
        (1, b"k"): collections.Counter("aab"),
        "long": list(range(3000)),
    }
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.array(["MT19937"]),
        np.ones((2, 3, 2)).swapaxes(0, 1),
    ]
    state = {"model": model, "arrays": arrays, "file": io.BytesIO(b"abc"), **plain}
    found = blocking.load(path := put(write(state, protocol)))
    assert list(found) == list(state) and list(blocking.inspect(path).tensors) == ["model.w"]
    assert repr({key: found[key] for key in plain}) == repr(pickle.loads(pickle.dumps(plain)))
    assert_same(found["model"], {"w": weight})
    assert_same(dict(enumerate(found["arrays"])), dict(enumerate(arrays)))
    assert found["model"]._metadata == model._metadata and found["file"].read() == b"abc"


def test_the_pickles_of_python_2_are_understood(blocking, put):
    pairs = b"](](U\x01aI8589934592\ne](T\x02\0\0\0\xc3\xa9U\x01\xffee"
    data = b"\x80\x02ccollections\nOrderedDict\nq\x01" + pairs + b"\x85Rq\x02."
    assert blocking.load(put(pickled(data))) == {"a": 2**33, "é": b"\xff"}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(4))
def test_any_views_load_whole_in_part_and_in_place(side, put, write, seed, monkeypatch):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 64 << 2 * seed)
    state, expected = random_views(chance := random.Random(seed))
    path, keys = put(write(state)), {n: np.s_[..., ::-2] for n in expected if expected[n].ndim}
    with side.context() as ctx:
        assert_same(ctx.load(path, device="cpu"), expected)
        names = chance.sample(list(expected), 4)
        assert_same(ctx.load(path, names=names, device="cpu"), {n: expected[n] for n in names})
        with_axes = {name: expected[name] for name in keys}
        into = {name: side.put(np.zeros(a.shape, a.dtype)) for name, a in with_axes.items()}
        assert_same(ctx.load(path, into=into, names=list(into)), with_axes, side.get)
        found = ctx.load(path, names=list(keys), slices=keys)
        assert_same(found, {name: expected[name][key] for name, key in keys.items()}, side.get)


@pytest.mark.parametrize("write", [new_file, old_file])
def test_a_shared_storage_is_read_once_and_stays_shared(blocking, put, write):
    storage, half = Storage(np.arange(MiB, dtype="i4")), MiB // 2
    state = {
        "all": view(storage, 0, (1024, 1024), (1024, 1)),
        "transposed": view(storage, 0, (1024, 1024), (1, 1024)),
        "first": view(storage, 0, (4,), (1,)),
        "middle": view(storage, half, (4,), (1,)),
        "column": view(storage, 8, (2,), (half,)),
        "broadcast": view(storage, 7, (10**6, 10**6), (0, 0)),
    }
    loading = blocking.load(path := put(write(state)), wait=False)
    assert loading.ready("middle").result().tolist() == list(range(half, half + 4))
    found = loading.result()
    assert 4 * MiB < bytes_read(blocking) < 4.1 * MiB
    found["all"][0, 1] = -1
    assert found["transposed"][1, 0] == found["first"][1] == -1 and found["broadcast"][9, 9] == 7
    for names in (["first", "middle"], ["column"]):
        before = bytes_read(blocking)
        assert blocking.load(path, names=names)[names[-1]][-1] > half
        assert bytes_read(blocking) - before < 0.1 * MiB


@pytest.mark.parametrize("write", WRITERS)
def test_lazy_views_get_their_values(blocking, put, write):
    values = np.array([1 + 2j, 3 - 4j], "c8")
    state = {bit: view(Storage(values), 0, (2,), (1,), {bit: True}) for bit in ("conj", "neg")}
    path, expected = put(write(state)), {"conj": values.conj(), "neg": -values}
    assert_same(blocking.load(path), expected)
    assert_same(blocking.load(path, into={"conj": values * 0, "neg": values * 0}), expected)
    with pytest.raises(ValueError, match="differ in the file"):
        blocking.load(path, into=dict.fromkeys(state, values * 0))


def test_a_compressed_storage_is_inflated_once_for_many_views(blocking, put):
    storage = Storage(values := random_array((100, 1000), "i4"))
    path = put(deflated_file([view(storage, 1000 * n, (1000,), (1,)) for n in range(100)]))
    assert_array_equal(blocking.load(path, into=list(np.zeros_like(values))), values)
    assert bytes_read(blocking) < 2 * values.nbytes


def test_a_big_endian_file_is_swapped(blocking, put):
    values = np.arange(6).astype(">c8")
    state = {"a": view(shared := Storage(values), 1, (2,), (2,)), "b": view(shared, 0, (6,), (1,))}
    members = members_of({**state, "c": tensor(values.real.copy())}) | {"byteorder": b"big"}
    native = values.astype("c8")
    assert_same(
        blocking.load(put(zipped(members))), {"a": native[1:4:2], "b": native, "c": native.real}
    )


def test_tensors_of_the_host_stay_there_beside_those_of_a_gpu(on_gpu, put):
    values = np.arange(4)
    path = put(new_file({"weight": tensor(values, "cuda:3"), "rng": tensor(values)}))
    with gpuio.Context() as ctx:
        found = ctx.load(path)
    assert on_gpu.get(found["weight"]).tolist() == found["rng"].tolist() == [0, 1, 2, 3]


def test_a_value_that_needs_pytorch_fails_only_if_it_is_asked_for(blocking, put, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = put(new_file({"w": tensor(np.ones(2)), "dtype": Named("torch.float16")}))
    with pytest.raises(UnavailableError, match="holds a constant of PyTorch's"):
        blocking.load(path, framework="numpy")
    assert_same(blocking.load(path, names=["w"], framework="numpy"), {"w": np.ones(2)})


def test_plain_tensors_open_as_arrays(blocking, put):
    values = np.arange(12, dtype="f4")
    state = {
        "part": view(storage := Storage(values), 4, (2, 1, 4), (4, 99, 1)),
        "transposed": view(storage, 0, (4, 3), (1, 4)),
        "strided": view(storage, 0, (4,), (3,)),
    }
    for name in ("x.pt", "x.bin", "blob"):
        path = put(new_file(state), name)
        assert_array_equal(blocking.array(path, name="part")[1], [values[8:]])
        assert_array_equal(blocking.array(path, name="transposed")[1], values[1::4])
    assert_array_equal(blocking.array(put(old_file(tensor(values))))[3:5], values[3:5])
    for data, options, why in (
        (new_file(state), {"name": "strided"}, "is a view"),
        (deflated_file(state), {"name": "part"}, "is compressed"),
        (new_file(state), {"name": "part", "mode": "r+"}, "checksums"),
    ):
        with pytest.raises(FormatError, match=why):
            blocking.array(put(data), **options)
    assert blocking.array(put(values.tobytes(), "raw.bin")).shape == (48,)


@pytest.mark.parametrize("name", ["x.pt", "x.bin", "x.ckpt", "x.gguf"])
def test_safetensors_still_loads_under_these_suffixes(blocking, tmp_path, name):
    blocking.save(tmp_path / "saved", tensors := weights(2))
    assert_same(blocking.load(path := (tmp_path / "saved").rename(tmp_path / name)), tensors)
    assert blocking.array(path, name="layers.0.weight").shape == (64, 300)


@pytest.mark.parametrize("name", ["x.bin", "x.CKPT"])
def test_a_suffix_that_others_use_too_changes_nothing_for_their_arrays(blocking, tmp_path, name):
    moments = collections.namedtuple("Moments", "mean")(np.ones(2))
    blocking.save(path := tmp_path / name, {"moments": moments, "best": np.float32(0.5)})
    assert list(load_file(path)) == ["moments.0"]
    found = blocking.load(path)
    assert found["moments"].mean.tolist() == [1, 1] and type(found["best"]) is np.float32
    blocking.save(path, np.ones(2))
    assert np.load(path).tolist() == [1, 1]
    blocking.save(path, {"epoch": 3})  # Lightning may save a model that has no tensors.
    assert zipfile.is_zipfile(path)


@pytest.mark.parametrize("write", [new_file, old_file])
@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_a_file_is_run(blocking, put, tmp_path, write, protocol):
    made = tmp_path / "made"
    for name, arguments in (("os.mkdir", [str(made)]), ("builtins.open", [str(made), "w"])):
        path = put(write({"w": tensor(np.ones(2)), "x": Named(name)(*arguments)}, protocol))
        for call in (blocking.load, blocking.inspect):
            with pytest.raises(FormatError, match=rf"x\.pt: its pickle uses '{name}'"):
                call(path)
    assert not made.exists()


def doubled(value, times):
    for _ in range(times):
        value = (value, value)
    return value


def holding_itself():
    (items := []).append(items)
    return items


FOUR = Storage(np.ones(4, "f4"))
BAD_STATES = {
    "reaches beyond the 16 bytes": view(FOUR, 1, (4,), (1,)),
    r"shape \(2, 2\) reaches beyond": view(FOUR, 0, (2, 2), (3, 1)),
    "_rebuild_tensor_v2 in a way .* at 'w'": {"w": view(FOUR, 3, (2,), (-1,))},
    "no array's shape": view(FOUR, 0, (2**62, 2**62), (0, 0)),
    "holds collections.OrderedDict itself": [collections.OrderedDict],
    "NumPy's dtype 'O8'": np.array([None]),
    "holds itself": holding_itself(),
    "same values so often": doubled(tensor(np.ones(1)), 60),
    "hashes collide": {n * (2**61 - 1): n for n in range(1000)},
    "integer of 1126 bytes": 2**9000,
    r"would replace OrderedDict\.items": Reduced(collections.OrderedDict, (), {"items": 1}),
    "key that is mutable": Reduced(collections.OrderedDict, (), None, None, iter([([], 1)])),
}


@pytest.mark.parametrize("why", BAD_STATES)
def test_a_bad_state_is_refused_with_its_cause(blocking, put, why, monkeypatch):
    monkeypatch.setattr("gpuio.formats._torch_state.SPARE_WORK", 10_000)
    with pytest.raises(FormatError, match=rf"x\.pt: .*{why}"):
        blocking.load(put(new_file(BAD_STATES[why])))


def sparse_with(indices):
    layout = Named("torch.serialization._get_layout")("torch.sparse_coo")
    return Named("torch._utils._rebuild_sparse_tensor")(layout, (indices, indices, (1,)))


def many_calls(*reduction):
    return [Reduced(*reduction) for _ in range(2000)]


NAMES = dict.fromkeys(map(str, range(2000)))
COSTLY_STATES = {
    "a shape to quote": lambda: view(FOUR, 0, doubled(1, 60), ()),
    "shared arguments": lambda: many_calls(collections.OrderedDict, ((),) * 2000),
    "shared attributes": lambda: many_calls(collections.OrderedDict, (), NAMES | {"z": b"z"}),
    "repeated indices": lambda: sparse_with(view(FOUR, 0, (1, 2**33), (0, 0))),
    "rows with no columns": lambda: sparse_with(view(FOUR, 0, (2**33, 0), (0, 0))),
    "long numbers in a name": lambda: {doubled(2**8000, 14): tensor(np.ones(1))},
}


@pytest.mark.parametrize("kind", COSTLY_STATES)
def test_a_small_file_that_would_take_long_is_refused(kind):
    with pytest.raises(FormatError, match=r"so often|no array's shape|in a way that"):
        parse(pytorch.FORMAT, new_file(COSTLY_STATES[kind]()))


GOOD = members_of({"w": tensor(np.ones(4))})
BAD_FILES = {
    "100 levels deep": pickled(b"\x80\x02})" + b"\x85" * 100_000 + b"Ns."),
    "same values so often": pickled(b"\x80\x02})" + b"q\0h\0\x86" * 60 + b"Ns."),
    "damaged at byte 3": pickled(b"\x80\x02Nr\xff\xff\xff\x7f."),
    "it has no end": pickled(b"\x80\x02X\xff\xff\xff\x7f"),
    "protocol 6": pickled(b"\x80\x06N."),
    "uses 'os.getcwd'": pickled(b"(ios\ngetcwd\n."),
    "instruction b'\\\\x82'": pickled(b"\x80\x02\x82\x01."),
    "more instructions than the limit": pickled(b"\x80\x02" + b"N0" * 70_000 + b"N."),
    "lacks the storage '0'": zipped({"data.pkl": GOOD["data.pkl"]}),
    "has 8 bytes, and its pickle speaks of 32": zipped(GOOD | {"data/0": bytes(8)}),
    "data.pkl: .*CRC-32": zipped(GOOD).replace(b"\0\0\0w", b"\0\0\0v"),
    "data.pkl has 2097152 bytes": zipped({"data.pkl": bytes(2 * MiB)}, zipfile.ZIP_DEFLATED),
    "TorchScript": zipped(GOOD | {"constants.pkl": b""}),
    "no data.pkl": zipped({"version": b"3"}),
    "byte order is b'middle'": zipped(GOOD | {"byteorder": b"middle"}),
    "metadata has the version 2": zipped(GOOD | {pytorch.METADATA_NAME: b'{"version": 2}'}),
    "another size than its pickle says": old_file(tensor(np.ones(4)))[:-40] + bytes(48),
    "a pickle that torch.save did not write": pickle.dumps({"w": 1}),
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(blocking, put, why, monkeypatch):
    monkeypatch.setattr("gpuio.formats._torch_state.SPARE_WORK", 10_000)
    monkeypatch.setattr(_pickle, "MAX_INSTRUCTIONS", 120_000)
    with pytest.raises(FormatError, match=rf"x\.pt: .*{why}"):
        blocking.load(put(BAD_FILES[why]))


@pytest.mark.parametrize("write", WRITERS)
def test_a_download_that_is_cut_short_says_so(write):
    data = write({"w": tensor(np.ones(40)), "text": "x" * 5000})
    for length in range(20, len(data), 97):
        with pytest.raises(FormatError, match="cut short"):
            parse(pytorch.FORMAT, data[:length])


def test_a_value_that_is_used_many_times_is_decoded_once(blocking, put):
    found = blocking.load(put(new_file(doubled([1], 60))))
    assert found[0] is found[1]


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize("capture_bytes", [0, None])
def test_a_save_is_a_sound_archive_that_loads_again(side, tmp_path, capture_bytes, monkeypatch):
    monkeypatch.setattr(_framing_checksums, "HOST_CHUNK_BYTES", 1001)
    arrays = weights(3) | {"empty": np.ones((0, 2))}
    on_host = {"strided": arrays["layers.0.weight"][::2, ::-3], "big": np.arange(9, dtype=">i4")}
    on_host["fp8"] = np.ones(3, ml_dtypes.float8_e5m2)
    tensors = {name: side.put(array) for name, array in arrays.items()}
    plain = {"n": [1, -(2**70), 0.5, None, 1j, b"\xff", bytearray(2), {3}], (1, "k"): ("é",)}
    converted = {"to": [np.float32(0.5), np.bool_(1), Colour.RED, collections.defaultdict(list)]}
    state = {"tensors": tensors | on_host, "tied": tensors["layers.1.weight"], **plain, **converted}
    with side.context(capture_bytes=capture_bytes) as ctx:
        size = ctx.save(path := tmp_path / "x.pth", state, metadata={"by": "a test"})
        found = ctx.load(path, device="cpu")
        assert ctx.inspect(path).metadata == {"by": "a test"}
    assert size == path.stat().st_size < sum(a.nbytes for a in (arrays | on_host).values()) + 4096
    assert_same(found["tensors"], arrays | on_host | {"big": np.arange(9, dtype="i4")})
    assert found["tied"] is found["tensors"]["layers.1.weight"]
    assert {key: found[key] for key in plain} == plain and repr(found["to"]) == "[0.5, True, 1, {}]"

    content, archive = path.read_bytes(), zipfile.ZipFile(path)
    assert archive.testzip() is None
    for entry in filter(lambda entry: entry.file_size, archive.infolist()):
        start = (
            entry.header_offset
            + 30
            + sum(struct.unpack_from("<HH", content, entry.header_offset + 26))
        )
        descriptor = struct.unpack_from("<4sIII", content, start + entry.file_size)
        assert start % 64 == 0 and descriptor[1:] == (entry.CRC, entry.file_size, entry.file_size)


def test_tensors_may_change_once_a_save_is_captured(side, tmp_path):
    array, path = np.arange(MiB), tmp_path / "x.pt"
    (zeros := tmp_path / "zeros").write_bytes(bytes(array.nbytes))
    with side.context() as ctx:
        saving = ctx.save(path, {"a": (tensor := side.put(array))}, wait=False)
        saving.captured.result()
        ctx.read(zeros, tensor)
        saving.result()
        assert_same(ctx.load(path), {"a": array}, side.get)
    assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize(
    ("state", "error", "why"),
    [
        ({"a": [object()]}, TypeError, r"state\['a'\]\[0\] is of the type object"),
        ({"p": collections.namedtuple("Point", "x")(1)}, TypeError, "of the type Point"),
        ({"f": io.BytesIO()}, TypeError, r"weights_only=True.*\.safetensors"),
        ({"dates": np.zeros(1, "M8[s]")}, ValueError, "cannot hold 'dates'"),
        (holding_itself(), ValueError, "holds itself"),
        ([2**3000], ValueError, "the limit is 255"),
        (BAD_STATES["hashes collide"], ValueError, "hashes collide"),
    ],
)
def test_a_save_refuses_what_torch_load_would(blocking, put, state, error, why):
    with pytest.raises(error, match=why):
        blocking.save(path := put(b"earlier"), state, wait=False)
    assert path.read_bytes() == b"earlier"


def test_the_deepest_state_that_is_saved_also_loads(blocking, tmp_path):
    state = np.ones(1)
    for _ in range(100):
        state = {"k": state}
    blocking.save(path := tmp_path / "x.pt", state)
    assert repr(blocking.load(path)) == repr(state)


def test_an_archive_of_over_4_gib_is_read_by_both_readers(tmp_path):
    sizes = [5 << 30, 8]
    archive = TorchArchive(pickle_of_tensor("uint8", (sizes[0],)), sizes)
    with open(path := tmp_path / "x.pt", "wb") as file:  # The storages are holes.
        framing = io.BytesIO(archive.framing)
        for offset, nbytes in zip(archive.offsets.tolist(), sizes, strict=True):
            file.write(framing.read(offset - file.tell()))
            file.seek(nbytes, io.SEEK_CUR)
        file.write(framing.read())
    with zipfile.ZipFile(path) as other, gpuio.Context(device="cpu") as ctx:
        assert other.read("archive/version") == b"3\n"
        assert [other.getinfo(f"archive/data/{key}").file_size for key in (0, 1)] == sizes
        assert ctx.load(path, slices=np.s_[-3:]).tolist() == [0, 0, 0]


async def test_every_transport_serves_and_takes_a_file(ctx, remote, via, shm):
    tensors = weights()
    await ctx.save(target := f"{remote}/x.pt?{via}", tensors)
    assert_same(await ctx.load(target, device="cpu"), tensors)
    await ctx.write("mem://localhost/x", old_file({k: tensor(a) for k, a in tensors.items()}))
    await ctx.save("mem://localhost/x.pt", tensors)
    for source in ("mem://localhost/x", "mem://localhost/x.pt"):
        assert_same(await ctx.load(source, device="cpu"), tensors)
    with pytest.raises(FormatError, match="cut short"):
        await ctx.write("mem://localhost/y.pt", new_file({})[:-9])
        await ctx.load("mem://localhost/y.pt")


def test_a_region_serves_a_save_that_is_smaller_than_the_one_before(blocking, shm):
    for tensors in (weights(6), weights(2), weights(1, (2,))):
        blocking.save("mem://localhost/x.pt", tensors)
        assert_same(blocking.load("mem://localhost/x.pt"), tensors)


def test_a_save_still_loads_after_a_zip_tool_has_added_to_it(blocking, tmp_path):
    blocking.save(path := tmp_path / "x.pt", tensors := weights(2))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/notes.txt", "x" * 999)
        archive.comment = b"y" * 3000
    assert_same(blocking.load(path), tensors)


def test_the_simulator_serves_and_takes_a_file(sim):
    with gpuio.Context(device="cpu") as ctx:
        ctx.save("rdma://store/x.pt", tensors := weights(2))
        assert_same(ctx.load("rdma://store/x.pt"), tensors)


def test_a_header_takes_a_few_requests_however_many_storages_there_are(blocking, tmp_path):
    blocking.save(path := tmp_path / "x.pt", tensors := weights(200, (64, 64)))
    with FaultProxy() as server:
        url = server.put("/x.pt", path.read_bytes())
        assert len(blocking.inspect(url).tensors) == 200 and len(server.seen) <= 6
        assert_same(blocking.load(url), tensors)


def test_importing_gpuio_leaves_out_the_parser_and_the_writer():
    program = "import sys, gpuio; print(*filter(lambda n: n.startswith('gpuio.'), sys.modules))"
    imported = {name.rpartition(".")[2] for name in run_python(program).split()}
    late = {
        "_gguf_header",
        "_pickle",
        "_torch_state",
        "_torch_tensors",
        "pickle_writer",
        "pytorch_writer",
    }
    assert "pytorch" in imported and not imported & late
