"""Named regions: their lifetimes, their sharing, and bad input."""

import asyncio
import errno
import os
import stat

import numpy as np
import pytest

import gpuio
from gpuio._api import open_file_of
from gpuio._base import cgroup
from gpuio.device import numa
from gpuio.transports.memory import _shm
from tests.support import (
    MiB,
    blank,
    noise,
    open_files,
    run_python,
    same,
    threads_and_descriptors,
    until,
)

pytestmark = pytest.mark.usefixtures("shm")

KV = "mem://localhost/kv"


def in_another_process(shm, program, **environment):
    """Run a program that has a blocking `ctx`, and sees the same regions as this test."""
    prelude = f"""
        import os, signal, numpy, gpuio
        from gpuio.transports.memory import _shm
        _shm.SHM_ROOT, KV = {str(shm.parent)!r}, {KV!r}
        ctx = gpuio.Context(blocking=True)
    """
    return run_python(prelude + program, **environment)


def is_mapped(shm):
    with open("/proc/self/maps") as maps:
        return str(shm) in maps.read()


async def test_another_process_shares_the_very_bytes(ctx, shm):
    view = await ctx.map(KV, (2, 3), np.int32, create=True)
    assert type(view) is np.ndarray and not view.any()
    view[0] = 1, 2, 3
    program = """
        theirs = ctx.map(KV, (2, 3), "int32")
        theirs[1] = theirs[0] * 10
        ctx.write(KV, numpy.int32([7]))
    """
    in_another_process(shm, program)
    assert view.tolist() == [[7, 2, 3], [10, 20, 30]]
    assert await ctx.list("mem://localhost/") == ["kv"]


@pytest.mark.parametrize("umask", [0, 0o777])
async def test_a_region_is_the_user_s_alone(ctx, shm, umask):
    before = os.umask(umask)
    try:
        await ctx.write(KV, b"secret")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (shm, shm / "kv")] == [0o700, 0o600]


@pytest.mark.parametrize("trap", ["open", "symlink"])
async def test_a_folder_that_others_could_have_prepared_is_refused(ctx, shm, tmp_path, trap):
    if trap == "open":
        shm.mkdir()
        shm.chmod(0o777)
    else:
        shm.symlink_to(tmp_path)
    with pytest.raises(OSError):
        await ctx.write(KV, b"secret")
    assert not list(shm.iterdir())


async def test_a_region_goes_with_the_context_that_made_it_and_no_other(shm):
    async with gpuio.Context() as maker:
        await maker.write(KV, b"abc")
        maker.expose(f"{KV}-exposed", blank(3))
        await maker.write(f"{KV}-remade", b"old")
        async with gpuio.Context() as user:
            view = await user.map(KV, create=True, shape=3)
            await user.remove(f"{KV}-remade")
        assert await maker.list("mem://localhost") == ["kv", "kv-exposed"]
        other = gpuio.Context()
        await other.write(f"{KV}-remade", b"new")
    assert await other.list("mem://localhost") == ["kv-remade"]
    await other.aclose()
    assert bytes(view) == b"abc" and is_mapped(shm)
    del view
    await until(lambda: not is_mapped(shm))


async def test_a_program_that_ends_takes_its_regions_but_a_killed_one_leaves_them(ctx, shm):
    program = """
        unclosed = gpuio.Context()
        async def main():
            await unclosed.write(KV + "-async", b"1")
        gpuio.run(main())
        ctx.write(KV + "-blocking", b"1")
        if not os.fork():
            ctx.write(KV + "-child", b"1")
            raise SystemExit
        os.wait()
        print(ctx.list("mem://localhost/"), flush=True)
        if not os.fork():
            ctx.write(KV, b"left")
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
    """
    assert (
        in_another_process(shm, program, PYTHONWARNINGS="ignore") == "['kv-async', 'kv-blocking']"
    )
    assert await ctx.list("mem://localhost/") == ["kv"]
    await ctx.remove(KV)
    assert not list(shm.iterdir())


async def test_a_long_buffer_just_past_a_region_does_not_overlap_it(ctx, shm):
    memory = noise(MiB).copy()
    ctx.expose(KV, memory[:100])
    assert await ctx.read(KV, memory[100:], partial=True) == 100
    assert same(memory[100:200], memory[:100])


async def test_a_name_is_the_region_that_has_it_now(ctx, shm):
    await ctx.write(KV, b"old")
    view = await ctx.map(KV)
    (shm / "kv").unlink()
    with pytest.raises(FileNotFoundError):
        await ctx.read(KV, blank(3))
    (shm / "kv").write_bytes(b"newer")
    await ctx.read(KV, out := blank(5))
    assert (bytes(view), bytes(out)) == (b"old", b"newer")


async def test_removing_a_region_frees_it_once_its_views_are_gone(ctx, shm):
    view = await ctx.map(KV, MiB, create=True)
    async with ctx.open(KV) as handle:
        await handle.read(blank(MiB))
    await ctx.remove(KV)
    view[:] = 7
    assert view.sum() == 7 * MiB
    del view
    await until(lambda: not is_mapped(shm))


async def test_writers_that_race_to_make_a_region_share_one(ctx):
    content = noise(64 * 1000).reshape(64, -1)
    async with gpuio.Context() as other:
        maps = [each.map(KV, content.shape, create=True) for each in (ctx, other) * 32]
        for row, view in enumerate(await asyncio.gather(*maps)):
            view[row] = content[row]
        await ctx.read(KV, out := blank(content.size))
    assert same(out, content)


async def test_hundreds_of_regions_hold_no_descriptors(ctx):
    await ctx.write(KV, blank(MiB))
    before = threads_and_descriptors()[1]
    await asyncio.gather(*(ctx.write(f"{KV}{number}", b"1") for number in range(500)))
    assert len(await ctx.list("mem://localhost/")) == 501
    assert threads_and_descriptors()[1] <= before


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("mem://localhost/..", "cannot hold"),
        ("mem://localhost/../x", "cannot hold"),
        ("mem://localhost/%2e%2e%2fx", "cannot hold"),
        ("mem://localhost//etc/passwd", "cannot hold"),
        ("mem://localhost/dev/sda", "cannot hold"),
        ("mem://localhost/dev/dax0.0/../sda", "cannot hold"),
        ("mem://localhost/" + "é" * 128, "at most 255 bytes"),
        ("mem://kv", "as in mem://localhost/name"),
        (f"{KV}?pinned=true", "takes fallback, pin, managed, numa"),
        (f"{KV}?pin=yes", "true or false"),
        (f"{KV}?numa=-1", "a node's number"),
        (f"{KV}?numa=²", "a node's number"),
        (f"{KV}?managed=true&pin=true", "cannot be pinned"),
        ("mem://localhost/dev/dax0.0?numa=0", "on the node"),
    ],
)
async def test_a_bad_source_is_refused_by_the_call(ctx, source, why):
    with pytest.raises(ValueError, match=why) as caught:
        ctx.write(source, b"1")
    assert source in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "why"),
    [
        (((3, 2), np.int16), {}, ValueError, "takes 12 bytes, but the region has 10"),
        ((11,), {"create": True}, ValueError, "takes 11 bytes, but the region has 10"),
        ((), {"create": True}, ValueError, "give its shape"),
        (((2, -1),), {}, ValueError, "negative"),
        ((1.5,), {}, TypeError, "a shape is"),
        ((1, object), {}, ValueError, "not plain bytes"),
        ((), {"framework": "jax"}, ValueError, "cannot be changed"),
        ((), {"framework": "tf"}, ValueError, "one of cupy, numpy, torch"),
    ],
)
async def test_a_view_that_cannot_be_is_refused(ctx, arguments, keywords, error, why):
    await ctx.write(KV, bytes(10))
    with pytest.raises(error, match=why):
        await ctx.map(KV, *arguments, **keywords)
    assert (await ctx.map(KV, dtype=np.int32)).shape == (2,)


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
async def test_a_region_beyond_the_machine_fails_at_once_and_leaves_nothing(ctx, shm, nbytes):
    with pytest.raises(OSError, match=r"It needs [\d,]+ MiB, but") as caught:
        await ctx.map(KV, nbytes, create=True)
    assert caught.value.filename == KV and not list(shm.iterdir())


async def test_a_region_is_on_the_node_that_it_names_if_there_is_one(ctx, shm):
    with pytest.raises(ValueError, match="no NUMA node 999 with memory, only 0"):
        ctx.write(f"{KV}?numa=999", b"1")
    await (request := ctx.write(f"{KV}?numa=0", blank(MiB)))
    if request.route.reason:
        pytest.skip(request.route.reason)
    with open("/proc/self/numa_maps") as maps:
        assert " bind:0 " in next(line for line in maps if str(shm) in line)


async def test_a_node_that_is_too_full_or_a_refused_binding_is_named(ctx, monkeypatch):
    monkeypatch.setattr(numa, "available_bytes", lambda node: MiB)
    with pytest.raises(OSError, match="needs 2 MiB, but NUMA node 0 has 1 MiB free"):
        await ctx.write(f"{KV}?numa=0", blank(2 * MiB))
    monkeypatch.setattr(_shm._gpu, "bind_to_node", lambda *_: errno.EPERM)
    await (request := ctx.write(f"{KV}?numa=0", b"1"))
    assert request.route.reason == "it cannot be bound to node 0 (mbind: Operation not permitted)"
    with pytest.raises(gpuio.UnavailableError, match="mbind"):
        await ctx.read(f"{KV}?numa=0&fallback=false", blank(1))


async def test_an_exposed_array_is_the_region(ctx):
    ctx.expose(KV, array := np.arange(4, dtype=np.int16))
    ctx.expose(f"{KV}-constant", b"abc")
    await ctx.write(KV, np.int16([9]), 2)
    assert array.tolist() == (await ctx.map(KV, dtype=np.int16)).tolist() == [0, 9, 2, 3]
    assert not (await ctx.map(f"{KV}-constant")).flags.writeable
    with pytest.raises(PermissionError, match="read-only"):
        await ctx.write(f"{KV}-constant", b"x")

    await ctx.write(f"{KV}-shared", b"1")
    for source, what, error, why in [
        (KV, array, FileExistsError, "has that name"),
        (f"{KV}-shared", array, FileExistsError, "has that name"),
        (f"{KV}2", array[::2], ValueError, "kv2: the buffer is strided"),
        (f"{KV}2?pin=true", array, ValueError, 'device="pinned"'),
        ("/tmp/x", array, ValueError, "only under a mem:// name"),
    ]:
        with pytest.raises(error, match=why):
            ctx.expose(source, what)


async def test_a_context_that_made_no_request_still_removes_its_names(ctx):
    async with gpuio.Context() as other:
        other.expose(KV, b"abc")
    assert await ctx.list("mem://localhost/") == []


def test_without_a_gpu_the_same_program_runs_on_host_arrays(shm):
    program = """
        for option in ("pin", "managed"):
            request = ctx.map(f"{KV}-{option}?{option}=true", 4, create=True, wait=False)
            ctx.write(f"{KV}-{option}?{option}=true", b"abcd")
            print(type(view := request.result()).__name__, bytes(view), request.route.reason)
        print(*(type(ctx.empty(1, device=device)).__name__ for device in (None, "pinned")))
        for call in (
            lambda: ctx.map(KV + "-pin?pin=true&fallback=false"),
            lambda: ctx.empty(1, device="cuda:0"),
        ):
            try:
                call()
            except gpuio.UnavailableError as error:
                print("no GPU can be used" in str(error))
    """
    lines = in_another_process(shm, program, CUDA_VISIBLE_DEVICES="").splitlines()
    assert lines[0].startswith("ndarray b'abcd' it is not pinned, as no GPU can be used: ")
    assert lines[1].startswith("ndarray b'abcd' it is not unified memory, as no GPU can be used: ")
    assert lines[2:] == ["ndarray ndarray", "True", "True"]


@pytest.mark.parametrize("nbytes", [100, 5 * MiB])
async def test_a_view_may_be_copied_within_its_region_but_not_onto_itself(ctx, nbytes):
    view = await ctx.map(KV, (3, nbytes), create=True)
    view[:] = content = noise(view.size).reshape(3, -1)
    for call in (
        lambda: ctx.write(KV, view[0], 1),
        lambda: ctx.read(KV, view[1], 1),
        lambda: ctx.write_many(KV, view, [nbytes, 2 * nbytes], rows=[0, 1]),
        lambda: ctx.read_many(KV, view, [nbytes - 1], rows=[1]),
    ):
        with pytest.raises(ValueError, match="overlaps"):
            await call()
    await ctx.write(KV, view[0], nbytes)
    await ctx.read_many(KV, view, [2 * nbytes], rows=[0])
    assert same(view, content[[2, 0, 2]])


async def test_a_tensor_that_was_resized_is_no_region_any_more(ctx):
    torch = pytest.importorskip("torch")
    ctx.expose(KV, tensor := torch.ones(MiB, dtype=torch.uint8))
    ctx.expose(f"{KV}-constant", b"abc")
    async with ctx.open(KV) as handle:
        await handle.read(blank(1))
        tensor.resize_(64 * MiB)
        for call in (lambda: handle.read(blank(1)), lambda: ctx.map(KV)):
            with pytest.raises(OSError, match="resized"):
                await call()
    with pytest.raises(ValueError, match="read-only"):
        await ctx.map(f"{KV}-constant", framework="torch")


@pytest.mark.parametrize("call", ["stat", "list", "remove"])
async def test_a_region_that_another_removed_is_freed_at_the_next_lookup(ctx, shm, call):
    await ctx.write(KV, blank(MiB))
    (shm / "kv").unlink()
    await asyncio.gather(getattr(ctx, call)(KV), return_exceptions=True)
    await until(lambda: not is_mapped(shm))


@pytest.mark.parametrize("option", ["", "?managed=true"])
async def test_a_container_s_memory_limit_is_named(ctx, monkeypatch, tmp_path, option):
    for name, text in {
        "proc/self/cgroup": "0::/job",
        "sys/fs/cgroup/job/memory.max": "max",
        "sys/fs/cgroup/memory.max": 100 * MiB,
        "sys/fs/cgroup/memory.current": 99 * MiB,
        "sys/fs/cgroup/memory.stat": f"anon 5\nactive_file {MiB}\ninactive_file {2 * MiB}",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    with pytest.raises(OSError, match="container's memory limit has 4 MiB free"):
        await ctx.map(KV + option, 5 * MiB, create=True)


@pytest.mark.parametrize("call", ["read_many", "write_many"])
async def test_a_piece_that_starts_before_a_region_may_overlap_it(ctx, call):
    memory = noise(MiB).copy()
    ctx.expose(KV, memory[100:])
    with pytest.raises(ValueError, match="overlaps"):
        await getattr(ctx, call)(KV, [memory[:1000], blank(10)], [0, 5000])
    assert same(memory, noise(MiB))
    await getattr(ctx, call)(KV, [memory[:100], blank(10)], [0, 5000])


async def test_a_write_that_may_not_fall_back_leaves_no_region():
    async with gpuio.Context(device="cpu") as ctx:
        with pytest.raises(gpuio.UnavailableError, match="not unified memory"):
            await ctx.write(f"{KV}?managed=true&fallback=false", b"abc")
        assert not await ctx.list("mem://localhost/")


async def test_a_write_that_may_not_leave_its_node_leaves_no_region(ctx, monkeypatch):
    monkeypatch.setattr(_shm._gpu, "bind_to_node", lambda *_: errno.EPERM)
    with pytest.raises(gpuio.UnavailableError, match="cannot be bound"):
        await ctx.write(f"{KV}?numa=0&fallback=false", b"abc")
    assert not await ctx.list("mem://localhost/")


def test_a_forked_worker_s_regions_end_with_it(shm):
    program = """
        import multiprocessing, threading
        def work():
            gpuio.open("mem://localhost/kv", 8, mode="w+").close()
            threading.Timer(0.2, lambda: print(os.listdir(_shm.folder()), flush=True)).start()
        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
        worker.join()
        print(os.listdir(_shm.folder()))
    """
    assert in_another_process(shm, program).split() == ["['kv']", "[]"]


async def test_a_closed_region_has_no_gpu_to_follow(ctx):
    """A thread that indexes an array calls `backing_gpus` while another may close the file."""
    await ctx.write(KV, b"abc")
    async with ctx.open(KV) as handle:
        file = open_file_of(handle).file
    assert file.backing_gpus() == ()


def test_a_draft_s_file_is_closed_once_whether_it_is_closed_or_dropped(shm, no_collector):
    def open_count():
        return sum(name.startswith(f"{shm}/") for name in open_files().values())

    closed, dropped = _shm.ShmFile(1, None), _shm.ShmFile(1, None)
    closed.close()
    assert open_count() == 1
    closed.close()
    del closed, dropped
    assert open_count() == 0
