"""A truncation zeroes, in place, cached bytes that `sendfile` has already given to a socket."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest

import gpuio
from gpuio.server._client import ClientSession
from gpuio.transports import Slice, Transfer
from gpuio.transports.remote import _recheck, wire
from gpuio.transports.remote.wire import Kind
from tests import gpu
from tests.remote import TcpProxy
from tests.support import blank, same, until
from tests.transports.remote.recording import record_frames

SIZE = 100_000
"""A socket takes this much at once."""
CUT = 70_001
HANDSHAKE_BYTES = 128


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "SENDFILE_BYTES", SIZE)
    np.full(SIZE, 7, np.uint8).tofile(tmp_path / "x")
    os.utime(tmp_path / "x", (0, 0))  # A change then shows even on a coarse clock.
    return tmp_path / "x"


@pytest.fixture
def race(server, file):
    """Change the file once the server has sent all of a read, and before the client has it."""

    def passes(number, inbound, so_far):
        return inbound or number == 0 or so_far < HANDSHAKE_BYTES

    async def run(read, change):
        request, activity = read(f"{proxy.url}/{file.name}"), server._acceptor.state.activity
        await until(lambda: proxy.is_holding and not activity.count)
        change()
        proxy.passes = lambda *_: True
        return await request

    with TcpProxy(server.port, passes, step_bytes=64) as proxy:
        yield run


@pytest.fixture
def fstats(monkeypatch):
    """The FSTAT frames that a server in this process gets."""
    return record_frames(monkeypatch, Kind.FSTAT)


@pytest.mark.parametrize("put", [np.array, gpu.GpuArray], ids=["host", "gpu"])
async def test_a_read_that_a_truncation_overtakes_is_short(ctx, race, file, put):
    with pytest.raises(gpuio.ShortReadError, match=f"is {CUT} bytes long"):
        await race(lambda url: ctx.read(url, put(blank(SIZE))), lambda: os.truncate(file, CUT))


async def test_a_copied_read_gives_what_the_file_held(ctx, race, file):
    out = blank(SIZE - 1)
    await race(lambda url: ctx.read(url, out), lambda: os.truncate(file, CUT))
    assert (out == 7).all()


async def test_a_partial_read_counts_only_what_is_left(ctx, race, file):
    out = blank(SIZE)
    count = await race(lambda url: ctx.read(url, out, partial=True), lambda: os.truncate(file, CUT))
    assert count == CUT and (out[:CUT] == 7).all()


async def test_a_read_of_several_pieces_is_short_too(ctx, race, file):
    """The second piece is on another device, so the first is a request of its own."""
    buffers = [blank(SIZE), gpu.GpuArray(blank(8))]
    with pytest.raises(gpuio.ShortReadError):
        await race(lambda url: ctx.read_many(url, buffers, [0, 0]), lambda: os.truncate(file, CUT))


async def test_a_file_that_grows_back_gives_no_zeros_that_it_never_held(ctx, race, file):
    def shrink_and_grow():
        os.truncate(file, CUT)
        file.write_bytes(b"\7" * SIZE)

    out = blank(SIZE)
    assert await race(lambda url: ctx.read(url, out), shrink_and_grow) == SIZE
    assert (out == 7).all()


async def test_a_file_that_has_changed_is_copied_and_then_read_once(ctx, server, file, fstats):
    async with ctx.open(f"{server.url}/{file.name}") as handle:
        with file.open("ab") as end:
            end.write(b"more")
        await handle.read(blank(SIZE))
        with server.ctx.trace() as trace:
            await handle.read(out := blank(SIZE))
    assert [r.route.path for r in trace.requests if r.verb == "read"] == ["page-cache"]
    assert len(fstats) == 1 and (out == 7).all()


async def test_the_check_costs_one_frame_a_slice_and_none_for_small_pieces(
    ctx, server, path, content, fstats
):
    async with ctx.open(f"{server.url}/{path.name}") as handle:
        await handle.read(blank(wire.SENDFILE_BYTES - 1))
        await handle.read_many(np.empty((500, 4096), np.uint8), np.arange(500) * 8192)
        assert not fstats
        await handle.read(out := blank(content.size))
    assert len(fstats) == 1 and same(out, content)


async def test_a_cancel_does_not_wait_for_the_check(ctx, server, file, monkeypatch):
    asked = asyncio.Event()

    async def hang(client, frame):
        asked.set()
        await asyncio.Future()

    monkeypatch.setitem(ClientSession.HANDLERS, Kind.FSTAT, hang)
    request = ctx.read(f"{server.url}/{file.name}", blank(SIZE))
    await asked.wait()
    request.cancel()
    await until(request.cancelled)


def test_a_slice_is_checked_if_it_holds_enough_of_any_one_piece(monkeypatch):
    monkeypatch.setattr(wire, "SENDFILE_BYTES", 8)
    random, handle = np.random.default_rng(0), SimpleNamespace(version=[gpuio.Stat(99, 0, False)])
    for _ in range(500):
        ends, slice_ = random.integers(1, 10, 6).cumsum(), Slice()
        slice_.transfer = Transfer(False, -1, None, ends[-1], table=np.stack((ends, ends, ends)))
        slice_.start, slice_.end = sorted(random.choice(ends[-1] + 1, 2, replace=False).tolist())
        longest = max(size for *_, size in slice_.transfer.pieces(slice_.start, slice_.end))
        assert _recheck._may_use_sendfile(slice_, handle) == (longest >= 8)
