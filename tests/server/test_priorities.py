"""No request waits behind those of a lower priority, in a client's queues or a server's."""

import asyncio
import errno

import numpy as np
import pytest

from gpuio._base.priority import Priority
from gpuio.server import _client, _socket_io
from gpuio.transports import Mode
from gpuio.transports.remote import wire
from gpuio.transports.remote.wire import Kind
from tests.remote import RawClient
from tests.support import until


@pytest.fixture
def held(monkeypatch):
    """The server holds background requests about names until `held.release` is set."""

    class Held:
        count, release = 0, asyncio.Event()

    def holding(handler):
        async def handle(client, frame):
            if frame.priority is Priority.BACKGROUND:
                Held.count += 1
                await Held.release.wait()
            return await handler(client, frame)

        return handle

    for kind in (Kind.STAT, Kind.OPEN):
        monkeypatch.setitem(
            _client.ClientSession.HANDLERS, kind, holding(_client.ClientSession.HANDLERS[kind])
        )
    return Held


@pytest.mark.parametrize("priority", ["urgent", "normal"])
@pytest.mark.parametrize("verb", ["stat", "write"])
async def test_background_requests_do_not_fill_a_session(
    ctx, server, path, held, monkeypatch, verb, priority
):
    monkeypatch.setattr(wire, "MAX_SESSION_REQUESTS", 16)

    def start(priority):
        arguments = [b"x"] * (verb == "write")
        return getattr(ctx, verb)(f"{server.url}/{path.name}", *arguments, priority=priority)

    background = [start("background") for _ in range(20)]
    try:
        await until(lambda: held.count)
        await asyncio.wait_for(start(priority), 5)
    finally:
        held.release.set()
        await asyncio.gather(*background)


async def test_background_requests_do_not_fill_a_server(server, held, monkeypatch):
    monkeypatch.setattr(_client, "MAX_REQUESTS_IN_ALL", 16)
    async with RawClient(server.url) as crowd, RawClient(server.url) as other:
        for _ in range(17):
            crowd.send(Kind.STAT, priority=Priority.BACKGROUND, body=b"/\0")
        assert (await crowd.control.receive()).count == errno.EAGAIN
        for priority in (Priority.NORMAL, Priority.URGENT):
            assert (
                await other.request(Kind.STAT, priority=priority, body=b"/\0")
            ).kind is Kind.DONE


async def test_a_listing_does_not_wait_for_one_of_a_lower_priority(ctx, server, path, monkeypatch):
    real_list, slow = server.ctx.list, []

    def list_slowly(source, **options):
        if options["priority"] is not Priority.BACKGROUND:
            return real_list(source, **options)
        slow.append(asyncio.Future())
        return slow[0]

    monkeypatch.setattr(server.ctx, "list", list_slowly)
    background = ctx.list(server.url, priority="background")
    await until(lambda: slow)
    try:
        assert await asyncio.wait_for(ctx.list(server.url, priority="urgent"), 5) == [path.name]
    finally:
        slow[0].set_result([])
        await background


async def test_a_commit_has_its_own_priority_and_not_its_opening_s(server):
    async with RawClient(server.url) as raw:
        handle = await raw.open(b"x", Mode.REPLACE)
        with server.ctx.trace() as trace:
            await raw.request(Kind.COMMIT, priority=Priority.BACKGROUND, handle=handle)
    assert [(r.verb, r.priority) for r in trace.requests] == [("close", Priority.BACKGROUND)]


async def test_background_bytes_do_not_fill_the_queue_of_the_socket_threads(monkeypatch):
    workers, started = _socket_io.SocketWorkers(threads=1), []

    def start(socket, *_):
        started.append(socket)
        return asyncio.Future()

    monkeypatch.setattr(workers, "_start", start)
    priorities = [*[Priority.BACKGROUND] * 5, Priority.NORMAL, Priority.URGENT]
    moves = [
        asyncio.ensure_future(workers.move(number, np.empty(1, np.uint8), True, priority))
        for number, priority in enumerate(priorities)
    ]
    await until(lambda: 6 in started)
    assert started == [0, 1, 5, 6]
    for move in moves:
        move.cancel()
    workers.close()
