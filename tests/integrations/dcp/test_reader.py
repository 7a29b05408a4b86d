"""`StorageReader`, with PyTorch's own writer and reader as the oracles."""

# ruff: noqa: E402 (These imports need PyTorch, whose absence skips the tests.)

import io
import itertools
import os
import pickle
import random
import zlib

import numpy as np
import pytest

import gpuio

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import TensorProperties
from torch.distributed.checkpoint import _extension
from torch.distributed.checkpoint.filesystem import SerializationFormat

from gpuio.integrations.dcp import StorageReader, _pickles
from tests.integrations.dcp.states import (
    Shards,
    assert_same,
    blanked,
    fails_with,
    load,
    numbered,
    save,
    stock_load,
    stock_save,
    varied_state,
)


class Deflate(_extension.StreamTransformExtension):
    """An extension of a user's own."""

    registry_name = staticmethod(lambda: "stream.deflate")
    from_descriptor = staticmethod(lambda version: Deflate())

    def get_descriptor(self):
        return "stream.deflate/1"

    def transform_to(self, output):
        class Compressing(io.BytesIO):
            def close(self):
                if not self.closed:
                    output.write(zlib.compress(self.getvalue(), 1))
                super().close()

        return Compressing()

    def transform_from(self, input):
        return io.BytesIO(zlib.decompress(input.read()))


class MakesFolder:
    """Unpickling this leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Position:
    """A value of a user's own class."""


def edit_metadata(folder, edit):
    edit(metadata := dcp.FileSystemReader(folder).read_metadata())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    "options", [{}, {"thread_count": 3}, {"single_file_per_rank": False, "sync_files": False}]
)
def test_it_reads_what_the_stock_writer_wrote(tmp_path, where, options):
    stock_save(state := varied_state(where), tmp_path, **options)
    assert_same(load(blanked(state), tmp_path), state)


def test_it_reads_a_checkpoint_that_a_rank_saved_without_collectives(tmp_path):
    state = {"w": numbered(3, 4), "step": 3}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path), use_collectives=False)
    assert_same(load(blanked(state), tmp_path), state)


def test_it_reads_the_metadata_of_early_releases(tmp_path):
    def as_it_was(metadata):
        del metadata.storage_meta, metadata.version
        metadata.state_dict_metadata["w"].properties = TensorProperties(torch.float32)

    stock_save(state := {"w": numbered(3, 4)}, tmp_path)
    edit_metadata(tmp_path, as_it_was)
    assert_same(load(blanked(state), tmp_path), state)


def test_a_whole_state_loads_with_no_model(tmp_path):
    save(state := {"model": {"w": numbered(3, 4)}, "step": 3}, tmp_path)
    reader = StorageReader(tmp_path)
    assert_same(dcp.state_dict_loader._load_state_dict_from_keys(storage_reader=reader), state)


def random_boxes(rng, shape):
    """Cut a shape into a grid, in which some boxes may be empty. Return an index for each."""
    edges = [sorted([0, *rng.sample(range(n), rng.randrange(3)), n]) for n in shape]
    boxes = itertools.product(*([slice(*ends) for ends in itertools.pairwise(e)] for e in edges))
    return {tuple(each.start for each in box): box for box in boxes}


@pytest.mark.parametrize("seed", range(12))
def test_any_sharding_loads_into_any_other(tmp_path, where, seed):
    rng = random.Random(seed)
    shape = [rng.choice([3, 8, 70]) for _ in range(rng.randint(1, 3))]
    whole = numbered(*shape).to(where)
    shards = {at: whole[box].clone() for at, box in random_boxes(rng, shape).items()}
    (save if seed % 2 else stock_save)({"w": Shards(shape, shards)}, tmp_path)

    axes = rng.sample(range(len(shape)), len(shape))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.int64])
    found = torch.zeros_like(
        whole.permute(axes), dtype=dtype, memory_format=torch.contiguous_format
    )
    found = found.permute([axes.index(axis) for axis in range(len(shape))])
    load(
        {"w": Shards(shape, {at: found[b] for at, b in random_boxes(rng, shape).items()})}, tmp_path
    )
    assert_same(found, whole.to(dtype))


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_dtypes_change_as_with_the_stock_reader(tmp_path, where):
    dtypes = torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex64, torch.uint16
    pairs = {f"{old} {new}": (old, new) for old in dtypes for new in dtypes}
    save({name: (numbered(4, 5) * 1.37).to(old) for name, (old, _) in pairs.items()}, tmp_path)
    into = {name: torch.zeros(4, 5, dtype=new, device=where) for name, (_, new) in pairs.items()}
    assert_same(load(blanked(into), tmp_path), stock_load(into, tmp_path))


@pytest.mark.parametrize(
    "box", [(slice(256, 512), slice(0, 2048)), (slice(0, 1024), slice(512, 1024))]
)
def test_only_the_bytes_of_a_part_are_read(tmp_path, blocking, where, box):
    stock_save({"w": (whole := numbered(1024, 2048)), "other": torch.ones(1 << 20)}, tmp_path)
    part = torch.zeros_like(whole[box], device=where)
    load(
        {"w": Shards(whole.shape, {(box[0].start, box[1].start): part})}, tmp_path, context=blocking
    )
    assert torch.equal(part.cpu(), whole[box])
    assert 0 < blocking.stats()["bytes"] - part.nbytes < 12_000


def test_tied_weights_are_read_once(tmp_path, blocking, where):
    stock_save({"embed": numbered(512, 512), "head": numbered(512, 512, start=1)}, tmp_path)
    ours, stock = (torch.zeros(512, 512, device=where) for _ in range(2))
    load({"embed": ours, "head": ours.detach()}, tmp_path, context=blocking)
    stock_load({"embed": stock, "head": stock.detach()}, tmp_path)
    assert torch.equal(ours, stock) and blocking.stats()["bytes"] < 1.1 * ours.nbytes


def test_a_planner_may_hand_out_one_scratch_tensor_and_commit_it(tmp_path, where):
    class Doubling(dcp.DefaultLoadPlanner):
        scratch = torch.zeros(3, 4, device=where)

        def resolve_tensor(self, item):
            return self.scratch

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor * 2)

    save(state := {name: numbered(3, 4, start=ord(name)) for name in "abc"}, tmp_path)
    assert_same(load(blanked(state), tmp_path, Doubling()), {n: t * 2 for n, t in state.items()})


def test_an_extension_is_undone_or_else_refused_by_name(tmp_path, where):
    state = {"w": numbered(30, 40).to(where), "step": 3}
    stock_save(state, tmp_path, _extensions=[Deflate()])
    with fails_with(gpuio.FormatError, r"__0_0\.distcp: 'step': .*stream\.deflate/1"):
        load(blanked(state), tmp_path)
    (registry := _extension.ExtensionRegistry()).register(Deflate)
    assert_same(load(blanked(state), tmp_path, extensions=registry), state)
    part = torch.zeros(30, 5, device=where)
    load({"w": Shards((30, 40), {(0, 10): part})}, tmp_path, extensions=registry)
    assert torch.equal(part, state["w"][:, 10:15])


def test_zstandard_needs_no_registry(tmp_path):
    pytest.importorskip("zstandard")
    state = {"w": numbered(300, 400), "step": 3}
    stock_save(state, tmp_path, _extensions=[_extension.ZStandard()])
    assert_same(load(blanked(state), tmp_path), state)


def test_the_stock_writer_s_safetensors_option_is_refused_by_name(tmp_path):
    state = {"w": numbered(30, 40), "v": numbered(3)}
    stock_save(state, tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    with fails_with(gpuio.FormatError, "SerializationFormat.SAFETENSORS"):
        load(blanked(state), tmp_path)


def test_nothing_in_the_metadata_is_run(tmp_path):
    stock_save(state := {"w": numbered(3)}, folder := tmp_path / "checkpoint")
    edit_metadata(
        folder, lambda metadata: metadata.planner_data.update(x=MakesFolder(tmp_path / "ran"))
    )
    with pytest.raises(gpuio.FormatError, match=r"\.metadata: it names the global 'posix\.mkdir'"):
        StorageReader(folder).read_metadata()
    with fails_with(gpuio.FormatError, r"posix\.mkdir"):
        load(blanked(state), folder)
    assert not (tmp_path / "ran").exists()


def test_the_metadata_cannot_change_a_class(tmp_path):
    set_on_class = b"ctorch.distributed.checkpoint.metadata\nMetadata\nN}Vversion\nVx\ns\x86b."
    (tmp_path / ".metadata").write_bytes(set_on_class)
    with pytest.raises(gpuio.FormatError, match="not the metadata"):
        StorageReader(tmp_path).read_metadata()
    assert dcp.Metadata.version is None


def test_the_metadata_cannot_change_a_class_that_the_user_has_allowed(tmp_path):
    set_on_class = b"c%b\nPosition\nN}Vchanged\nVx\ns\x86b." % __name__.encode()
    with torch.serialization.safe_globals([Position]):
        with pytest.raises(gpuio.FormatError, match="not the metadata"):
            _pickles.load_metadata("x", set_on_class, True)
        metadata = dcp.Metadata({}, planner_data=Position(), storage_data={})
        found = _pickles.load_metadata("x", pickle.dumps(metadata), True)
    assert type(found.planner_data) is Position and not hasattr(Position, "changed")


def test_nothing_in_a_value_is_run_and_no_tensor_changes(tmp_path):
    state = {"w": numbered(3), "x": MakesFolder(tmp_path / "ran")}
    stock_save(state, folder := tmp_path / "checkpoint")
    with fails_with(gpuio.FormatError, r"'x': it names the global 'posix\.mkdir'"):
        load(into := blanked(state), folder)
    assert not (tmp_path / "ran").exists() and not into["w"].any()


def test_numpy_s_random_state_and_a_module_s_extra_state_load(tmp_path, shm):
    state = {"random": np.random.RandomState(3).get_state(), "extra": io.BytesIO(b"scales")}
    stock_save({**state, "best": np.float32(0.5), "seen": np.arange(3)}, tmp_path)
    found = load(dict.fromkeys([*state, "best", "seen"]), tmp_path)
    np.testing.assert_equal(found["random"], state["random"])
    assert type(found["random"][1]) is type(found["seen"]) is np.ndarray
    assert found["extra"].getvalue() == b"scales" and repr(found["best"]) == repr(np.float32(0.5))
    assert not list(shm.iterdir())


def test_a_class_of_the_user_s_loads_once_it_is_allowed(tmp_path):
    stock_save({"x": Position()}, tmp_path)
    edit_metadata(tmp_path, lambda metadata: metadata.planner_data.update(y=Position()))
    assert isinstance(load({"x": None}, tmp_path, weights_only=False)["x"], Position)
    with torch.serialization.safe_globals([Position]):
        assert isinstance(load({"x": None}, tmp_path)["x"], Position)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"relative_path": "../secret"}, "not in its folder"),
        ({"relative_path": "/etc/hostname"}, "not in its folder"),
        ({"offset": -1}, "is damaged"),
        ({"length": "long"}, "is damaged"),
        ({"length": 1 << 50}, "cut short"),
        ({"offset": 1}, r"__0_0\.distcp"),
    ],
)
@pytest.mark.parametrize("value", [torch.ones(3), 3], ids=["tensor", "value"])
def test_a_wrong_record_is_refused(tmp_path, change, message, value):
    stock_save({"x": value, "later": torch.ones(100)}, tmp_path)
    edit_metadata(
        tmp_path, lambda found: vars(next(iter(found.storage_data.values()))).update(change)
    )
    with fails_with(gpuio.FormatError, message):
        load(blanked({"x": value}), tmp_path)


def test_damaged_metadata_gives_a_format_error_or_metadata(tmp_path):
    stock_save({"w": numbered(3, 4), "step": 1}, tmp_path)
    content, rng, refused = (tmp_path / ".metadata").read_bytes(), random.Random(0), 0
    for _ in range(1000):
        (damaged := bytearray(content))[rng.randrange(len(content))] = rng.randrange(256)
        try:
            assert isinstance(_pickles.load_metadata("x", damaged, True), dcp.Metadata)
        except gpuio.FormatError:
            refused += 1
    assert refused > 300
    with pytest.raises(gpuio.FormatError, match="memo index"):
        _pickles.load_metadata("x", b"\x80\x04Nr\xff\xff\xff\x01.", True)


def test_a_missing_or_short_file_is_named(tmp_path):
    with fails_with(FileNotFoundError, r"/\.metadata"):
        load(state := {"w": numbered(3000)}, tmp_path)
    stock_save(state, tmp_path)
    os.truncate(tmp_path / "__0_0.distcp", 9000)
    with fails_with(gpuio.FormatError, r"__0_0\.distcp: it is cut short: 'w'"):
        load(blanked(state), tmp_path)
    os.remove(tmp_path / "__0_0.distcp")
    with fails_with(FileNotFoundError, r"__0_0\.distcp"):
        load(blanked(state), tmp_path)
    content = (tmp_path / ".metadata").read_bytes()
    for nbytes in range(0, len(content), 37):
        (tmp_path / ".metadata").write_bytes(content[:nbytes])
        with pytest.raises(gpuio.FormatError, match=r"\.metadata: it is damaged, or cut short"):
            StorageReader(tmp_path).read_metadata()


async def test_an_async_context_is_refused(ctx, tmp_path):
    with pytest.raises(TypeError, match="blocking"):
        StorageReader(tmp_path, context=ctx)
