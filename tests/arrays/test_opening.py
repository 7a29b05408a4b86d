"""Formats, sources and bad input."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import gpuio
from gpuio import FormatError
from tests import gpu
from tests.support import same, threads_and_descriptors

KEYS = [..., 3, (slice(None, None, -2), 1), ([4, 0], slice(1, 3)), (2, 1, 0)]


@pytest.fixture
def ctx():
    with gpuio.Context(device="cpu", cache_bytes="1MiB") as context:
        yield context


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", ">f8", ">c8", "?"])
def test_any_order_of_elements_and_of_bytes_gives_the_right_values(side, tmp_path, order, dtype):
    values = (np.arange(5 * 4 * 37) % 91 * (1 + 2j if "c" in dtype else 1)).reshape(5, 4, 37)
    np.save(path := tmp_path / "a.npy", model := values.astype(dtype, order=order))
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path, mode="r+") as data:
        assert data.dtype == model.dtype.newbyteorder("=")
        data.prefetch(1, 2)
        for key in KEYS * 2:
            assert_array_equal(side.get(data[key]).reshape(model[key].shape), model[key])
        for _ in range(2):
            assert_array_equal(side.get(data[side.put(np.array([4, 1]))]), model[[4, 1]])
        data[1:3] = side.put(model[3:].astype(data.dtype, order="C"))
    model[1:3] = model[3:]
    assert_array_equal(np.load(path), model, strict=True)


@pytest.mark.parametrize("dtype", ["S3", ">U2", ">M8[s]", [("id", ">i4"), ("x", "<f2", 3)]])
def test_the_host_takes_text_times_and_records_too(ctx, tmp_path, dtype):
    np.save(path := tmp_path / "a.npy", model := np.arange(40).astype(dtype))
    with ctx.array(path) as data:
        assert_array_equal(data[::-3], model[::-3])
        assert data[7] == model[7]


def test_a_tensor_of_a_safetensors_file(side, tmp_path):
    tensors = {
        "wte.weight": np.arange(600).reshape(50, 12).astype(ml_dtypes.bfloat16),
        "层 <b>": np.arange(7),
    }
    safetensors.numpy.save_file(tensors, path := tmp_path / "model.safetensors")
    with side.context(cache_bytes="1MiB") as ctx:
        for name, tensor in tensors.items():
            data = ctx.array(path, name=name)
            assert (data.shape, data.dtype) == (tensor.shape, tensor.dtype)
            assert side.get(data[[5, 1]]).tobytes() == tensor[[5, 1]].tobytes()
        with pytest.raises(KeyError, match=r"no tensor 'wte'. It has 2: .*wte\.weight"):
            ctx.array(path, name="wte")
        with pytest.raises(ValueError, match="say which tensor"):
            ctx.array(path)


def test_raw_bytes_need_no_shape(ctx, path, content):
    assert ctx.array(path).shape == content.shape
    data = ctx.array(path, dtype="u4", offset=3)
    assert (len(data), data.ndim, data.size * 4) == (content.size // 4, 1, data.nbytes)
    assert data[-1] == content[3:].view("u4")[-1]


def test_a_npy_file_is_known_without_its_suffix_and_is_raw_with_an_offset(ctx, table):
    renamed = table[1].rename(table[1].with_suffix(""))
    assert ctx.array(renamed).shape == table[0].shape
    assert bytes(ctx.array(renamed, offset=0)[:6]) == b"\x93NUMPY"


@pytest.mark.parametrize("transport", ["file", "nvme", "kvikio", "mem", "rdma"])
def test_every_transport_holds_an_array(side, request, tmp_path, table, transport):
    source, rows = f"{transport}://{tmp_path}/new.npy", table[0][:, :100]
    if transport == "kvikio":
        request.getfixturevalue("kvikio")
        source = tmp_path / "new.npy"
    elif transport == "mem":
        request.getfixturevalue("shm")
        source = "mem://localhost/new.npy"
    elif transport == "rdma":
        source = f"{request.getfixturevalue('remote')}/new.npy"
    ids = np.random.default_rng(0).integers(0, 4096, 300)
    engine = "kvikio" if transport == "kvikio" else "auto"
    with side.context(cache_bytes="1MiB", engine=engine) as ctx:
        with ctx.array(source, rows.shape, "f4", mode="w+") as data:
            data[:] = side.put(rows)
            data[ids] = -rows[ids]
        rows[ids] *= -1
        with ctx.array(source) as data:
            for key in (ids, ids, ..., slice(0, 9), slice(9, 18), slice(18, 27), -1):
                assert_array_equal(side.get(data[key]), rows[key])


def test_an_exposed_gpu_array_holds_one(side, shm, table):
    with side.context(cache_bytes="1MiB") as ctx:
        ctx.expose("mem://localhost/table", gpu.GpuArray(table[0]))
        with ctx.array("mem://localhost/table", table[0].shape, "f4") as data:
            assert_array_equal(side.get(data[[9, 2]]), table[0][[9, 2]])


@pytest.mark.parametrize(
    ("arguments", "error", "why"),
    [
        ({"shape": (10**6, 10)}, FormatError, r"data.bin: it is 9437307 bytes long"),
        ({"shape": 1, "offset": 10**8}, FormatError, "goes on to byte 100000001"),
        ({"offset": 10**8}, FormatError, "from offset 100000000"),
        ({"shape": (2**40, 2**40)}, FormatError, "bytes long"),
        ({"dtype": "f4"}, FormatError, "no whole number of float32"),
        ({"name": "x"}, FormatError, "data.bin"),
        ({"dtype": object}, (TypeError, ValueError), "object"),
        ({"dtype": "S0"}, (TypeError, ValueError), "dtype"),
        ({"dtype": "nonsense"}, TypeError, "nonsense"),
        ({"shape": (-1, 2)}, ValueError, "negative"),
        ({"shape": 1.5}, TypeError, "a shape is an integer"),
        ({"offset": -1}, ValueError, "negative"),
        ({"offset": 0, "name": "x"}, ValueError, "give one"),
        ({"mode": "w"}, ValueError, "unknown mode"),
        ({"mode": "w+"}, ValueError, "give its shape"),
        ({"mode": "w+", "shape": 1, "name": "x"}, ValueError, "not safetensors"),
        ({"mode": "w+", "shape": (2**40, 2**40)}, ValueError, "no file can hold"),
        ({"mode": "w+", "shape": 1, "framework": "tf"}, ValueError, "unknown framework"),
        ({"device": "tpu"}, ValueError, "unknown device"),
        ({"device": "cuda:0", "framework": "numpy"}, ValueError, "cannot be on"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(ctx, path, content, arguments, error, why):
    with pytest.raises(error, match=why):
        ctx.array(path, **arguments)
    assert same(path.read_bytes(), content)


def test_a_bad_file_is_named_and_closed(ctx, tmp_path, table):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "short.npy").write_bytes(table[1].read_bytes()[:-1])
    (tmp_path / "empty.npy").touch()
    ctx.array(table[1]).close()
    before = threads_and_descriptors()[1]
    for name in ("objects.npy", "short.npy", "empty.npy"):
        with pytest.raises(FormatError, match=name):
            ctx.array(tmp_path / name)
    with pytest.raises(FormatError, match=r"holds the shape \(4096, 128\) of float32"):
        ctx.array(table[1], dtype="f2")
    with pytest.raises(FileNotFoundError):
        ctx.array(tmp_path / "missing", mode="r+")
    with pytest.raises(IsADirectoryError):
        ctx.array(tmp_path)
    assert threads_and_descriptors()[1] <= before


@pytest.mark.parametrize(
    ("name", "start", "said"),
    [
        ("x.npz", b"PK\3\4", r"\.npz"),
        ("x.pt", b"PK\3\4", "torch"),
        ("x.gguf", b"GGUF\3\0\0\0", "GGUF"),
        ("x.parquet", b"PAR1\x15", "Parquet"),
    ],
)
def test_a_well_known_format_is_raw_bytes_only_if_that_is_asked_for(
    ctx, tmp_path, name, start, said
):
    (path := tmp_path / name).write_bytes(content := start.ljust(64, b"\0"))
    for shape in (None, 64) if path.suffix else (None,):
        with pytest.raises(FormatError, match=f"it is .*{said}.*give a dtype"):
            ctx.array(path, shape)
    for raw in ({"dtype": np.uint8}, {"offset": 0}):
        assert ctx.array(path, **raw)[...].tobytes() == content
