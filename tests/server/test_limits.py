"""A request past a limit is refused quickly. Below the limits, no client costs the others much."""

import asyncio
import contextlib
import errno
import pkgutil
import random
import resource
import threading
import weakref

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import gpuio
from gpuio._base.priority import Priority
from gpuio.server import _acceptor, _buffers, _client, _fabric_handler
from gpuio.transports import Mode
from gpuio.transports.remote import _fabric_engine, handshake, wire
from gpuio.transports.remote.wire import Frame, Kind, Pieces
from tests import fabric
from tests.remote import RawClient, ServerProcess, is_closed, transfer_frame
from tests.support import KiB, MiB, blank, noise, same, until


def code_of(reply):
    return errno.errorcode[reply.count] if reply.kind is Kind.ERROR else reply.kind.name


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (wire.HEADER.pack(Kind.READ, 0, 0, 0, 2**32 - 1, 0, 1, 0, 0), "EMSGSIZE"),
        (transfer_frame(Kind.READ, 1, (0, 16 * MiB + 1)), "EMSGSIZE"),
        (transfer_frame(Kind.WRITE, 1, (0, 2**63)), "EMSGSIZE"),
        (transfer_frame(Kind.READ, 1, *[(0, 1)] * 4097), "EMSGSIZE"),
        (transfer_frame(Kind.READ, 1, (0, 5), (0, 0)), "EPROTO"),
        (transfer_frame(Kind.READ, 1, (2**63, 5)), "EPROTO"),
        (transfer_frame(Kind.READ, 1, (0, 2**64 - 1), (0, 6))._replace(count=5), "EPROTO"),
        (Frame(Kind.OPEN, body=b"x\0"), "EPROTO"),
    ],
    ids=range(8),
)
async def test_a_frame_past_a_limit_is_refused_before_its_bytes_come(server, path, frame, code):
    async with RawClient(server.url) as raw:
        await raw.open(path.name.encode(), Mode.UPDATE)
        (conn := await raw.data_connection()).post(frame)
        assert code_of(await conn.receive()) == code and await is_closed(conn)
        assert code_of(await raw.request(Kind.STAT, body=b"\0")) == "DONE"


async def test_a_handle_is_its_own_client_s_and_keeps_to_its_mode(server, path, content):
    async with RawClient(server.url) as owner, RawClient(server.url) as other:
        reader = await owner.open(path.name.encode())
        (conn := await other.data_connection()).post(transfer_frame(Kind.READ, reader, (0, 5)))
        assert code_of(await conn.receive()) == "EBADF"
        (conn := await owner.data_connection()).post(
            transfer_frame(Kind.WRITE, reader, (0, MiB)), bytes(MiB)
        )
        assert code_of(await conn.receive()) == "EBADF"
        for kind in (Kind.SYNC, Kind.COMMIT):
            assert code_of(await owner.request(kind, handle=reader)) == "EBADF"
        conn.post(transfer_frame(Kind.READ, reader, (0, 5)))  # The connection is still in step.
        assert code_of(await conn.receive()) == "DATA"
    assert same(path.read_bytes(), content)


async def test_requests_and_handles_past_their_limits_are_refused(server, path, monkeypatch):
    monkeypatch.setattr(_client, "MAX_HANDLES_PER_CLIENT", 3)
    monkeypatch.setattr(wire, "MAX_SESSION_REQUESTS", 4)
    async with RawClient(server.url) as raw:
        for _ in range(3):
            handle = await raw.open(path.name.encode())
        assert code_of(await raw.request(Kind.OPEN, body=path.name.encode() + b"\0")) == "EMFILE"
        await raw.request(Kind.CLOSE, handle=handle)
        await raw.open(path.name.encode())

        (client,) = server._acceptor.clients.values()
        async with client._listing_locks[Priority.URGENT]:
            *_, last = [raw.send(Kind.LIST, body=b"\0") for _ in range(5)]
            reply = await raw.control.receive()
        assert (reply.id, code_of(reply)) == (last, "EAGAIN")


async def test_the_client_never_reaches_the_limit_on_requests(ctx, remote, path):
    async with ctx.open(f"{remote}/{path.name}") as handle:
        stats = await asyncio.gather(*(handle.stat() for _ in range(3 * wire.MAX_SESSION_REQUESTS)))
    assert set(stats) == {await ctx.stat(path)}


async def test_the_client_waits_for_a_server_that_is_too_busy(
    ctx, server, path, content, monkeypatch
):
    monkeypatch.setattr(_client, "MAX_REQUESTS_IN_ALL", 2)
    server._acceptor.state.max_handles, outs = 3, blank(20, 100 * KiB)
    await asyncio.gather(*(ctx.read(f"{server.url}/{path.name}", out) for out in outs))
    await asyncio.gather(*(ctx.write(f"{server.url}/{number}", b"1") for number in range(20)))
    assert (outs == content[: 100 * KiB]).all() and len(await ctx.list(server.url)) == 21
    await until(lambda: not server._acceptor.state.handles)


async def test_a_background_request_gets_a_buffer_whatever_the_others_hold():
    buffers = _buffers.ChunkBufferPool()
    async with contextlib.AsyncExitStack() as leases, asyncio.timeout(20):
        for _ in range(_buffers.RESERVED_SLOTS + _buffers.SHARED_SLOTS):
            await leases.enter_async_context(buffers.lease(1, gpuio.Priority.NORMAL))
        waiting = asyncio.create_task(buffers.lease(1, gpuio.Priority.NORMAL).__aenter__())
        await until(lambda: buffers.has_waiters)
        for priority in (gpuio.Priority.BACKGROUND, gpuio.Priority.URGENT):
            await leases.enter_async_context(buffers.lease(1, priority))
        assert waiting.cancel()


async def test_reads_that_time_out_on_a_hung_disk_cost_the_session_nothing(
    ctx, slow_server, device, via
):
    device.window_bytes = 1 << 30
    async with asyncio.timeout(10), ctx.open(f"{slow_server.url}/x?{via}", "r+") as handle:
        first = handle.read(blank(100 * KiB))  # This makes the link.
        await until(lambda: device.in_flight)
        device.finish()
        await first
        for _ in range(20):  # Each takes two connections, and a client may have 32.
            with pytest.raises(gpuio.DeadlineError):
                await ctx.read(f"{slow_server.url}/hung?{via}", blank(5 * MiB), timeout=0.02)
        request = ctx.read(f"{slow_server.url}/healthy?{via}", blank(100 * KiB))
        await until(lambda: device.started[-1].endswith("healthy"))
        device.finish(-1)
        assert await request == 100 * KiB and (await handle.stat()).size


async def test_buffers_of_all_sizes_together_stay_within_the_bound():
    buffers, made = _buffers.ChunkBufferPool(), weakref.WeakValueDictionary()
    for nbytes, at_once in ((4 * MiB, 56), (5 * MiB, 28), (16 * MiB, 14), (1, 56)):
        async with asyncio.timeout(10), contextlib.AsyncExitStack() as leases:
            for _ in range(at_once):
                lease = buffers.lease(nbytes, gpuio.Priority.NORMAL)
                whole = (await leases.enter_async_context(lease)).base
                made[id(whole)] = whole
            assert sum(whole.size for whole in made.values()) <= 256 * MiB


async def test_a_refused_data_connection_fails_its_request_and_not_the_session(ctx, path):
    async with gpuio.serve(ctx, path.parent, writable=True, max_connections=2) as server:
        handle = await ctx.open(f"{server.url}/{path.name}", "r+")
        async with RawClient(server.url):
            with pytest.raises(ConnectionRefusedError, match="at most 2 connections"):
                await handle.write(b"1")
        assert await handle.write(b"1") == 1
        await handle.aclose()


async def test_past_the_limit_of_connections_clients_make_do_or_are_told(ctx, path, content):
    async with gpuio.serve(ctx, path.parent, max_connections=4) as server:
        source = f"{server.url}/{path.name}"
        async with gpuio.Context() as first, gpuio.Context() as second, gpuio.Context() as third:
            for client in (first, second):
                await client.read(source, blank(9))  # This gives each client one data connection.
            for client in (first, second):
                await client.read(source, out := blank(content.size))
                assert same(out, content)
                await until(lambda: len(server._acceptor._tasks) == 4)
            with pytest.raises(ConnectionRefusedError, match="at most 4 connections"):
                await third.stat(source)
            await first.aclose()
            await until(lambda: len(server._acceptor._tasks) == 2)
            assert await third.read(source, blank(9)) == 9


async def test_a_connection_that_never_authenticates_is_ended(server, monkeypatch):
    async with RawClient(server.url) as raw:
        monkeypatch.setattr(_acceptor, "HANDSHAKE_TIMEOUT_S", 0.05)
        assert await is_closed(raw.connect())


async def test_a_later_version_speaks_ours_and_an_earlier_one_is_told(server, monkeypatch):
    async with RawClient(server.url) as raw:
        for version, code in ((3, "DONE"), (1, "EPROTONOSUPPORT")):
            greeting = handshake.GREETING.pack(handshake.GREETING_MAGIC, version, bytes(32))
            (connection := raw.connect()).post(greeting, Frame(Kind.PROOF, body=bytes(48)))
            assert await connection.receive_bytes(8) == b"gpuio\0\x02\x00"
            await connection.receive_bytes(32)
            assert code_of(reply := await connection.receive()) == code
        assert b"upgrade gpuio at both ends" in reply.body


def test_the_frames_of_version_2_stay_as_they_are():
    frame = Frame(Kind.OPEN, 0x83, gpuio.Priority.BACKGROUND, 1, 2, 3, 4, b"x\0")
    assert frame.encode().hex(" ", -8) == (
        "1083020002000000 0100000000000000 0200000000000000 0300000000000000 0400000000000000 7800"
    )
    # A kind may be added only if it is sent just to peers that offer it by a flag, as this one is.
    assert (Kind.END_SESSION, wire.Flag.ENDS_SESSIONS) == (13, 0x20)
    required = [kind for kind in Kind if kind is not Kind.END_SESSION]
    assert required == [*range(1, 5), *range(8, 13), *range(16, 30)]


async def test_clients_that_do_not_read_or_write_hold_little_and_hold_up_nobody(
    ctx, tmp_path, content, path
):
    with ServerProcess(tmp_path, "--writable") as server:
        source, before = f"{server.url}/{path.name}", server.own_memory()
        raw_clients = [await RawClient(server.url).__aenter__() for _ in range(8)]
        for raw in raw_clients:
            reader, writer = await raw.open(path.name.encode()), await raw.open(b"y", Mode.REPLACE)
            for turn in range(24):
                conn = await raw.data_connection()
                if turn % 3 == 2:
                    conn.post(
                        transfer_frame(Kind.WRITE, writer, (0, 4 * MiB), priority=1), bytes(100)
                    )
                else:
                    pieces = [(0, 4 * MiB)] if turn % 3 else [(0, 2 * MiB)] * 2
                    conn.post(*[transfer_frame(Kind.READ, reader, *pieces, priority=1)] * 20)
        out = blank(3, 3 * MiB)
        async with asyncio.timeout(6):  # That is before the server gives up on the others.
            await ctx.read_many(source, out, [0, 3 * MiB, 6 * MiB])
            await ctx.write(f"{server.url}/copy", out)
        assert server.own_memory() - before < (64 * 4 + 32) * MiB
        for raw in raw_clients:
            raw.close()
    assert same((tmp_path / "copy").read_bytes(), content[: out.size])


@pytest.mark.parametrize("write", [False, True])
async def test_a_slow_client_gives_up_its_buffer_and_still_gets_every_byte(
    ctx, path, content, monkeypatch, write
):
    monkeypatch.setattr(_buffers, "RESERVED_SLOTS", 0)
    monkeypatch.setattr(_buffers, "SHARED_SLOTS", 1)
    pieces, data = [(5 * MiB, MiB + 1), (7, 3 * MiB - 1)], noise(4 * MiB, seed=1)
    async with gpuio.serve(ctx, path.parent, writable=True) as server, RawClient(server.url) as raw:
        handle, conn = await raw.open(path.name.encode(), Mode.UPDATE), await raw.data_connection()
        conn.post(
            *[transfer_frame(Kind.WRITE if write else Kind.READ, handle, *pieces)]
            * (1 if write else 3)
        )
        for start in range(0, 4 * MiB, 1500 * KiB):
            if write:
                conn.post(data.data[start : start + 1500 * KiB])
                await conn.drain()
            await ctx.write(f"{server.url}/other", blank(MiB))
        for _ in range(0 if write else 3):
            assert (await conn.receive()).count == 4 * MiB
            data = await conn.receive_bytes(4 * MiB)
            assert (await conn.receive()).count == 4 * MiB
        assert not write or code_of(await conn.receive()) == "DONE"
    stored = path.read_bytes()
    assert same(b"".join(stored[offset:][:size] for offset, size in pieces), data)


def test_200_clients_at_once_get_the_right_bytes(path, content):
    async def client(url, number):
        async with gpuio.Context(threads=2) as ctx:
            await ctx.stat(url)
            await everyone.wait()
            offset, nbytes = number * 30_011, [100, 70 * KiB, 3 * MiB][number % 3]
            await ctx.read(f"{url}/{path.name}", out := blank(nbytes), offset)
            await ctx.write(f"{url}/{number}", out)
            await everyone.wait()
        return same(out, content[offset:][:nbytes]) and same(
            out, (path.parent / f"{number}").read_bytes()
        )

    async def main(url):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client(url, number)) for number in range(200)]
        return [task.result() for task in tasks]

    everyone, limits = asyncio.Barrier(200), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        with ServerProcess(path.parent, "--writable") as server:
            assert gpuio.run(main(server.url)) == [True] * 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


# Fuzzing

WORDS = st.sampled_from([0, 1, 5, 4096, 4 * MiB, 2**63 - 1, 2**63, 2**64 - 1]) | st.integers(0, 99)


@hypothesis.settings(max_examples=500)
@hypothesis.given(
    st.binary(min_size=40, max_size=40), st.sampled_from(Kind), st.binary(max_size=99)
)
def test_any_bytes_are_a_frame_or_a_clean_refusal(header, kind, body):
    for each in (
        header,
        bytes([kind, header[1], header[2] % 3, 0, header[4], 0, 0, 0]) + header[8:],
    ):
        try:
            frame, length = wire.decode_header(each)
        except wire.ProtocolError:
            assert each is header
        else:
            assert frame._replace(body=bytes(length)).encode()[:40] == each
    assert wire.decode_error(int.from_bytes(header[:3]), body).strerror.isprintable()
    for decode in (wire.decode_list, wire.decode_stat):
        try:
            decoded = list(decode(body))
        except wire.ProtocolError:
            continue
        assert decode is wire.decode_stat or wire.encode_names(*decoded) == body


@hypothesis.settings(max_examples=500)
@hypothesis.given(st.lists(st.tuples(WORDS, WORDS), max_size=5), st.data())
def test_pieces_are_taken_only_if_they_add_up_and_can_be_cut_anywhere(pairs, data):
    frame = transfer_frame(Kind.READ, 1, *pairs)
    is_sound = pairs and all(size and offset < 2**62 for offset, size in pairs)
    try:
        pieces = Pieces.decode(frame._replace(count=frame.count % 2**64), 4 * MiB)
    except wire.ProtocolError:
        assert not is_sound or frame.count > 4 * MiB
        return
    assert is_sound and pieces.encode() == frame.body
    start = data.draw(st.integers(0, frame.count - 1))
    end = data.draw(st.integers(start + 1, frame.count))

    def offsets(table):
        return np.concatenate([np.arange(offset, offset + size) for offset, size in table])

    cut = pieces.between(start, end)
    assert cut.table[:, 1].all() and np.array_equal(offsets(cut.table), offsets(pairs)[start:end])


async def test_the_server_outlives_any_mangled_conversation(ctx, tmp_path):
    (root := tmp_path / "root").mkdir()
    rng, x = random.Random(0), b"x\0"
    session = [
        *(Frame(Kind.OPEN, mode, id=mode + 1, body=x) for mode in range(4)),
        *(Frame(kind, id=kind, body=x) for kind in (Kind.LINK, Kind.STAT, Kind.LIST)),
        Frame(Kind.RENAME, id=19, body=x + x),
        transfer_frame(Kind.READ, 1, (0, 5), id=24),
        *(Frame(kind, id=kind, handle=2) for kind in (Kind.FSTAT, Kind.SYNC)),
        *(Frame(Kind.PING), Frame(Kind.CANCEL, id=1), Frame(Kind.COMMIT, id=30, handle=4)),
    ]
    reads = [
        transfer_frame(Kind.READ, 2, (0, 70_000)),
        transfer_frame(Kind.READ, 2, (0, 5), (9, 2), timeout_us=1),
    ]
    oneshot = transfer_frame(Kind.READ, 0, (0, 5))
    reads.append(oneshot._replace(body=oneshot.body + x))
    data_frames = (
        b"".join(map(Frame.encode, [*reads, transfer_frame(Kind.WRITE, 2, (3, 4))])) + b"data"
    )

    def mangled(sent):
        sent = bytearray(sent)
        for _ in range(rng.randint(1, 6)):
            sent[rng.randrange(len(sent))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        return bytes(sent[: rng.choice([None, rng.randrange(len(sent))])])

    with ServerProcess(root, "--writable", "--no-ucx") as server:
        for turn in range(400):
            (root / "x").write_bytes(bytes(100_000))
            async with RawClient(server.url) as raw:
                if turn % 2:
                    await raw.open(b"x"), await raw.open(b"x", Mode.UPDATE)
                connection = await raw.data_connection() if turn % 2 else raw.control
                connection.post(
                    mangled(data_frames if turn % 2 else b"".join(map(Frame.encode, session)))
                )
                await connection.ready(writing=False, timeout_s=0.01)
                await asyncio.sleep(0.002)
        await until(lambda: not any(str(root) in each for each in server.descriptors()))
        assert await ctx.write(f"{server.url}/last", b"still here") == 10
    assert server.stderr == "" and [file.name for file in tmp_path.iterdir()] == ["root"]


async def test_opens_that_wait_for_handles_leave_room_to_free_them(server, monkeypatch):
    monkeypatch.setattr(wire, "MAX_SESSION_REQUESTS", 16)
    server._acceptor.state.max_handles = 2
    async with gpuio.Context() as ctx:
        writes = [ctx.write(f"{server.url}/{number}", b"1") for number in range(30)]
        assert await asyncio.gather(*writes) == [1] * 30


@pytest.mark.parametrize("backend", [pytest.param("ucx", marks=pytest.mark.ucx), fabric.VIA])
async def test_a_client_that_found_no_link_free_asks_again(ctx, server, path, monkeypatch, backend):
    monkeypatch.setattr(_fabric_engine, "RETRY_WHEN_FULL_S", 0.05)
    source, state = f"{server.url}/{path.name}?via={backend}", server._acceptor.state
    state.links += _fabric_handler.MAX_FABRIC_LINKS
    await (request := ctx.read(source, blank(100 * KiB)))
    assert "limit" in request.route.reason
    state.links -= _fabric_handler.MAX_FABRIC_LINKS
    await asyncio.sleep(0.2)
    await (request := ctx.read(source, blank(100 * KiB)))
    assert request.route.engine == backend


@pytest.mark.parametrize("backend", [pytest.param("ucx", marks=pytest.mark.ucx), fabric.VIA])
@pytest.mark.parametrize("server_has_linked", [False, True])
async def test_a_link_whose_probe_failed_is_tried_again_while_requests_go_on(
    ctx, remote, path, monkeypatch, backend, server_has_linked
):
    class_name = f"{backend.capitalize()}Endpoint"
    kind = pkgutil.resolve_name(f"gpuio.transports.remote.{backend}:{class_name}")
    connect, probes, may_go_on = kind.connect, [], threading.Event()

    async def fail_at_first(endpoint, address):
        probes.append(endpoint)
        if len(probes) > 1:
            await until(may_go_on.is_set)
            return await connect(endpoint, address)
        if server_has_linked:
            await connect(endpoint, address)
            await asyncio.sleep(0.2)
        raise gpuio.UnavailableError("it cannot reach the peer")

    async def engine():
        await (request := ctx.read(f"{remote}/{path.name}?via={backend}", blank(100 * KiB)))
        return request.route.engine

    monkeypatch.setattr(_fabric_engine, "RELINK_DELAYS_S", (0.1, 0.1))
    monkeypatch.setattr(kind, "connect", fail_at_first)
    assert await engine() == "tcp"
    await until(lambda: len(probes) > 1)
    assert await engine() == "tcp"
    may_go_on.set()
    async with asyncio.timeout(20):
        while await engine() != backend:
            pass


async def test_a_token_may_end_as_a_line_of_a_file_does(ctx, path):
    async with (
        gpuio.serve(ctx, path.parent, token="word\n") as server,
        gpuio.Context(token="word\r\n") as client,
    ):
        assert await client.read(f"{server.url}/{path.name}", blank(1)) == 1
    with pytest.raises(ValueError, match="blank"):
        gpuio.serve(ctx, path.parent, token="\n")
