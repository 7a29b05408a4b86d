"""What a relay between a client and a server can see and do, and how TLS bears faults.

Most tests run twice: on loopback with `?encrypt=true`, and between two network namespaces, where
nobody asks for TLS.
"""

import asyncio
import collections
import contextlib
import errno
import operator
import os
import platform

import numpy as np
import pytest

import gpuio
from gpuio.transports.remote import _session, backends, handshake, tls, wire
from gpuio.transports.remote.wire import Frame, Kind
from tests import gpu, namespaces
from tests.remote import ServerProcess, TcpProxy
from tests.support import KiB, MiB, blank, noise, run_python, same, threads_and_descriptors, until
from tests.transports.local.seccomp import PROCESS_VM_READV, PROCESS_VM_WRITEV, REFUSE_SYSCALLS

TOKEN = "0123456789abcdef" * 2
NAME = "a-private-name"
CLEAR_BYTES = handshake.GREETING.size + wire.HEADER.size
"""Each side sends this much before TLS."""


class Network:
    """Starts servers, and relays to them. The test's own thread is on the client's side."""

    def __init__(self, server_namespace=None):
        self._namespace = server_namespace
        self.query = "" if server_namespace else "encrypt=true"
        both = namespaces.CLIENT, namespaces.SERVER
        self.near, self.far = both if server_namespace else ["127.0.0.1"] * 2

    def serve(self, root, *arguments):
        with namespaces.inside(self._namespace) if self._namespace else contextlib.nullcontext():
            arguments = root, "--writable", "--host", self.far, *arguments
            return ServerProcess(*arguments, GPUIO_TOKEN=TOKEN)

    def relay(self, server, **options):
        return TcpProxy(server.port, **{"near": self.near, "far": self.far, **options})


@pytest.fixture(
    scope="module", params=["loopback", pytest.param("namespaces", marks=pytest.mark.system)]
)
def network(request):
    if request.param == "loopback":
        yield Network()
        return
    with namespaces.pair() as (client, server), namespaces.inside(client):
        yield Network(server)


between_namespaces = pytest.mark.parametrize(
    "network", [pytest.param("namespaces", marks=pytest.mark.system)], indirect=True
)


@pytest.fixture(scope="module")
def process(network, tmp_path_factory):
    with network.serve(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def relay(network, process, tmp_path):
    """A relay, whose `uri(name)` leads to a file in `tmp_path`."""
    with network.relay(process) as relay:
        relay.uri = lambda name: f"{relay.url}/{tmp_path.name}/{name}?{network.query}"
        yield relay


@pytest.fixture
async def client():
    async with gpuio.Context(token=TOKEN) as ctx:
        yield ctx


def record(relay):
    """Return all that passes from now on, by each connection's number and direction."""
    streams = collections.defaultdict(bytearray)
    relay.alter = lambda number, inbound, _, data: streams[number, inbound].extend(data) or data
    return streams


def shows(streams, secret):
    return any(secret in stream for stream in list(streams.values()))


async def test_a_relay_sees_no_byte_of_data_and_no_name(client, relay, tmp_path):
    streams, secret = record(relay), b"top secret bytes"
    content = np.frombuffer(secret * (5 * MiB // len(secret)), np.uint8)
    await client.mkdir(relay.uri(NAME))
    await (request := client.write(relay.uri(f"{NAME}/old"), content))
    await client.rename(relay.uri(f"{NAME}/old"), source := relay.uri(f"{NAME}/{NAME}"))
    assert await client.list(relay.uri(NAME)) == [NAME] and request.route.path == "tls"
    for nbytes in (100, 100 * KiB, content.size):
        await client.read(source, out := blank(nbytes))
        assert same(out, content[:nbytes])
    await client.read_many(source, rows := blank(50, 32), np.arange(50) * 64)
    assert rows.tobytes() == secret * 100
    await client.save(model := relay.uri(f"{NAME}/m.safetensors"), {NAME: content[:64]})
    assert same((await client.load(relay.uri(NAME), device="cpu"))[NAME], content[:64])
    await client.remove(model)
    assert sum(map(len, streams.values())) > 2 * content.size
    for hidden in (secret, NAME.encode(), tmp_path.name.encode(), TOKEN.encode()):
        assert not shows(streams, hidden)


def tamper(relay, how, is_chosen, at):
    """Alter each chosen stream at an offset. Return a list that grows each time that happens."""
    done = []

    def alter(number, inbound, so_far, data):
        if not is_chosen(number, inbound) or not so_far <= at < so_far + len(data):
            return data
        done.append(number)
        before, byte, after = data[: at - so_far], data[at - so_far], data[at - so_far + 1 :]
        if how == "cut":
            relay.cut()
        return before + bytes({"flip": [byte ^ 1], "replay": [byte] * 2}.get(how, [])) + after

    relay.alter = alter
    return done


@pytest.mark.parametrize("how", ["flip", "drop", "replay", "cut"])
@pytest.mark.parametrize("write", [False, True], ids=["read", "write"])
async def test_an_altered_byte_of_data_is_an_error(client, relay, tmp_path, how, write):
    (content := noise(MiB)).tofile(tmp_path / "x")
    done = tamper(relay, how, lambda number, inbound: number and inbound == write, 300 * KiB)
    out = blank(MiB)
    with pytest.raises(ConnectionError) as caught:
        await (client.write if write else client.read)(relay.uri("x"), out)
    assert done and (write or how == "cut" or "altered" in str(caught.value))
    assert ((out == content) | (out == 0xEE)).all() and (out[300 * KiB :] == 0xEE).all()
    assert same(np.fromfile(tmp_path / "x", np.uint8), content)
    tamper(relay, how, lambda *_: False, 0)
    await client.read(relay.uri("x"), out)
    assert same(out, content)


@pytest.mark.parametrize("how", ["replay", "drop", "swap"])
async def test_whole_records_cannot_be_replayed_dropped_or_swapped(client, relay, tmp_path, how):
    noise(MiB).tofile(tmp_path / "x")
    unsent, records = bytearray(), []

    def alter(number, inbound, so_far, data):
        if number != 1 or inbound or so_far + len(data) <= CLEAR_BYTES:
            return data
        start = max(CLEAR_BYTES - so_far, 0)
        sent = data[:start]
        unsent.extend(data[start:])
        while len(unsent) >= (size := 5 + int.from_bytes(unsent[3:5])):
            records.append(bytes(unsent[:size]))
            del unsent[:size]
            changes = {"replay": {10: [9, 9]}, "drop": {10: []}, "swap": {10: [], 11: [10, 9]}}
            sent += b"".join(records[each] for each in changes[how].get(len(records), [-1]))
        return sent

    relay.alter = alter
    with pytest.raises(ConnectionAbortedError, match="altered or lost"):
        await client.read(relay.uri("x"), blank(MiB))


@pytest.mark.parametrize("inbound", [False, True])
async def test_no_altered_byte_of_a_handshake_gives_a_wrong_result(
    client, relay, path, inbound, monkeypatch
):
    monkeypatch.setattr(_session, "HEARTBEAT_S", 10)  # A ping would lengthen the recorded stream.
    streams, uri = record(relay), relay.uri(path.name)
    async with gpuio.Context(token=TOKEN) as first:
        expected = await first.stat(uri)
    outcomes = collections.Counter()
    for at in range(3, len(streams[0, inbound]), 13):
        tamper(relay, "flip", lambda _, direction: direction == inbound, at)
        async with gpuio.Context(token=TOKEN) as ctx:
            # A longer length leaves one side waiting. A few bytes that mean nothing have no effect.
            (end,) = await asyncio.gather(ctx.stat(uri, timeout=0.2), return_exceptions=True)
        assert end == expected or (isinstance(end, OSError) and end.errno != errno.ENOENT)
        outcomes[end == expected] += 1
    assert outcomes[True] <= 4 < outcomes[False]


async def test_a_recorded_connection_cannot_be_played_again(client, network, process, relay, path):
    streams = record(relay)
    await client.remove(relay.uri(path.name))
    path.touch()
    reader, writer = await asyncio.open_connection(network.far, process.port)
    writer.write(streams[0, True])
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        await asyncio.wait_for(reader.read(), 3)
    assert path.exists()


async def test_a_wrong_token_gets_nothing(relay, path):
    streams = record(relay)
    async with gpuio.Context(token=TOKEN[::-1]) as wrong, gpuio.Context() as none:
        with pytest.raises(PermissionError, match="token is not the server's"):
            await wrong.read(relay.uri(path.name), out := blank(100))
        with pytest.raises(PermissionError, match="needs a token"):
            await none.read(relay.uri(path.name), out)
    alert_bytes = 7
    assert len(streams[0, False]) == CLEAR_BYTES + alert_bytes and not streams[1, True]
    assert (out == 0xEE).all()


@pytest.mark.parametrize(
    ("forged", "code"),
    [
        (handshake.GREETING.pack(handshake.GREETING_MAGIC, 1, bytes(32)), errno.EPROTONOSUPPORT),
        (Frame(Kind.ERROR, count=errno.ENOENT, body=b"forged").encode(), errno.EPROTO),
        (Frame(Kind.ERROR, count=errno.ENOPKG, body=b"forged").encode(), errno.ENOPKG),
        (Frame(Kind.DONE, 0xFF, body=bytes(48)).encode() * 2, errno.EACCES),
    ],
    ids=["old version", "missing file", "no TLS", "plain acceptance"],
)
async def test_a_client_cannot_be_talked_down_to_the_clear(relay, forged, code):
    if not forged.startswith(handshake.GREETING_MAGIC):
        forged = handshake.greeting() + forged
    sent = bytearray()

    def alter(number, inbound, so_far, data):
        return sent.extend(data) or data if inbound else b"" if so_far else forged

    relay.alter = alter
    async with gpuio.Context(token=TOKEN, trusted_network=True) as ctx:
        with pytest.raises(OSError) as caught:
            await ctx.stat(relay.uri(NAME))
    assert caught.value.errno == code and "forged" not in str(caught.value)
    assert code != errno.EPROTONOSUPPORT or "upgrade gpuio at both ends" in str(caught.value)
    assert relay.connections == 1 and NAME.encode() not in sent


@pytest.mark.parametrize("write", [False, True], ids=["read", "write"])
async def test_cancels_and_deadlines_end_a_transfer_and_leave_its_buffer_alone(
    client, relay, path, content, write
):
    call, uri = client.write if write else client.read, relay.uri(path.name)
    out = blank(content.size)
    for timeout in (None, 0.2):
        relay.passes, relay.is_holding = lambda _, __, so_far: so_far < 200 * KiB, False
        request = call(uri, out, timeout=timeout)
        if not timeout:
            await until(lambda: relay.is_holding)
            request.cancel()
        if write:  # It ends only once the server has seen the connection close.
            await asyncio.sleep((timeout or 0) + 0.05)
            relay.passes = lambda *_: True
        with pytest.raises(gpuio.DeadlineError if timeout else asyncio.CancelledError):
            await asyncio.wait_for(asyncio.shield(request), 3)
        seen, relay.passes = out.copy(), lambda *_: True
        await client.read(uri, again := blank(content.size))
        assert same(again, content) and same(out, seen)


async def test_a_network_that_falls_silent_is_an_error(client, relay, path, impatient):
    relay.passes = lambda _, __, so_far: so_far < 200 * KiB
    with pytest.raises(ConnectionAbortedError, match="has not answered"):
        await client.read(relay.uri(path.name), blank(MiB))


async def test_a_killed_server_is_an_error_and_the_next_is_reached(client, network, path, content):
    with network.serve(path.parent) as server:
        uri = f"{server.url}/{path.name}?{network.query}"
        await client.read(uri, out := blank(content.size))
        server.freeze()
        requests = client.read(uri, out), client.write(uri, content)
        await asyncio.sleep(0.05)
        server.kill()
        for request in requests:
            with pytest.raises(ConnectionError):
                await request
    with network.serve(path.parent, "--port", server.port):
        await client.read(uri, out := blank(content.size))
    assert same(out, content)


async def test_a_gpu_buffer_is_read_and_written(client, relay, path, content):
    await client.read(relay.uri(path.name), buffer := gpu.GpuArray(blank(content.size)))
    await client.write(relay.uri("copy"), buffer)
    assert same(buffer.get(), content) and (path.parent / "copy").read_bytes() == content.tobytes()


async def test_transfers_of_any_size_pass_in_small_steps_and_across_changes_of_key(
    path, content, monkeypatch
):
    monkeypatch.setattr(tls, "RECORDS_PER_KEY", 3)
    sizes = [1, 16383, 16384, 16385, 65537, 256 * KiB, 256 * KiB + 1, 600 * KiB, MiB + 1]
    async with (
        gpuio.Context(token=TOKEN) as ctx,
        gpuio.serve(ctx, path.parent, writable=True) as server,
        gpuio.Context(token=TOKEN) as client,
    ):
        with TcpProxy(server.port, step_bytes=4099) as relay:
            for nbytes in sizes:
                uri = f"{relay.url}/{'x' * 200}{nbytes}?encrypt=true"
                await client.write(uri, content[:nbytes])
                assert await client.read(uri, out := blank(2 * MiB), partial=True) == nbytes
                await client.read(uri, exact := blank(nbytes))
                assert same(out[:nbytes], content[:nbytes]) and same(exact, content[:nbytes])
            for number in range(1500):  # Their listing is more than TLS takes at once.
                (path.parent / f"{number:0250}").touch()
            assert len(await client.list(f"{relay.url}?encrypt=true")) == 1500 + len(sizes) + 1


async def test_a_file_that_shrinks_under_a_read_gives_no_wrong_byte(client, relay, tmp_path):
    np.full(32 * MiB, 7, np.uint8).tofile(tmp_path / "x")
    relay.passes = lambda _, __, so_far: so_far < 200 * KiB
    request = client.read(relay.uri("x"), out := blank(32 * MiB), partial=True)
    await until(lambda: relay.is_holding)
    os.truncate(tmp_path / "x", 30 * MiB + 1)
    relay.passes = lambda *_: True
    assert await request == 30 * MiB + 1 and (out[: 30 * MiB + 1] == 7).all()


async def test_a_served_file_that_is_truncated_again_and_again_gives_no_zeros(client, relay, path):
    full, out = bytes([7]) * (3 * MiB), blank(3 * MiB)
    for turn in range(20):
        path.write_bytes(full)
        request = client.read(relay.uri(path.name), out, partial=True)
        await asyncio.sleep(turn / 4000)
        os.truncate(path, size := 1 + turn * 100_001)
        count = await request
        assert count >= size and (out[:count] == 7).all()


def test_a_buffer_that_maps_a_truncated_file_is_an_error(relay, path, content):
    program = f"""
        import os, sys, numpy, gpuio
        mapped = numpy.memmap(sys.argv[1], numpy.uint8, "w+", shape=1 << 20)
        os.truncate(sys.argv[1], 300 << 10)
        with gpuio.Context(token={TOKEN!r}) as ctx:
            for call, uri in (ctx.read, sys.argv[2]), (ctx.write, sys.argv[3]):
                for buffer in mapped, mapped[-100:]:
                    try:
                        call(uri, buffer)
                    except OSError as error:
                        print(error.errno)
            ctx.read(sys.argv[2], mapped[: 300 << 10])
    """
    mapped = path.with_name("mapped")
    said = run_python(program, mapped, relay.uri(path.name), relay.uri("copy"))
    assert said.split() == [str(errno.EFAULT)] * 4
    assert same(mapped.read_bytes(), content[: 300 * KiB])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64's call numbers")
def test_the_bytes_are_right_where_the_kernel_refuses_to_copy_them(relay, path, content):
    program = f"""
    rows, offsets = numpy.zeros((600, 2000), numpy.uint8), numpy.arange(600) * 1000
    with gpuio.Context(token={TOKEN!r}) as ctx:
        ctx.read_many(sys.argv[1], list(rows[:, :1000]), offsets)
        ctx.write_many({relay.uri("copy")!r}, list(rows[:, :1000]), offsets)
    """
    run_python(REFUSE_SYSCALLS + program, relay.uri(path.name), PROCESS_VM_READV, PROCESS_VM_WRITEV)
    assert same(path.with_name("copy").read_bytes(), content[:600_000])


async def test_a_context_leaves_no_thread_or_descriptor(network, process, path):
    async def use():
        async with gpuio.Context(token=TOKEN) as ctx:
            uri = f"{process.url}/{path.parent.name}/{path.name}?{network.query}"
            await ctx.read(uri, blank(9 * MiB))

    await use()
    before = threads_and_descriptors()
    await use()
    # The kernel lists a thread for a moment after it has been joined.
    await until(lambda: all(map(operator.le, threads_and_descriptors(), before)))


def test_a_fork_and_a_default_sigpipe_harm_no_connection(relay, path):
    program = f"""
        import os, signal, sys, gpuio
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        uri, out = {relay.uri(path.name)!r}, bytearray(1 << 20)
        with gpuio.Context(token={TOKEN!r}) as ctx, ctx.open(uri, "r+") as handle:
            handle.read(out)
            if not (child := os.fork()):
                with gpuio.Context(token={TOKEN!r}) as own:
                    own.read(uri, out)
                sys.exit(0)
            print(os.waitpid(child, 0)[1], handle.write(out))
            try:
                ctx.write(uri, bytes(32 << 20))
            except ConnectionError:
                print("lost", flush=True)
                os._exit(0)
    """
    relay.passes = lambda _, inbound, so_far: not (inbound and so_far > 2 * MiB and relay.cut())
    assert run_python(program).split() == ["0", str(MiB), "lost"]


@between_namespaces
@pytest.mark.parametrize("server_trusts", [False, True])
async def test_data_is_plain_only_if_both_ends_trust_the_network(network, tmp_path, server_trusts):
    (tmp_path / NAME).write_bytes(secret := b"top secret bytes")
    with network.serve(tmp_path, *["--trusted-network"] * server_trusts) as server:
        for option, query, client_trusts in [
            (False, "", False),
            (False, "trusted=true", True),
            (True, "", True),
            (True, "trusted=false", False),
            (True, "encrypt=true", False),
        ]:
            async with gpuio.Context(token=TOKEN, trusted_network=option) as ctx:
                with network.relay(server) as relay:
                    streams = record(relay)
                    await (request := ctx.read(f"{relay.url}/{NAME}?{query}", blank(len(secret))))
            is_plain, route = server_trusts and client_trusts, request.route
            assert shows(streams, secret) == is_plain == (route.path == "tcp")
            names_switch = not is_plain and "encrypt" not in query
            assert ("--trusted-network" in (route.reason or "")) == names_switch


@between_namespaces
async def test_a_request_for_rdma_names_the_switch_and_opens_no_port(client, process, relay, path):
    for query in ("via=ucx", "via=libfabric", "use_gdr=true"):
        await (request := client.read(uri := relay.uri(path.name) + query, blank(MiB)))
        assert request.route.path == "tls" and "?trusted=true" in request.route.reason
        with pytest.raises(gpuio.UnavailableError, match="--trusted-network"):
            await client.read(f"{uri}&fallback=false", blank(MiB))
    assert len(process.listening_ports()) == 1


@between_namespaces
@pytest.mark.skipif(not backends.binding_path(), reason="needs libfabric")
def test_a_link_is_made_on_a_network_that_both_ends_trust(network, path):
    # A thread that this process has kept from an earlier test would be in the wrong namespace.
    program = f"""
        import sys, gpuio
        with gpuio.Context(token={TOKEN!r}) as ctx:
            request = ctx.read(sys.argv[1], bytearray(1 << 20), wait=False)
            print(request.result(), request.route.engine)
    """
    with network.serve(path.parent, "--trusted-network") as server:
        uri = f"{server.url}/{path.name}?trusted=true&via=libfabric"
        assert run_python(program, uri).split() == [str(MiB), "libfabric"]


@between_namespaces
async def test_a_tunnel_s_near_end_must_ask_for_tls(client, network, process):
    with network.relay(process, near="127.0.0.1") as tunnel:
        for query in ("", "trusted=true"):
            with pytest.raises(PermissionError, match=r"add \?encrypt=true"):
                await client.stat(f"{tunnel.url}?{query}")
        assert (await client.stat(f"{tunnel.url}?encrypt=true")).is_dir


@between_namespaces
async def test_a_short_token_is_never_used_off_loopback(relay):
    streams = record(relay)
    async with gpuio.Context(token="horse") as ctx:
        with pytest.raises(PermissionError, match="gpuio serve --new-token"):
            await ctx.stat(relay.url)
    assert not streams[0, True]
