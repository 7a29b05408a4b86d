"""Saves to regions and raw drives, whose old checkpoint outlives a save that fails."""

import asyncio
import contextlib
import errno
import os
import subprocess

import numpy as np
import pytest

import gpuio
from gpuio.checkpoints import _save
from gpuio.device import numa
from gpuio.testing import Simulator
from gpuio.transports.memory import MemoryTransport, _shm
from gpuio.transports.memory._region_table import regions
from tests import gpu
from tests.support import KiB, MiB, noise, same, until
from tests.system.conftest import system
from tests.transports.memory.test_regions import KV, in_another_process

pytestmark = pytest.mark.usefixtures("shm")

SIZE = 256 * KiB
"""The size of a region. A checkpoint takes about half of that."""


def state(value, size=SIZE // 2):
    return {"x": np.full(size, value, np.uint8)}


async def value_in(ctx, target):
    (value,) = np.unique((await ctx.load(target, device="cpu"))["x"])
    return value


@contextlib.contextmanager
def halfway(action):
    """Saves write half of their bytes, and then call this with their operation."""

    async def write_half(self, op, opened, start, end):
        await write(self, op, opened, start, end // 2)
        action(self._parent)
        op.raise_if_stopped()

    write = _save.CheckpointWriter._write_tensors
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_save.CheckpointWriter, "_write_tensors", write_half)
        yield


def fail(op):
    raise OSError(errno.EIO, "Cut short")


def cancel(op):
    op.core.cancel(op)


@pytest.fixture
async def saver():
    """A context that writes straight from the tensors."""
    async with gpuio.Context(capture_bytes=0) as ctx:
        yield ctx


KINDS = ["shared", "pinned", "managed", "not managed", "exposed", "on a GPU"]


@pytest.fixture(
    params=[
        *KINDS,
        *(f"served {kind}" for kind in ("shared", "exposed", "on a GPU")),
        *(f"simulated {kind}" for kind in ("shared", "exposed")),
    ]
)
async def region(request):
    """The URI of a region of noise, which another context has made."""
    kind, uri = request.param, KV
    if kind == "managed":
        request.getfixturevalue("managed")
    async with contextlib.AsyncExitStack() as stack:
        if kind.startswith("simulated"):
            stack.enter_context(Simulator(real_time=True))
        maker = gpuio.Context(device="cpu" if kind == "not managed" else None)
        await stack.enter_async_context(maker)
        if kind.endswith(("exposed", "GPU")):
            maker.expose(KV, (gpu.GpuArray if kind.endswith("GPU") else np.array)(noise(SIZE)))
        else:
            uri += {"pinned": "?pin=true"}.get(kind, "?managed=true" * kind.endswith("managed"))
            await maker.write(uri, noise(SIZE))
        if kind.startswith("served"):
            serving = gpuio.serve(maker, regions=["kv"], writable=True)
            uri = f"{(await stack.enter_async_context(serving)).url}/?region=kv&via=tcp"
        yield uri


@pytest.mark.parametrize("fault", [fail, cancel])
async def test_a_save_to_a_region_that_does_not_end_well_leaves_the_old_checkpoint(
    region, saver, fault
):
    await saver.save(region, state(1))
    with halfway(fault), pytest.raises((OSError, asyncio.CancelledError)):
        await saver.save(region, state(2))
    assert await value_in(saver, region) == 1
    await saver.save(region, {"x": gpu.GpuArray(state(3)["x"])})
    assert await value_in(saver, region) == 3
    assert await saver.list("mem://localhost/") == ["kv"]


async def test_a_region_keeps_its_size_and_the_bytes_after_the_checkpoint(region, ctx):
    nbytes = await ctx.save(region, state(1))
    await ctx.read(region, rest := np.empty(SIZE - nbytes, np.uint8), nbytes)
    assert same(rest, noise(SIZE)[nbytes:]) and (await ctx.stat(region)).size == SIZE
    with pytest.raises(OSError) as refusal:
        await ctx.save(region, state(2, SIZE))
    assert refusal.value.errno == errno.EFBIG and await value_in(ctx, region) == 1


@pytest.mark.parametrize("query", ["", "?managed=true"])
@pytest.mark.parametrize("is_simulated", [False, True])
async def test_a_region_stays_its_maker_s_whoever_saves_to_it(request, query, is_simulated):
    if is_simulated:
        request.getfixturevalue("sim")
    async with gpuio.Context(device="cpu") as watcher:
        async with gpuio.Context(device="cpu") as maker:
            await maker.save(KV + query, state(1))
            async with gpuio.Context(device="cpu") as other:
                await other.save(KV, state(2))
                await other.save(KV, state(3))
            assert await value_in(watcher, KV) == 3
        assert await watcher.list("mem://localhost/") == []


async def test_a_region_outlives_another_process_that_saves_to_it_and_ends_with_its_maker(shm):
    async with gpuio.Context() as ctx:
        await ctx.map(KV, SIZE, create=True)
        in_another_process(shm, '\n        ctx.save(KV, {"x": numpy.uint8([5])}); ctx.close()')
        assert await value_in(ctx, KV) == 5
    assert not [path for path in shm.parent.rglob("*") if not path.is_dir()]


async def test_a_process_that_is_killed_while_it_saves_leaves_the_old_checkpoint(ctx, shm):
    await ctx.save(KV, state(1))
    program = """
        from gpuio.checkpoints._save_target import SaveTarget
        if not (child := os.fork()):
            SaveTarget.commit = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            ctx.save(KV, {"x": numpy.uint8([2])})
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert in_another_process(shm, program, PYTHONWARNINGS="ignore") == "-9"
    assert await value_in(ctx, KV) == 1
    assert [path.name for path in shm.parent.rglob("*") if not path.is_dir()] == ["kv"]


async def test_a_first_save_that_fails_makes_no_region(saver):
    with halfway(fail), pytest.raises(OSError, match="Cut short"):
        await saver.save(KV, state(1))
    assert await saver.list("mem://localhost/") == []


async def test_views_and_handles_keep_the_checkpoint_that_they_had(ctx):
    await ctx.save(KV, state(1))
    view = await ctx.map(KV)
    async with ctx.open(KV) as handle:
        nbytes = await ctx.save(KV, state(2))
        await handle.read(last := bytearray(1), nbytes - 1)
    assert (view[-1], last[0], (await ctx.map(KV))[-1]) == (1, 1, 2)


@pytest.mark.parametrize("is_exposed", [False, True])
async def test_an_array_on_a_region_sees_a_save(ctx, is_exposed):
    if is_exposed:
        ctx.expose(KV, np.zeros(SIZE, np.uint8))
    await ctx.save(KV, np.ones(8))
    async with ctx.array(KV, device="cpu") as array:
        assert (await array.fetch(3)) == 1
        await ctx.save(KV, np.full(8, 2.0))
        assert (await array.fetch(3)) == 2


async def test_an_exposed_array_receives_the_checkpoint_even_of_its_own_bytes(ctx):
    ctx.expose(KV, array := noise(SIZE).copy())
    nbytes = await ctx.save(KV, {"x": array[:1000]})
    assert same(array[nbytes - 1000 : nbytes], noise(SIZE)[:1000])


async def test_an_array_that_is_no_longer_exposed_is_left_alone(saver):
    saver.expose(KV, array := np.zeros(SIZE, np.uint8))
    with halfway(lambda _: regions.remove("kv")), pytest.raises(OSError) as failure:
        await saver.save(KV, state(1))
    assert failure.value.errno == errno.ESTALE and not array.any()


async def test_a_region_stays_on_its_node(ctx, monkeypatch):
    nodes = []
    monkeypatch.setattr(_shm._gpu, "bind_to_node", lambda *how: nodes.append(how[-1]))
    await ctx.map(f"{KV}?numa=0", SIZE, create=True)
    for value in range(2):
        await ctx.save(KV, state(value))
    assert nodes == [0, 0, 0]


async def test_a_region_that_was_replaced_is_freed(ctx, shm):
    def mapped():
        with open("/proc/self/maps") as maps:
            return sum(str(shm) in line for line in maps)

    await asyncio.gather(*(ctx.save(KV, state(value)) for value in range(10)))
    assert await value_in(ctx, KV) == 9
    await until(lambda: mapped() == 1)


@pytest.mark.parametrize("new", ["", "?managed=true"])
@pytest.mark.parametrize("old", ["", "?managed=true", "exposed"])
async def test_a_new_array_takes_the_name_from_any_kind_of_region(old, new):
    async with gpuio.Context(device="cpu") as ctx:
        async with gpuio.Context(device="cpu") as maker:
            if old == "exposed":
                maker.expose(KV, bytearray(b"old"))
            else:
                await maker.write(KV + old, b"old")
            async with ctx.array(KV + new, 5, "u1", mode="w+"):
                pass
        assert (await ctx.map(KV)).tolist() == [0] * 5
    async with gpuio.Context() as ctx:
        assert await ctx.list("mem://localhost/") == []


async def test_a_client_makes_no_region_by_saving(ctx):
    async with gpuio.serve(ctx, regions=["kv"], writable=True) as server:
        with pytest.raises(FileNotFoundError):
            await ctx.save(f"{server.url}/?region=kv", state(1))
    assert await ctx.list("mem://localhost/") == []


@pytest.mark.system
async def test_room_for_two_checkpoints_is_enough_for_any_number_of_saves(tmp_path, monkeypatch):
    system("mount", "-t", "tmpfs", "-o", "size=9M", "tmpfs", tmp_path)
    try:
        monkeypatch.setattr(_shm, "SHM_ROOT", str(tmp_path))
        async with gpuio.Context() as ctx:
            await asyncio.gather(*(ctx.save(KV, state(value, 4 * MiB)) for value in range(20)))
            assert await value_in(ctx, KV) == 19
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture(
    params=[
        "simulated DAX device",
        "region with no room",
        "served region that is written in place",
        pytest.param("drive", marks=pytest.mark.system),
    ]
)
async def in_place(request, tmp_path, monkeypatch):
    """The URI of a target of noise that nothing can be built beside, and the errno of a refusal."""
    async with contextlib.AsyncExitStack() as stack:
        if request.param == "drive":
            noise(SIZE).tofile(image := tmp_path / "image")
            device = system("losetup", "--find", "--show", image)
            stack.callback(subprocess.run, ["losetup", "--detach", device], check=True)
            yield f"nvme://{device}?write=true", errno.EEXIST
        elif request.param == "simulated DAX device":
            uri = "mem://localhost/dev/dax0.0"
            stack.enter_context(Simulator(real_time=True)).put(uri, bytes(noise(SIZE)))
            yield uri, errno.EEXIST
        else:
            maker = await stack.enter_async_context(gpuio.Context())
            await maker.write(KV, noise(SIZE))
            if request.param == "region with no room":
                monkeypatch.setattr(numa, "available_bytes", lambda node: KiB)
                yield KV, errno.ENOMEM
            else:
                monkeypatch.setattr(MemoryTransport, "builds_beside", False)
                serving = gpuio.serve(maker, regions=["kv"], writable=True)
                yield f"{(await stack.enter_async_context(serving)).url}/?region=kv", errno.EEXIST


@pytest.mark.parametrize("old", [state(1), state(1)["x"]], ids=["safetensors", "npy"])
async def test_a_checkpoint_is_written_over_only_with_the_keyword(in_place, ctx, old):
    target, code = in_place
    await ctx.save(target, old)
    with pytest.raises(OSError, match=r"another target.*overwrite=True gives up") as refusal:
        await ctx.save(target, state(2))
    assert (refusal.value.errno, refusal.value.filename) == (code, target)
    np.testing.assert_equal(await ctx.load(target, device="cpu"), old)
    await asyncio.gather(*(ctx.save(target, state(value), overwrite=True) for value in range(4)))
    assert await value_in(ctx, target) == 3


async def test_of_two_first_saves_in_place_the_second_is_refused(in_place, ctx):
    target, code = in_place
    first, second = ctx.save(target, state(1)), ctx.save(target, state(2))
    _, refusal = await asyncio.gather(first, second, return_exceptions=True)
    assert refusal.errno == code and await value_in(ctx, target) == 1


@pytest.mark.parametrize("new", [state(2), state(2)["x"]], ids=["safetensors", "npy"])
async def test_a_save_in_place_that_is_cut_short_cannot_be_loaded(in_place, saver, new):
    target, _ = in_place
    await saver.save(target, state(1))
    with pytest.raises(OSError) as refusal:
        await saver.save(target, state(2, SIZE), overwrite=True)
    assert refusal.value.errno == errno.EFBIG and await value_in(saver, target) == 1
    with halfway(fail), pytest.raises(OSError, match="Cut short"):
        await saver.save(target, new, overwrite=True)
    with pytest.raises(gpuio.FormatError):
        await saver.load(target)
    await saver.save(target, state(3))  # The remains of a failed save need no keyword.
    assert await value_in(saver, target) == 3


@pytest.mark.parametrize("target", [KV, "file"])
async def test_the_keyword_changes_nothing_where_a_checkpoint_can_be_built_beside(
    saver, tmp_path, target
):
    target = target if target == KV else os.path.join(tmp_path, target)
    await saver.save(target, state(1))
    with halfway(fail), pytest.raises(OSError, match="Cut short"):
        await saver.save(target, state(2), overwrite=True)
    assert await value_in(saver, target) == 1
