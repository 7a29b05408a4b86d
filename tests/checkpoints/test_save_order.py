"""Saves to one file take its name in the order of their calls, however its path is spelled."""

import asyncio
import concurrent.futures
import os
import subprocess

import numpy as np
import pytest

import gpuio
from gpuio.checkpoints import _save_order
from gpuio.transports.local import LocalTransport
from gpuio.transports.local._file import LocalFile
from gpuio.transports.memory import MemoryTransport
from gpuio.transports.remote import RemoteTransport
from gpuio.transports.remote._file import RemoteFile
from tests.support import MiB, set_stall_timeout, until


class HeldCall:
    """Keeps the next call of a transport's method from starting until `release`."""

    def __init__(self, monkeypatch, owner, method):
        self._start = None
        real = getattr(owner, method)

        def hold(*arguments):
            monkeypatch.setattr(owner, method, real)
            self._start = lambda: real(*arguments)
            self._future.set_running_or_notify_cancel()
            return self._future

        self._future = concurrent.futures.Future()
        monkeypatch.setattr(owner, method, hold)

    async def reached(self):
        await until(lambda: self._start)

    def release(self, saving):
        dispatcher = saving._operation.core
        dispatcher.caller = saving._operation
        answer = self._start()
        dispatcher.caller = None
        if isinstance(answer, concurrent.futures.Future):
            answer.add_done_callback(lambda done: self._future.set_result(done.result()))
        else:
            self._future.set_result(answer)


@pytest.fixture
def run_folder(tmp_path):
    """A folder beside the links `latest`, to the folder, and `link`, to its file `c`."""
    (folder := tmp_path / "run").mkdir()
    (folder / "inner").mkdir()
    (tmp_path / "latest").symlink_to("run")
    (tmp_path / "link").symlink_to("run/c")
    (tmp_path / "deep").symlink_to("run/inner")
    return folder


def waits_for(saving, other):
    return other._operation in saving._operation.joining


async def save_twice(ctx, monkeypatch, first, second, held):
    """The first save is slow to open, to write or to commit. The second goes as far as it can."""
    is_remote = first.startswith("rdma://")
    owner = {
        "open": RemoteTransport if is_remote else LocalTransport,
        "prepare": RemoteFile if is_remote else LocalFile,
        "commit": RemoteFile if is_remote else LocalFile,
    }[held]
    hold = HeldCall(monkeypatch, owner, held)
    older = ctx.save(first, {"step": 1})
    await hold.reached()
    newer = ctx.save(second, {"step": 2})
    await until(lambda: newer.done() or waits_for(newer, older))
    hold.release(older)
    assert await older == await newer
    assert older.captured.done()


@pytest.mark.parametrize("held", ["open", "prepare", "commit"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{0}/run/c", "{0}/latest/c"),
        ("{0}/link", "nvme://{0}/run/c"),
        ("file://{0}/deep/../c", "{0}/run/c"),
        ("{1}/run/c", "{1}/latest/c"),
        ("{1}/link", "{2}/link"),
        ("{1}/latest/c", "{0}/run/c"),
    ],
    ids=["folder", "file", "dots", "server's link", "host alias", "served and local"],
)
async def test_the_later_save_wins_however_the_path_is_spelled(
    ctx, tmp_path, run_folder, remote, monkeypatch, first, second, held
):
    places = tmp_path, remote, remote.replace("127.0.0.1", "localhost")
    await save_twice(ctx, monkeypatch, first.format(*places), second.format(*places), held)
    assert await ctx.load(run_folder / "c") == {"step": 2}
    await until(lambda: sorted(os.listdir(run_folder)) == ["c", "inner"])


@pytest.mark.system
@pytest.mark.parametrize("held", ["open", "prepare"])
async def test_the_later_save_wins_through_a_bind_mount(
    ctx, tmp_path, run_folder, monkeypatch, held
):
    (point := tmp_path / "bound").mkdir()
    if subprocess.run(["mount", "--bind", run_folder, point], capture_output=True).returncode:
        pytest.skip("this machine does not allow a bind mount")
    try:
        await save_twice(ctx, monkeypatch, f"{run_folder}/c", f"{point}/c", held)
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)
    assert await ctx.load(run_folder / "c") == {"step": 2}


async def test_an_older_save_that_opens_while_a_later_one_commits_waits_for_it(
    ctx, tmp_path, run_folder, monkeypatch
):
    opening = HeldCall(monkeypatch, LocalTransport, "open")
    older = ctx.save(run_folder / "c", {"step": 1})
    await opening.reached()
    committing = HeldCall(monkeypatch, LocalFile, "commit")
    newer = ctx.save(tmp_path / "latest/c", {"step": 2})
    await committing.reached()
    opening.release(older)
    await until(lambda: waits_for(older, newer))
    committing.release(newer)
    await asyncio.gather(older, newer)
    assert await ctx.load(run_folder / "c") == {"step": 2}


async def test_an_overtaken_save_is_kept_if_the_later_one_fails(
    ctx, tmp_path, run_folder, monkeypatch
):
    def refuse(*_):
        raise OSError("refused")

    opening = HeldCall(monkeypatch, LocalTransport, "open")
    older = ctx.save(run_folder / "c", {"step": 1})
    await opening.reached()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="refused"):
        patch.setattr(LocalFile, "commit", refuse)
        await ctx.save(tmp_path / "latest/c", {"step": 2})
    opening.release(older)
    await older
    assert await ctx.load(run_folder / "c") == {"step": 1}


async def test_an_overtaken_save_leaves_the_file_of_one_that_was_cancelled_too_late(
    ctx, tmp_path, run_folder, monkeypatch
):
    opening = HeldCall(monkeypatch, LocalTransport, "open")
    oldest = ctx.save(run_folder / "c", {"step": 1})
    await opening.reached()
    await ctx.save(tmp_path / "latest/c", {"step": 2})
    committing = HeldCall(monkeypatch, LocalFile, "commit")
    newest = ctx.save(tmp_path / "latest/c", {"step": 3})
    await committing.reached()
    newest.cancel()
    committing.release(newest)
    opening.release(oldest)
    await oldest
    assert await ctx.load(run_folder / "c") == {"step": 3}


async def test_files_that_share_a_name_s_identity_by_accident_are_both_saved(
    ctx, tmp_path, monkeypatch
):
    await ctx.save(tmp_path / "a", {"step": 0})
    monkeypatch.setattr(LocalFile, "name_identity", lambda _: b"the same")
    await save_twice(ctx, monkeypatch, f"{tmp_path}/a", f"{tmp_path}/b", "open")
    assert [await ctx.load(tmp_path / name) for name in "ab"] == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize("capture_bytes", [0, None])
@pytest.mark.parametrize("builds_beside", [True, False])
async def test_the_later_save_wins_in_a_region(shm, monkeypatch, builds_beside, capture_bytes):
    async with gpuio.Context(capture_bytes=capture_bytes) as ctx:
        await ctx.map("mem://localhost/c", MiB, create=True)
        monkeypatch.setattr(MemoryTransport, "builds_beside", builds_beside)
        opening = HeldCall(monkeypatch, MemoryTransport, "open")
        older = ctx.save("mem:///c", {"step": 1}, overwrite=True)
        await opening.reached()
        await ctx.save("mem://localhost/c", {"step": 2})
        opening.release(older)
        assert await older == older.transferred and await older.captured is None
        assert await ctx.load("mem://localhost/c") == {"step": 2}


@pytest.mark.parametrize("call", ["open", "write", "commit"])
async def test_a_save_on_a_mount_that_hangs_holds_up_no_other(sim, ctx, call):
    sim.target("/hung")
    sim.stall("/hung/c", on=call, seconds=1000)
    hung = ctx.save("/hung/c", {"step": 1})
    await asyncio.sleep(1)
    await ctx.save("/data/c", {"step": 2})
    assert sim.time() < 2 and not hung.done()
    await hung
    assert await ctx.load("/hung/c") == {"step": 1}


async def test_a_save_does_not_go_ahead_of_a_stalled_one_that_may_yet_take_the_name(
    tmp_path, run_folder, remote, monkeypatch
):
    async with gpuio.Context(stall_timeout=0.2) as ctx:
        await ctx.stat(remote)
        committing = HeldCall(monkeypatch, LocalFile, "commit")
        older = ctx.save(run_folder / "c", {"step": 1})
        await committing.reached()
        older.cancel()
        with pytest.raises(gpuio.StalledError):
            await older
        with pytest.raises(gpuio.StalledError, match="may yet change the same target"):
            await ctx.save(f"{remote}/latest/c", {"step": 2})
        set_stall_timeout(ctx, 30)
        committing.release(older)
        await until(lambda: not ctx._dispatcher.stuck)
        await ctx.save(f"{remote}/latest/c", {"step": 3})
        assert await ctx.load(run_folder / "c") == {"step": 3}


async def test_the_order_forgets_saves_that_have_ended(sim, ctx):
    sim.target("/data", bandwidth=MiB)
    last = ctx.save("/data/0", {"x": np.ones(1)})
    order = _save_order._orders[id(ctx._dispatcher)]
    for step in range(1, 50):
        last, _ = ctx.save(f"/data/{step}", {"x": np.ones(1)}), await last
        assert len(order.commits) <= 2 and len(order.queues) <= 4
    await last
    assert not (order.entries or order.queues or order.writers or order.commits)
