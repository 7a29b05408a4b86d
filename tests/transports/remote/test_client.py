"""A remote request behaves as a local one does."""

import asyncio
import errno
import os
import socket
import stat
import time

import numpy as np
import pytest

import gpuio
from gpuio.transports.remote import _tcp
from tests import gpu, manual
from tests.remote import ServerProcess, TcpProxy
from tests.support import (
    LONG_S,
    KiB,
    MiB,
    blank,
    noise,
    pass_deadlines,
    run_python,
    same,
    threads_and_descriptors,
    until,
)


@pytest.mark.parametrize(
    ("uri", "why"),
    [
        ("rdma:///x", "takes a host"),
        ("rdma://localhost:0/x", "port from 1 to 65535"),
        ("rdma://localhost:70000/x", "port from 1 to 65535"),
        ("rdma://localhost:http/x", "port from 1 to 65535"),
        ("rdma://localhost/x?via=pigeon", "use one of ucx, tcp, libfabric"),
        ("rdma://localhost/x?use_gdr=perhaps", "true or false"),
        ("rdma://localhost/x?pin=true", "takes fallback, encrypt, region, trusted, use_gdr, via"),
        ("rdma://localhost/x?encrypt=yes", "true or false"),
        ("rdma://localhost/x?trusted=", "true or false"),
        ("rdma://localhost/x?region=kv", "a region has no path"),
        ("rdma://localhost/?region=%00", "null byte"),
        ("rdma://me:hunter2@localhost/x?y=1", "takes no token"),
        ("rdma://localhost/x?token=hunter2", "takes no token"),
    ],
)
async def test_a_bad_uri_is_refused_by_the_call(ctx, uri, why):
    with pytest.raises(ValueError, match=why) as caught:
        ctx.read(uri, blank(1))
    assert "hunter2" not in str(caught.value)


async def test_the_simulator_refuses_a_bad_uri_too(sim):
    async with gpuio.Context() as ctx:
        with pytest.raises(ValueError, match="unknown via"):
            ctx.read("rdma://store/x?via=pigeon", blank(1))


async def test_no_server_is_a_refused_connection_that_names_the_source(ctx):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        source = f"rdma://127.0.0.1:{unused.getsockname()[1]}/x"
        with pytest.raises(ConnectionRefusedError) as caught:
            await ctx.read(source, blank(1))
    assert caught.value.filename == source


async def test_a_name_that_cannot_be_resolved_says_so(ctx, monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(OSError, match="cannot be resolved") as caught:
        await ctx.stat("rdma://nowhere.invalid/x")
    assert caught.value.errno == errno.EHOSTUNREACH


async def test_something_else_at_the_address_is_named_as_such(ctx):
    def greet(_, writer):
        writer.write(b"SSH-2.0-something\r\n")
        asyncio.get_running_loop().call_later(0.2, writer.close)

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as other:
        with pytest.raises(OSError, match="no gpuio server"):
            await ctx.stat(f"rdma://localhost:{other.sockets[0].getsockname()[1]}/x")


async def test_a_server_on_ipv6_is_reached(ctx, path):
    try:
        server = await gpuio.serve(ctx, path.parent, host="::1")
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    async with server:
        assert server.url == f"rdma://[::1]:{server.port}"
        assert await ctx.read(f"{server.url}/{path.name}", blank(9)) == 9


async def test_a_name_that_is_not_utf8_and_a_long_list_arrive_whole(ctx, remote, tmp_path):
    names = [os.fsdecode(b"caf\xe9"), *(f"{number:0200}" for number in range(700))]
    for name in names:
        (tmp_path / name).write_bytes(b"1")
    assert await ctx.list(remote) == sorted(names)
    assert (await ctx.stat(f"{remote}/caf%E9")).mtime_ns == os.stat(tmp_path / names[0]).st_mtime_ns
    with pytest.raises(OSError) as caught:
        await ctx.stat(f"{remote}/{'x/' * 40_000}")
    assert caught.value.errno == errno.ENAMETOOLONG


async def test_a_rename_stays_on_its_server(ctx, remote, server, path):
    with pytest.raises(OSError) as caught:
        await ctx.rename(f"{remote}/{path.name}", f"{server.url}/y")
    assert caught.value.errno == errno.EXDEV and path.exists()


@pytest.mark.parametrize("nbytes", [100, 9 * MiB])
async def test_priority_and_deadline_travel_to_the_server_s_context(ctx, server, path, via, nbytes):
    source, deadline = f"{server.url}/{path.name}?{via}", ctx.time() + 100
    with server.ctx.trace() as trace:
        await ctx.read(source, blank(nbytes), priority="urgent", deadline=deadline)
        await ctx.write(source, blank(nbytes), 0, priority="background")
    reads, writes = ([r for r in trace.requests if r.verb == verb] for verb in ("read", "write"))
    assert sum(r.transferred for r in reads) == sum(r.transferred for r in writes) == nbytes
    assert {r.priority for r in reads} == {gpuio.Priority.URGENT}
    assert all(deadline <= r.deadline < deadline + 5 for r in reads)
    assert {(r.priority, r.deadline) for r in writes} == {(gpuio.Priority.BACKGROUND, None)}
    assert [r.priority for r in trace.requests if r.verb == "open"] == [0, 2]


async def test_a_large_read_goes_by_sendfile_on_several_reused_connections(ctx, server, path):
    with TcpProxy(server.port) as proxy, server.ctx.trace() as trace:
        for _ in range(8):
            await (request := ctx.read(f"{proxy.url}/{path.name}", blank(9 * MiB)))
        assert 3 <= proxy.connections <= ctx._dispatcher.options.threads + 2
    assert request.route == ("rdma", "tcp", "tcp", None)
    assert {r.route.path for r in trace.requests if r.verb == "read"} == {"sendfile"}


async def test_a_small_read_by_name_opens_no_handle_and_sees_the_newest_file(ctx, server, tmp_path):
    await ctx.stat(server.url)
    with server.ctx.trace() as trace:
        for content in (b"old", b"new"):
            await ctx.write(tmp_path / "x", content)
            await ctx.read(f"{server.url}/x", out := bytearray(3), priority="urgent", timeout=99)
            assert out == content
    assert [(r.verb, r.priority, bool(r.deadline)) for r in trace.requests] == [
        ("read", 0, True)
    ] * 2


async def test_many_pieces_take_few_requests(ctx, server, path, content):
    offsets, out = np.random.default_rng(0).integers(0, 9 * MiB - 64, 5000), blank(5000, 64)
    with server.ctx.trace() as trace:
        await ctx.read_many(f"{server.url}/{path.name}", out, offsets)
    assert same(out, content[offsets[:, None] + np.arange(64)])
    assert len([r for r in trace.requests if r.verb == "read"]) == 2


async def test_pieces_of_every_size_go_both_ways(ctx, remote, tmp_path, via):
    sizes = np.random.default_rng(0).integers(0, 3000, 700).tolist()
    sizes[100], sizes[300] = 5 * MiB + 1, 70 * KiB
    offsets, data = np.cumsum([0, *sizes[:-1]]) + np.arange(700), noise(sum(sizes))
    buffers, source = np.split(data, np.cumsum(sizes[:-1])), f"{remote}/x?{via}"
    await ctx.write_many(source, buffers[::-1], offsets[::-1])
    assert same((tmp_path / "x").read_bytes(), b"\0".join(map(bytes, buffers)))
    out = blank(data.size)
    await ctx.read_many(source, np.split(out, np.cumsum(sizes[:-1])), offsets)
    assert same(out, data)


async def test_ranges_beyond_32_bits_are_exact(ctx, remote, tmp_path, via):
    data, offset, out = noise(MiB), 2**32 - 1000, blank(MiB)
    await ctx.write(f"{remote}/x?{via}", data, offset)
    await ctx.read(f"{remote}/x?{via}", out, offset)
    assert same(out, data) and same(np.fromfile(tmp_path / "x", np.uint8, offset=offset), data)


async def test_a_handle_sees_its_file_shrink_and_touches_nothing_beyond(ctx, remote, path, content):
    out = blank(5 * MiB)
    async with ctx.open(f"{remote}/{path.name}") as handle:
        os.truncate(path, MiB + 1)
        assert await handle.read(out, partial=True) == MiB + 1
    assert same(out[: MiB + 1], content[: MiB + 1]) and (out[MiB + 1 :] == 0xEE).all()


async def test_a_file_that_shrinks_in_mid_chunk_is_a_short_read(ctx, server, tmp_path):
    noise(64 * MiB).tofile(tmp_path / "x")
    with TcpProxy(
        server.port, lambda number, inbound, so_far: inbound or so_far < 100_000
    ) as proxy:
        request = ctx.read(f"{proxy.url}/x", blank(16 * MiB))
        await until(lambda: proxy.is_holding)
        os.truncate(tmp_path / "x", 0)
        proxy.passes = lambda *_: True
        with pytest.raises(gpuio.ShortReadError):
            await request
        assert await ctx.read(f"{proxy.url}/x", blank(MiB), partial=True) == 0


async def test_durable_syncs_on_the_server(ctx, server, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_mode), fsync(fd)))
    await ctx.write(f"{server.url}/x", b"plain")
    assert not synced
    for offset in (None, 0):
        await ctx.write(f"{server.url}/x", b"kept", offset, durable=True)
        assert stat.S_ISREG(synced[0]) and stat.S_ISDIR(synced[-1])
        synced.clear()


async def test_a_full_disk_is_that_request_s_error_and_the_old_file_stays(
    ctx, server, tmp_path, via, limit_file_size
):
    source = f"{server.url}/x?{via}"
    await ctx.write(source, b"old")
    limit_file_size(5 * MiB)
    with pytest.raises(OSError) as caught:
        await ctx.write(source, noise(20 * MiB))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, source)
    assert await ctx.read(source, out := bytearray(3)) and out == b"old"
    assert os.listdir(tmp_path) == ["x"]


@pytest.mark.parametrize("nbytes", [10, MiB])
async def test_a_failing_disk_fails_one_request(ctx, slow_server, device, via, nbytes):
    for error in (OSError(errno.ENODATA, "bad sector"), None):
        request = ctx.read(f"{slow_server.url}/x?{via}", out := blank(nbytes))
        await until(lambda: device.in_flight)
        device.finish(error=error)
        (outcome,) = await asyncio.gather(request, return_exceptions=True)
        assert outcome.errno == errno.ENODATA if error else (out == manual.FILL).all()


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_a_stopped_read_ends_though_the_server_hangs_and_others_go_on(
    ctx, slow_server, device, via, how
):
    async with ctx.open(f"{slow_server.url}/x?{via}") as handle:
        kept = handle.read(theirs := blank(MiB))
        await until(lambda: device.in_flight)
        stopped = handle.read(ours := blank(MiB), timeout=LONG_S if how == "deadline" else None)
        await until(lambda: slow_server.ctx.stats()["queue_depth"] == 2)
        device.finish()
        await kept
        if how == "cancel":
            stopped.cancel()
        else:
            pass_deadlines(ctx)
        with pytest.raises(asyncio.CancelledError if how == "cancel" else gpuio.DeadlineError):
            await stopped
        await until(lambda: device.stopped)  # The server was told to stop.
        device.finish()
        later = handle.read(blank(10))
        await until(lambda: device.in_flight)
        device.finish()
        assert await later == 10
    assert (theirs == manual.FILL).all() and (ours == 0xEE).all()


async def test_a_cancelled_patch_ends_only_once_the_server_has_let_go(
    ctx, slow_server, device, via
):
    request = ctx.write(f"{slow_server.url}/x?{via}", blank(MiB), 0)
    await until(lambda: device.in_flight)
    request.cancel()
    await until(lambda: device.stopped)
    await ctx.stat(f"{slow_server.url}/x")
    assert not request.done()
    device.finish()
    with pytest.raises(asyncio.CancelledError):
        await request


async def test_a_slow_disk_is_no_lost_server(ctx, slow_server, device, via, impatient):
    request = ctx.read(f"{slow_server.url}/x?{via}", blank(MiB))
    await until(lambda: device.in_flight)
    await asyncio.sleep(1.5)
    device.finish()
    assert await request == MiB


async def test_a_client_that_is_itself_held_up_does_not_blame_the_server(
    ctx, remote, path, via, impatient
):
    request = ctx.read(f"{remote}/{path.name}?{via}", blank(9 * MiB))
    time.sleep(1.5)
    assert await request == 9 * MiB


async def test_an_urgent_read_passes_bulk_that_is_stuck_on_the_wire(ctx, server, tmp_path):
    connections = min(ctx._dispatcher.options.threads, _tcp.MAX_BULK_CONNECTIONS)
    (content := noise(64 * MiB)).tofile(tmp_path / "x")
    with TcpProxy(server.port, lambda number, inbound, so_far: so_far < MiB) as proxy:
        bulk = ctx.read(f"{proxy.url}/x", whole := blank(64 * MiB), priority="background")
        await until(lambda: proxy.connections > connections + 1)
        await ctx.read(f"{proxy.url}/x", out := blank(64 * KiB), 5, priority="urgent")
        assert same(out, content[5:][: out.size]) and not bulk.transferred
        proxy.passes = lambda *_: True
        await bulk
    assert same(whole, content)


async def test_opens_that_are_cancelled_leave_nothing_open_on_the_server(ctx, server, path):
    source = f"{server.url}/{path.name}"
    await ctx.stat(source)
    for turn in range(200):
        request = ctx.read(source, blank(10)) if turn % 2 else ctx.write(source, b"new")
        for _ in range(turn // 2):
            await asyncio.sleep(0)
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)
    await until(lambda: not server.ctx._dispatcher.resources)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("staging_bytes", ["256KiB", "128MiB"])
async def test_gpu_rows_go_both_ways_whatever_the_staging(remote, path, content, staging_bytes):
    rng, source = np.random.default_rng(0), f"{remote}/{path.name}"
    async with gpuio.Context(staging_bytes=staging_bytes, threads=8) as ctx:
        for count, nbytes in ((20_000, 7), (3000, 3001), (13, 700_001)):
            out, rows = gpu.GpuArray(blank(count, nbytes)), rng.permutation(count)
            offsets = np.arange(count) * nbytes
            await ctx.read_many(source, out, offsets, rows=rows)
            assert same(out.get()[rows], content[: count * nbytes])
            await ctx.write_many(f"{remote}/{count}", out, offsets, rows=rows)
            assert same(path.with_name(f"{count}").read_bytes(), content[: count * nbytes])


async def test_long_requests_pass_through_the_server_s_buffers(ctx, server, shm):
    content, out = noise(300 * MiB), gpu.GpuArray(blank(300 * MiB))
    server.ctx.expose("mem://localhost/kv", region := np.zeros(content.size - 5, np.uint8))
    async with gpuio.serve(server.ctx, regions=["kv"], writable=True) as other:
        await ctx.write(f"{other.url}/?region=kv", content[:-5])
        assert await ctx.read(f"{other.url}/?region=kv", out, partial=True) == region.size
    assert np.array_equal(out.get(), np.concatenate([content[:-5], blank(5)]))


async def test_small_staging_serves_a_gpu_buffer(remote, path, content):
    out = gpu.GpuArray(blank(content.size))
    async with gpuio.Context(staging_bytes="256KiB") as ctx:
        await ctx.read(f"{remote}/{path.name}", out)
        await ctx.write(f"{remote}/copy", out)
    assert same(out.get(), content) and same(path.with_name("copy").read_bytes(), content)


@pytest.mark.usefixtures("no_collector")
def test_a_context_gives_back_its_threads_and_sockets_and_so_does_the_server(path, via):
    with ServerProcess(path.parent) as server:

        def use():
            with gpuio.Context() as ctx:
                ctx.read(f"{server.url}/{path.name}?{via}", blank(9 * MiB))
            asyncio.run(until(lambda: len(server.listening_ports()) == 1))
            time.sleep(0.2)
            return threads_and_descriptors(), len(server.descriptors())

        (ours, theirs), (*_, (ours_later, theirs_later)) = use(), [use() for _ in range(4)]
    assert ours_later[0] <= ours[0] and ours_later[1] <= ours[1] and theirs_later <= theirs + 2


def test_a_context_outlives_one_loop(remote, path, content):
    ctx, out = gpuio.Context(), blank(MiB)

    async def read(last):
        await ctx.read(f"{remote}/{path.name}", out)
        if last:
            await ctx.aclose()

    asyncio.run(read(False))
    gpuio.run(read(True))
    assert same(out, content[:MiB])


def test_a_forked_child_has_connections_of_its_own(remote, path, via):
    program = """
        import os, sys, gpuio
        source, expected = sys.argv[1], open(sys.argv[2], "rb").read()
        with gpuio.Context() as ctx:
            def check(source):
                ctx.read(source, out := bytearray(len(expected)))
                return out == expected
            check(source)
            if not (child := os.fork()):
                os._exit(0 if check(source.replace("&fallback=false", "")) else 1)
            print(os.waitpid(child, 0)[1], check(source))
    """
    source = f"{remote}/{path.name}?{via}"
    assert run_python(program, source, path, PYTHONWARNINGS="ignore") == "0 True"


def test_no_heartbeat_wakes_a_process_that_is_slow_to_exit(remote, path):
    program = """
        import asyncio, ctypes, sys, gpuio

        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(1_500_000), None)
        ctx = gpuio.Context()
        async def main():
            print(await ctx.read(sys.argv[1], bytearray(1)))
        asyncio.run(main())
    """
    assert run_python(program, f"{remote}/{path.name}") == "1"


def test_a_program_may_end_in_mid_transfer(remote, path, via):
    program = """
        import asyncio, sys, gpuio
        ctx = gpuio.Context()
        async def main():
            await ctx.read(sys.argv[1], bytearray(1))
            requests = [ctx.read(sys.argv[1], bytearray(9 << 20)) for _ in range(20)]
            await requests[0]
        asyncio.run(main())
        print("ended")
    """
    assert run_python(program, f"{remote}/{path.name}?{via}") == "ended"


def test_tcp_loads_neither_ucx_nor_cuda(remote, path):
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(1 << 20))
        print("ucxx" in sys.modules, "libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(program, f"{remote}/{path.name}") == "False False"


@pytest.mark.ucx
def test_ucx_leaves_the_signals_alone_and_idles(remote, path):
    pytest.importorskip("libucx")
    program = """
        import signal, sys, time, gpuio
        signal.signal(signal.SIGHUP, lambda *_: print("heard", end=" "))
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(1 << 20))
            signal.raise_signal(signal.SIGHUP)
            cpu = time.process_time()
            time.sleep(0.5)
            print(time.process_time() - cpu < 0.05)
    """
    assert run_python(program, f"{remote}/{path.name}?via=ucx&fallback=false") == "heard True"


async def test_a_first_save_outlives_its_program_though_no_thread_can_start(server, tmp_path):
    """Python 3.12 refuses a thread at exit. Here the import of the client ends only then."""
    program = """
        import atexit, sys, threading, numpy as np, gpuio
        from gpuio._runtime.background_import import BackgroundImport

        def refuse(_):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        def begin_exit():
            threading.Thread.start = refuse
            is_exiting.set()

        is_exiting, real = threading.Event(), BackgroundImport._import_all
        BackgroundImport._import_all = lambda self: (is_exiting.wait(), real(self))
        ctx = gpuio.Context(blocking=True)
        atexit.register(begin_exit)
        ctx.save(sys.argv[1], np.ones(1000, "u1"), wait=False).captured.result()
    """
    await asyncio.to_thread(run_python, program, f"{server.url}/saved.npy")
    assert np.load(tmp_path / "saved.npy").sum() == 1000
