"""Servers that are killed, stopped, cut off, restarted or out of step."""

import asyncio
import contextlib
import errno
import math
import os
import socket
import time

import pytest

import gpuio
from gpuio.transports import Stat
from gpuio.transports.remote import _session, handshake, wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.security import Security
from gpuio.transports.remote.wire import Frame, Kind
from tests.remote import ServerProcess, TcpProxy
from tests.support import LONG_S, MiB, blank, noise, pass_deadlines, same, until

SIZE = 48 * MiB


@pytest.fixture
def big(tmp_path):
    (content := noise(SIZE)).tofile(tmp_path / "x")
    return content


@pytest.fixture
def process(tmp_path):
    with ServerProcess(tmp_path, "--writable") as server:
        yield server


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_a_lost_server_fails_every_read_and_never_touches_a_buffer_again(
    ctx, process, big, via, impatient, how
):
    source, outs = f"{process.url}/x?{via}", blank(4, SIZE)
    await ctx.read(source, blank(1))
    requests = [ctx.read(source, outs[turn % 4]) for turn in range(300)]
    await until(lambda: requests[0].transferred)
    getattr(process, how)()
    async with asyncio.timeout(8):
        ends = await asyncio.gather(*requests, return_exceptions=True)
    seen = outs.copy()
    assert all(end == SIZE or isinstance(end, ConnectionError) for end in ends)
    assert all(same(outs[turn], big) for turn in range(4) if ends[turn] == SIZE)
    assert isinstance(ends[-1], ConnectionError) and ends[-1].filename == source
    if how == "freeze":
        process.thaw()
        assert await ctx.read(source, blank(SIZE)) == SIZE
    assert same(outs, seen)


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_an_interrupted_replacement_leaves_the_old_file(
    ctx, process, tmp_path, via, impatient, how
):
    (tmp_path / "x").write_bytes(b"old")
    with pytest.raises(ConnectionError):
        async with ctx.open(f"{process.url}/x?{via}", "w") as handle:
            requests = [handle.write(blank(SIZE), turn * SIZE) for turn in range(8)]
            await until(lambda: requests[0].transferred)
            getattr(process, how)()
            # If those had all ended by now, a server that wakes would rightly commit the file.
            requests.append(handle.write(b"last", 8 * SIZE))
            # The failures count as retrieved.
            await asyncio.gather(*requests, return_exceptions=True)
    if how == "freeze":
        process.thaw()
        await until(lambda: not any(str(tmp_path) in each for each in process.descriptors()))
    assert os.listdir(tmp_path) == ["x"] and (tmp_path / "x").read_bytes() == b"old"


async def test_a_client_that_is_killed_leaves_the_old_file(process, tmp_path, ctx, via):
    (tmp_path / "x").write_bytes(b"old")
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx, ctx.open(sys.argv[1], "w") as handle:
            handle.write(data := bytes(32 << 20))
            print(sys.argv[1], flush=True)
            while True:
                handle.write(data)
    """
    ServerProcess(f"{process.url}/x?{via}", program=program).kill()
    await until(lambda: not any(str(tmp_path) in each for each in process.descriptors()))
    await until(lambda: len(process.listening_ports()) == 1)
    assert await ctx.list(process.url) == ["x"] and (tmp_path / "x").read_bytes() == b"old"


async def test_a_timeout_is_kept_though_the_server_is_stopped(ctx, process, big):
    async with ctx.open(f"{process.url}/x") as handle:
        await handle.read(blank(SIZE))
        process.freeze()
        source, soon = f"{process.url}/x", {"timeout": 0.05}
        requests = [handle.read(blank(SIZE), **soon), handle.stat(**soon), ctx.list(source, **soon)]
        requests += [ctx.read(source, blank(1), **soon), ctx.write(source, b"new", **soon)]
        async with asyncio.timeout(2):  # That is well before the server counts as lost.
            ends = await asyncio.gather(*requests, return_exceptions=True)
        assert all(isinstance(end, gpuio.DeadlineError) for end in ends)
        process.thaw()
        await handle.read(out := blank(SIZE))
    assert same(out, big)


async def test_a_stopped_server_costs_another_nothing(ctx, process, remote, big):
    await ctx.read(f"{process.url}/x", blank(SIZE))
    process.freeze()
    stuck = [ctx.read(f"{process.url}/x", blank(5 * MiB)) for _ in range(20)]
    await ctx.read(f"{remote}/x", out := blank(SIZE))
    assert same(out, big) and not any(request.done() for request in stuck)
    process.thaw()
    assert await asyncio.gather(*stuck) == [5 * MiB] * 20


def silence_one_connection():
    """Silence the first connection to carry a MiB. One chosen beforehand might get no work."""
    chosen = {}
    return lambda number, _, so_far: so_far < MiB or chosen.setdefault("silent", number) != number


@pytest.mark.parametrize("which", ["all", "one connection", "requests"])
@pytest.mark.parametrize("write", [False, True])
async def test_a_network_that_falls_silent_is_an_error(ctx, process, big, impatient, which, write):
    def passes(number, inbound, so_far):
        if which == "all":
            return not proxy.is_holding and so_far < MiB
        return not number or so_far < 128

    with TcpProxy(
        process.port, silence_one_connection() if which == "one connection" else passes
    ) as proxy:
        with pytest.raises(ConnectionAbortedError, match="has not answered"):
            async with asyncio.timeout(6):
                await (ctx.write if write else ctx.read)(f"{proxy.url}/x", blank(SIZE))
        proxy.passes = lambda *_: True
        await ctx.read(f"{proxy.url}/x", out := blank(SIZE))
    assert same(out, big)


async def test_an_immediate_retry_after_a_silence_connects_again(
    ctx, process, big, impatient, monkeypatch
):
    def fail(session, failure, fail=_session.RemoteSession.fail):
        fail(session, failure)
        time.sleep(0.3)  # The request fails before the session's cleanup has run.

    monkeypatch.setattr(_session.RemoteSession, "fail", fail)
    with TcpProxy(process.port, lambda number, inbound, so_far: so_far < MiB) as proxy:
        with pytest.raises(ConnectionAbortedError):
            await ctx.read(f"{proxy.url}/x", blank(SIZE))
        assert await ctx.read(f"{proxy.url}/x", blank(9)) == 9


async def test_one_silent_connection_among_busy_ones_is_an_error(ctx, process, big, impatient):
    with TcpProxy(process.port, silence_one_connection()) as proxy:
        bulk = ctx.read(f"{proxy.url}/x", blank(SIZE))
        async with asyncio.timeout(6):
            while not bulk.done():
                await asyncio.gather(ctx.read(f"{proxy.url}/x", blank(9)), return_exceptions=True)
        assert isinstance(bulk.exception(), ConnectionAbortedError)


@pytest.mark.parametrize("after_bytes", [0, 20, 129, 200, 100_000, 4 * MiB + 100])
async def test_a_connection_that_is_cut_anywhere_is_never_a_success(process, big, after_bytes):
    def passes(number, inbound, so_far):
        if number and not inbound and so_far >= after_bytes:
            proxy.cut()
        return True

    # With two threads, each connection has more than one chunk to carry.
    async with gpuio.Context(threads=2) as ctx:
        with TcpProxy(process.port, passes) as proxy, pytest.raises(ConnectionError):
            await ctx.read(f"{proxy.url}/x", blank(SIZE))


async def test_connections_come_back_after_a_restart_and_so_do_readers(ctx, tmp_path, big, via):
    for name in ("same", "replaced", "removed", "written"):
        (tmp_path / name).write_bytes(b"old")
    async with contextlib.AsyncExitStack() as stack:
        first = stack.enter_context(ServerProcess(tmp_path, "--writable"))
        handles = {
            name: await stack.enter_async_context(ctx.open(f"{first.url}/{name}?{via}", mode))
            for name, mode in {
                "same": "r",
                "replaced": "r",
                "removed": "r",
                "written": "r+",
            }.items()
        }
        await handles["same"].read(blank(3))
        first.kill()
        with pytest.raises(ConnectionError):
            await ctx.stat(f"{first.url}/x")
        await ctx.write(tmp_path / "replaced", b"new")
        await ctx.remove(tmp_path / "removed")

        stack.enter_context(ServerProcess(tmp_path, "--writable", "--port", first.port))
        await ctx.read(f"{first.url}/x?{via}", out := blank(SIZE))
        await asyncio.gather(*(handles["same"].read(old := bytearray(3)) for _ in range(5)))
        assert same(out, big) and old == b"old"
        for name in ("replaced", "removed"):
            with pytest.raises(OSError) as caught:
                await handles[name].read(blank(3))
            assert caught.value.errno == errno.ESTALE
        with pytest.raises(ConnectionError):
            await handles["written"].write(b"new")


@pytest.mark.parametrize("nbytes", [10, MiB])
async def test_a_connection_that_died_unnoticed_costs_no_error(ctx, process, big, nbytes):
    def passes(number, inbound, so_far):
        if number < old:
            proxy.cut(old)
        return True

    with TcpProxy(process.port) as proxy:
        await ctx.read(f"{proxy.url}/x", blank(1))
        old, proxy.passes = proxy.connections, passes
        await ctx.read(f"{proxy.url}/x", out := blank(nbytes))
        assert same(out, big[:nbytes]) and proxy.connections > old


async def test_a_context_closes_though_a_write_has_stalled(process, via):
    async with gpuio.Context(stall_timeout=0.1) as ctx:
        handle = await ctx.open(f"{process.url}/x?{via}", "w")
        await handle.write(blank(SIZE))
        process.freeze()
        request = handle.write(blank(SIZE), timeout=LONG_S)
        await until(process.has_unread_bytes)  # A write that is not yet sent would stop at once.
        pass_deadlines(ctx)
        with pytest.raises(gpuio.StalledError):
            await request
    await until(lambda: not ctx._dispatcher.stuck)


def data(count):
    return Frame(Kind.DATA, count=count).encode()


def done(count):
    return Frame(Kind.DONE, count=count).encode()


@pytest.mark.parametrize(
    "reply",
    [
        data(101) + bytes(101) + done(101),
        data(2**64 - 1) + bytes(5000),
        data(50) + bytes(50) + done(100),
        done(100),
        data(100) + bytes(100) + data(100),
        Frame(Kind.ERROR).encode(),
        Frame(Kind.ERROR, count=5, body=bytes(5000)).encode(),
        b"\xff" * 100,
    ],
    ids=range(8),
)
async def test_a_server_that_is_out_of_step_gets_no_success_and_no_byte_too_many(ctx, reply):
    async def fake_server(sock):
        with contextlib.closing(FrameConnection(sock)) as connection, contextlib.suppress(OSError):
            client = await handshake.authenticate_client(connection, Security(None))
            connection.post(client.acceptance(Security(None), b"s" * 16, 0))
            while frame := await connection.receive():
                stat = Frame(Kind.DONE, id=frame.id, body=wire.encode_stat(Stat(100, 0, False)))
                connection.post(reply if frame.kind is Kind.READ else stat)

    async def accept():
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(fake_server((await loop.sock_accept(listener))[0]))

    loop, out = asyncio.get_running_loop(), blank(200)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        accepting = asyncio.create_task(accept())
        with pytest.raises(OSError) as caught:
            await ctx.read(f"rdma://127.0.0.1:{listener.getsockname()[1]}/x", out[:100])
        accepting.cancel()
        await asyncio.wait([accepting])
    assert caught.value.errno == errno.EPROTO and (out[100:] == 0xEE).all()


async def test_idle_connections_that_a_proxy_has_closed_cost_no_error(ctx, process, big):
    with TcpProxy(process.port) as proxy:
        await ctx.read(f"{proxy.url}/x", out := blank(SIZE))
        proxy.cut(skip=1)
        await asyncio.sleep(0.1)
        for nbytes in (100_000, 100, SIZE):
            assert await ctx.read(f"{proxy.url}/x", out[:nbytes]) == nbytes
    assert same(out, big)


@pytest.mark.parametrize("nbytes", [30_000, 200_000])
async def test_a_server_that_drains_waits_for_bytes_on_a_slow_network(ctx, process, big, nbytes):
    def passes(number, inbound, so_far):
        return inbound or not number or so_far < 100 or time.monotonic() > flows_at

    flows_at = math.inf
    with TcpProxy(process.port, passes) as proxy:
        await ctx.stat(proxy.url)
        request = ctx.read(f"{proxy.url}/x", out := blank(nbytes))
        await until(lambda: proxy.is_holding)
        await asyncio.sleep(1.5 * _session.HEARTBEAT_S)
        process.process.terminate()
        flows_at = time.monotonic() + 2
        await request
    assert same(out, big[: out.size])
