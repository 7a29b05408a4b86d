"""A client reaches only the memory that it was offered, and a stranger none."""

import asyncio
import contextlib
import errno
import socket

import numpy as np
import pytest

import gpuio
from gpuio.device import HOST
from gpuio.transports import Mode
from gpuio.transports.remote import libfabric, wire
from gpuio.transports.remote.endpoint import Messages
from gpuio.transports.remote.libfabric import _endpoint
from gpuio.transports.remote.wire import Flag, Kind
from tests import fabric
from tests.remote import RawClient, ServerProcess, is_closed, transfer_frame
from tests.support import KiB, MiB, blank, same, until

pytestmark = fabric.NEEDED

SIZE = MiB


async def new_endpoint():
    endpoint = await libfabric.LibfabricEndpoint.open(libfabric.providers_for("127.0.0.1")[0], True)
    return contextlib.closing(endpoint)


class LinkedClient(RawClient):
    """A session with a link and a handle of the region, on which a test sends what it likes."""

    async def begin(self, endpoint, mode):
        self.endpoint = endpoint
        self.offer = await self.request(Kind.LINK, flags=Flag.LIBFABRIC, body=endpoint.address)
        await endpoint.connect(self.offer.body)
        assert (await self.control.receive()).kind is Kind.DONE
        flags = Flag.REGION | wire.OPEN_MODES.index(mode)
        self.handle = (await self.request(Kind.OPEN, flags=flags, body=b"kv\0")).id

    async def transfer(self, kind, *pieces):
        frame = transfer_frame(kind, self.handle, *pieces)
        fields = {"handle": frame.handle, "count": frame.count, "body": frame.body}
        return await self.request(kind, flags=Flag.LIBFABRIC, **fields)


def move(endpoint, sending, tag, data):
    return endpoint.move(Messages(sending, False, tag, HOST, [(data.ctypes.data, data.size)], data))


@pytest.fixture
def memory():
    """The region is the second row."""
    return np.repeat(np.uint8([1, 2, 3]), SIZE).reshape(3, SIZE)


@pytest.fixture
async def client(ctx, shm, memory, request):
    ctx.expose("mem://localhost/kv", memory[1])
    async with (
        gpuio.serve(ctx, regions=["kv"], writable=True) as server,
        LinkedClient(server.url) as raw,
    ):
        with await new_endpoint() as endpoint:
            await raw.begin(endpoint, getattr(request, "param", Mode.UPDATE))
            yield raw


def is_untouched(memory):
    return (memory == [[1], [2], [3]]).all()


async def test_a_read_ends_with_the_region(client):
    for pieces in ([(SIZE, 9)], [(0, 9), (SIZE - 1, 9)], [(2**63 - 10, 9)], [(2**64 - 9, 9)]):
        reply = await client.transfer(Kind.READ, *pieces)
        assert reply.kind is Kind.ERROR or (reply.kind, reply.count) == (Kind.DONE, 0)
    reply = await client.transfer(Kind.READ, (SIZE - 5, 100))
    await move(client.endpoint, False, reply.id, out := blank(reply.count))
    assert same(out, [2] * 5)


async def test_a_write_past_the_region_is_refused(client, memory):
    for pieces in ([(SIZE - 1, 2)], [(0, 9), (SIZE, 9)], [(2**64 - 9, 9)], [(0, SIZE)] * 17):
        assert (await client.transfer(Kind.WRITE, *pieces)).kind is Kind.ERROR
    assert is_untouched(memory)


@pytest.mark.parametrize("client", [Mode.READ], indirect=True)
async def test_a_handle_that_reads_writes_nothing(client, memory):
    reply = await client.transfer(Kind.WRITE, (0, 9))
    await move(client.endpoint, True, reply.id, blank(9))
    assert reply.kind is Kind.ERROR and (await client.request(Kind.PING)).kind is Kind.DONE
    assert is_untouched(memory)


@pytest.mark.parametrize(("asked", "sent"), [(9, 10), (9, 8), (100 * KiB, MiB)])
async def test_a_message_of_another_size_ends_the_session(client, memory, asked, sent):
    reply = await client.transfer(Kind.WRITE, (SIZE - asked, asked))
    move(client.endpoint, True, reply.id, blank(sent))
    assert await is_closed(client.control)
    memory[1, -asked:] = 2
    assert is_untouched(memory)


async def test_a_write_takes_one_message_and_none_of_a_stranger_s(client, memory):
    reply = await client.transfer(Kind.WRITE, (0, 9))
    with await new_endpoint() as stranger:
        ports = _endpoint.LibfabricAddress.decode(client.offer.body)._replace(salt=0)
        connecting = asyncio.create_task(stranger.connect(ports.encode(), timeout_s=60))
        await asyncio.sleep(0)
        await move(stranger, True, reply.id, blank(9))
        await move(client.endpoint, True, reply.id, np.full(9, 2, np.uint8))
        await move(client.endpoint, True, reply.id, blank(9))
        assert (await client.control.receive()).kind is Kind.DONE
    await asyncio.gather(connecting, return_exceptions=True)
    assert is_untouched(memory)


@pytest.mark.parametrize("damage", ["empty", "cut", "provider", "family", "loopback"])
async def test_a_bad_address_is_refused_and_the_session_goes_on(server, monkeypatch, damage):
    with await new_endpoint() as endpoint:
        good = _endpoint.LibfabricAddress.decode(endpoint.address)
        bad = {
            "empty": b"",
            "cut": endpoint.address[:-1],
            "provider": good._replace(provider="shm").encode(),
            "family": good._replace(endpoints=(bytes(16),) * 2).encode(),
        }.get(damage, endpoint.address)
        if damage == "loopback":  # Pretend that only the session is on loopback.
            monkeypatch.setattr(_endpoint, "_is_on_loopback", lambda _: False)
        async with RawClient(server.url) as raw:
            reply = await raw.request(Kind.LINK, flags=Flag.LIBFABRIC, body=bad)
            reply = await raw.control.receive() if reply.kind is Kind.DATA else reply
            assert reply.kind is Kind.ERROR and reply.count in (errno.EPROTO, wire.BACKEND_MISSING)
            assert (
                await raw.request(Kind.PING)
            ).kind is Kind.DONE and not server._acceptor.state.links


@pytest.mark.parametrize(
    ("host", "expected"), [("127.0.0.1", True), ("::1", True), ("192.0.2.1", False)]
)
def test_an_endpoint_s_address_tells_whether_it_is_on_loopback(host, expected):
    family, before = (socket.AF_INET6, 6) if ":" in host else (socket.AF_INET, 2)
    sockaddr = np.uint16(family).tobytes() + bytes(before) + socket.inet_pton(family, host)
    assert _endpoint._is_on_loopback(sockaddr + bytes(8)) == expected


async def test_libfabric_s_ports_are_open_only_for_a_client_that_was_let_in(path):
    with ServerProcess(path.parent, GPUIO_TOKEN="right") as server:
        source, own = f"{server.url}/{path.name}?{fabric.ONLY}", server.listening_ports()
        async with gpuio.Context(token="wrong") as ctx:
            await asyncio.gather(ctx.read(source, blank(9)), return_exceptions=True)
        assert len(own) == 1 and server.listening_ports() == own
        async with gpuio.Context(token="right") as ctx:
            await ctx.read(source, blank(9))
            opened = [port.partition(":")[0] for port in server.listening_ports() - own]
            assert opened == ["0100007F"] * 2  # 127.0.0.1
        await until(lambda: server.listening_ports() == own)
