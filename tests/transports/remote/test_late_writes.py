"""A change that has failed with its session must not land on top of a later one."""

import asyncio

import pytest

from gpuio.transports.remote.wire import Flag, Kind
from tests.manual import ManualTransport
from tests.remote import TcpProxy
from tests.support import until
from tests.transports.remote.recording import record_frames


@pytest.fixture
def endings(monkeypatch):
    """The END_SESSION frames that a server in this process gets."""
    return record_frames(monkeypatch, Kind.END_SESSION)


async def test_a_session_that_the_server_has_not_seen_end_is_ended_before_the_next_write(
    ctx, server, tmp_path
):
    (tmp_path / "x").write_bytes(b"old")
    with TcpProxy(server.port) as proxy:
        handle = await ctx.open(source := f"{proxy.url}/x", "r+")
        await handle.write(b"one", 0)
        (old,) = server._acceptor.clients.values()

        # The network holds back all that the client sends, so the server will not see it leave.
        lost = proxy.connections
        proxy.passes = lambda number, inbound, _: number >= lost or not inbound
        failed = [handle.write(b"two", 0), handle.stat()]
        await until(lambda: proxy.is_holding)
        (peer,) = ctx._dispatcher.resolve(source)[1]._client.get()._peers.values()
        peer.thread.call(lambda: peer.session.fail(ConnectionAbortedError(103, "Silent")))
        ends = await asyncio.gather(*failed, return_exceptions=True)
        assert all(isinstance(end, ConnectionError) for end in ends)

        await ctx.write(source, b"new", 0)
        assert old not in server._acceptor.clients.values()
        assert not old.handles and not old.data_connections
        await handle.aclose()
    assert (tmp_path / "x").read_bytes() == b"new"


@pytest.mark.parametrize("change", ["write", "remove"])
@pytest.mark.parametrize(
    ("spared", "query"),
    [(0, ""), (0, "?trusted=true"), (1, "")],
    ids=["all is cut", "the change has other options", "only the data connection is cut"],
)
async def test_a_change_waits_for_a_failed_write_that_a_slow_disk_still_has(
    ctx, slow_server, device, endings, monkeypatch, change, spared, query
):
    removed = []
    monkeypatch.setattr(ManualTransport, "remove", lambda *_: removed.append(True))
    with TcpProxy(slow_server.port) as proxy:
        failed = ctx.write(source := f"{proxy.url}/x", b"old", 0)
        await until(lambda: device.in_flight)
        proxy.cut(skip=spared)
        with pytest.raises(ConnectionError):
            await failed
        await ctx.stat(source)  # What changes nothing does not wait.
        assert not endings

        source += query  # With other options, it has a session of its own.
        later = ctx.write(source, b"new", 0) if change == "write" else ctx.remove(source)
        await until(lambda: endings)
        await ctx.stat(source)
        assert not later.done() and not removed and len(device.started) == 1
        device.finish()
        await until(lambda: later.done() or device.in_flight)
        if device.in_flight:
            device.finish()
        await later
        await until(lambda: len(slow_server._acceptor.state.sessions) == 1 + bool(query))


async def test_a_patch_that_is_cancelled_leaves_its_session_alone(
    ctx, slow_server, device, endings
):
    cancelled = ctx.write(source := f"{slow_server.url}/x", b"old", 0)
    await until(lambda: device.in_flight)
    (session,) = slow_server._acceptor.clients.values()
    serving = list(session.data_connections)
    cancelled.cancel()
    # The server will now close that data connection, with no reply.
    await until(lambda: any(task.cancelling() for task in serving))
    if device.in_flight:
        device.finish()
    await until(cancelled.done)

    later = ctx.write(source, b"new", 0)
    await until(lambda: device.in_flight)
    device.finish()
    assert await later == 3
    assert not endings and list(slow_server._acceptor.clients.values()) == [session]


async def test_a_server_that_cannot_end_sessions_is_not_asked_to(ctx, server, tmp_path, endings):
    server._acceptor.state.features &= ~Flag.ENDS_SESSIONS
    with TcpProxy(server.port) as proxy:
        await ctx.write(source := f"{proxy.url}/x", b"old")
        proxy.cut()
        await ctx.write(source, b"new")
    assert not endings and (tmp_path / "x").read_bytes() == b"new"
