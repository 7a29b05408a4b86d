"""GGUF files: those of our own test writer, and those of the package `gguf` as the oracle."""

import random
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio import FormatError
from gpuio.formats import _gguf_header, gguf
from tests.checkpoints.files import assert_same, random_array
from tests.formats import gguf_files as g
from tests.formats.fuzz import parse
from tests.formats.gguf_files import gguf_file
from tests.transports.objects.proxy import FaultProxy

ARRAYS = {"norm": np.arange(6, dtype="f4").reshape(2, 3), "q": random_array((3, 288), "u1")}
TENSORS = {
    "norm": (g.F32, (2, 3), ARRAYS["norm"].tobytes()),
    "q": (g.Q4_K, (3, 512), ARRAYS["q"].tobytes()),
}


@pytest.fixture
def blocking():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


def random_value(chance, kind, depth=0):
    if kind == g.STRING:
        return "".join(chance.choices("aé\0語\udcff", k=chance.choice([0, 1, 5, 700])))
    if kind == g.ARRAY:
        item = chance.choice([*g.CODES, g.STRING, g.STRING, *[g.ARRAY] * (3 - depth)])
        count = chance.choice([0, 1, 3, 3 if depth or item == g.ARRAY else 300])
        return item, [random_value(chance, item, depth + 1) for _ in range(count)]
    code = g.CODES[kind]
    if code in "fd?":
        return chance.randrange(99) / 4 if code != "?" else chance.random() < 0.5
    return struct.unpack(code, chance.randbytes(struct.calcsize(code)))[0]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("seed", range(8))
def test_any_metadata_alignment_and_tensors_are_read(blocking, tmp_path, order, seed, monkeypatch):
    monkeypatch.setattr(_gguf_header, "MIN_READ_BYTES", 1)
    chance = random.Random(seed)
    kinds = chance.choices([*g.CODES, *[g.STRING, g.ARRAY] * 6], k=30)
    metadata = {f"key {n}": (kind, random_value(chance, kind)) for n, kind in enumerate(kinds)}
    metadata["general.alignment"] = g.UINT32, 1 << chance.randrange(13)
    arrays, tensors = {}, {}
    for name in map(str, range(6)):
        shape = tuple(chance.randrange(4) for _ in range(chance.randrange(5)))
        kind, dtype = chance.choice([(g.F32, "f4"), (g.F16, "f2"), (g.I32, "i4")])
        arrays[name] = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
        tensors[name] = kind, shape, arrays[name].astype(order + dtype).tobytes()
    (path := tmp_path / "blob").write_bytes(gguf_file(metadata, tensors, order, 2 + seed % 2))
    assert blocking.inspect(path).metadata == {k: g.decoded(*v) for k, v in metadata.items()}
    assert_same(blocking.load(path), arrays)


def test_a_quantized_tensor_comes_as_its_bytes(side, tmp_path):
    (path := tmp_path / "x.gguf").write_bytes(gguf_file({}, TENSORS))
    with side.context() as ctx:
        info = ctx.inspect(path).tensors
        assert (info["q"].packed, info["q"].packed_shape) == ("Q4_K", (3, 512))
        assert info["q"] == ((3, 288), np.uint8, 864) and info["norm"].packed is None
        assert_same(found := ctx.load(path), ARRAYS, side.get)
        assert_array_equal(side.get(ctx.load(path, slices={"q": np.s_[1:]})["q"]), ARRAYS["q"][1:])
        into = {name: side.put(np.zeros_like(array)) for name, array in ARRAYS.items()}
        assert_same(ctx.load(path, into=into), ARRAYS, side.get)
        with pytest.raises(ValueError, match="cannot be cast"):
            ctx.load(path, into={"q": np.zeros((3, 288))}, names=["q"], cast=True)
        assert_array_equal(side.get(ctx.array(path, name="q")[2]), ARRAYS["q"][2])
        ctx.save(copy := tmp_path / "copy.safetensors", found)
        assert_same(ctx.load(copy), ARRAYS, side.get)


def test_an_unknown_type_fails_only_if_it_is_asked_for(blocking, tmp_path):
    (path := tmp_path / "x.gguf").write_bytes(gguf_file({}, {"new": (99, (8,), b"x"), **TENSORS}))
    assert blocking.inspect(path).tensors["new"].packed == "GGML type 99"
    assert_same(blocking.load(path, names=list(ARRAYS)), ARRAYS)
    for call in (blocking.load, lambda path: blocking.array(path, name="new")):
        with pytest.raises(FormatError, match="GGML type 99"):
            call(path)


def split_files():
    """Return a model whose first file has only the metadata, by the files' names."""
    files = {}
    for number, names in enumerate([[], ["norm"], ["q"]]):
        metadata = {"split.no": (g.UINT16, number), "split.count": (g.UINT16, 3)}
        metadata |= {} if number else {"general.name": (g.STRING, "tiny")}
        tensors = {name: TENSORS[name] for name in names}
        files[f"tiny-0000{number + 1}-of-00003.gguf"] = gguf_file(metadata, tensors)
    return files


async def test_a_split_model_loads_from_any_of_its_files_over_any_transport(
    ctx, tmp_path, remote, shm
):
    with FaultProxy() as server:
        for name, data in split_files().items():
            (tmp_path / name).write_bytes(data)
            await ctx.write(f"mem://localhost/{name}", data)
            url = server.put(f"/models/{name}", data)
        paths = sorted(tmp_path.glob("*.gguf"))
        for source in (*paths, paths, tmp_path, f"{remote}/{name}", f"mem://localhost/{name}", url):
            assert_same(await ctx.load(source, device="cpu"), ARRAYS)
            metadata = (await ctx.inspect(source)).metadata
            assert metadata == {"general.name": "tiny", "split.no": 0, "split.count": 3}


def test_a_split_model_that_is_not_whole_is_refused(blocking, tmp_path):
    for name, data in split_files().items():
        (tmp_path / name).write_bytes(data)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(FormatError, match="does not call it file 3 of 3"):
        blocking.load(first)
    third.unlink()
    with pytest.raises(FormatError, match=r"00003-of-00003\.gguf' is missing"):
        blocking.load(first)
    with pytest.raises(FormatError, match=r"file 2 of a model of 3.*as a list"):
        blocking.load(second.rename(tmp_path / "renamed.gguf"))


def nested(depth):
    return (g.ARRAY, [nested(depth - 1)]) if depth else (g.UINT16, [])


GOOD = gguf_file({"ab": (g.ARRAY, (g.STRING, ["x", "yz"])), "cd": (g.UINT16, 1)}, TENSORS)
BAD_FILES = {
    "GGUF version 1": gguf_file({}, {}, version=1),
    "no power of two": gguf_file({"general.alignment": (g.UINT32, 24)}, {}),
    "split.count is no integer": gguf_file({"split.count": (g.STRING, "2")}, {}),
    "file 4 of a model of 3": gguf_file({"split.no": (0, 3), "split.count": (0, 3)}, {}),
    "names 'ab' twice": GOOD.replace(b"cd", b"ab"),
    "unknown type 77": GOOD.replace(b"cd\x02", b"cdM"),
    "16 levels deep": gguf_file({"a": (g.ARRAY, nested(16))}, {}),
    "no whole number of blocks of Q8_0": gguf_file({}, {"q": (g.Q8_0, (33,), bytes(68))}),
    "overlap": gguf_file({}, {"a": (g.F32, (16,), bytes(4)), "b": (g.F32, (16,), bytes(64))}),
    "no array's shape": gguf_file({}, {"a": (g.F32, (2**63, 2), b"")}),
    "has 65 axes": gguf_file({}, {"a": (g.F32, (1,) * 65, bytes(4))}),
    "speaks of 312": GOOD[:8] + struct.pack("<QQ", 0, 24 * 10**16) + GOOD[24:],
    "longer than the limit": gguf_file({"a": (g.STRING, "x" * 9000)}, {}),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(blocking, tmp_path, why, monkeypatch):
    monkeypatch.setattr(_gguf_header, "MAX_HEADER_BYTES", 8000)
    (path := tmp_path / "x.gguf").write_bytes(BAD_FILES[why])
    with pytest.raises(FormatError, match=rf"x\.gguf: .*{why}"):
        blocking.load(path)


def test_a_download_that_is_cut_short_says_so():
    for length in range(4, len(GOOD), 7):
        with pytest.raises(FormatError, match="cut short"):
            parse(gguf.FORMAT, GOOD[:length])


@pytest.mark.frameworks
@pytest.mark.parametrize(("alignment", "per_file"), [(None, 0), (256, 0), (None, 10)])
def test_every_type_is_read_as_the_package_reads_it(blocking, tmp_path, alignment, per_file):
    package = pytest.importorskip("gguf")
    writer = package.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=per_file)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list([f"tøken {n}" for n in range(3000)])
    writer.add_token_scores([n / 8 for n in range(3000)])
    writer.add_add_bos_token(True)
    writer.add_uint64("large", 2**63)
    for kind, (_, block_bytes) in package.GGML_QUANT_SIZES.items():
        data = random_array((2, 3, 2 * block_bytes), "u1", int(kind))
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    paths = sorted(tmp_path.iterdir())
    readers, contents = list(map(package.GGUFReader, paths)), blocking.inspect(paths[-1])
    fields = {k: f.contents() for k, f in readers[0].fields.items() if not k.startswith("GGUF.")}
    assert contents.metadata == fields
    found, tensors = blocking.load(paths[0]), [each for r in readers for each in r.tensors]
    assert list(found) == [each.name for each in tensors]
    for each in tensors:
        info, shape = contents.tensors[each.name], tuple(each.shape[::-1].tolist())
        assert found[each.name].tobytes() == each.data.tobytes()
        assert (info.packed_shape or info.shape) == shape
        if each.name != "BF16":  # The package gives that one as bytes.
            assert (info.shape, info.dtype) == (each.data.shape, each.data.dtype)
            assert info.packed == (each.name if info.dtype == np.uint8 else None)
