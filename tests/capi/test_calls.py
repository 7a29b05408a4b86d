"""What each function of gpuio.h does."""

import ctypes
import errno
import json
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

import gpuio
from gpuio.arrays import access_to
from gpuio.arrays._cache import Cache
from gpuio.arrays.kernels._frames import ARGUMENT
from gpuio.capi import _objects
from gpuio.device import _gpu
from tests import gpu, kernels, manual
from tests.capi.library import (
    BACKGROUND,
    DURABLE,
    IDLE,
    PARTIAL,
    UNCHECKED,
    URGENT,
    WRITABLE,
    Callback,
    Config,
    Library,
    Options,
    Route,
)
from tests.support import MiB, blank, noise, open_files, same, threads_and_descriptors, wait_until

c = Library()
either_memory = pytest.mark.parametrize("to_buffer", [np.array, gpu.GpuArray], ids=["host", "gpu"])


@pytest.fixture
def context(device):
    yield (created := c.make("init", Config(cache_bytes=16 * MiB)))
    assert c.finalize(created) in (0, -errno.EBADF), c.error_message
    assert not _objects._objects


@pytest.fixture
def file(context, path):
    return c.make("open", context, path)


@pytest.fixture
def manual_file(context):
    """A handle on the manual device, whose transfers end only when the test finishes them."""
    return c.make("open", context, "manual://disk/x")


class Recorder:
    """A callback that records its arguments, the error message, and the result of `then`."""

    def __init__(self, then=lambda *_: None):
        def record(*arguments):
            self.calls.put((*arguments, c.error_message, then(*arguments)))

        self.calls, self.callback = queue.Queue(), Callback(record)


@either_memory
@pytest.mark.parametrize("template", ["{path}", "nvme://{path}", "mem://localhost/x", "{remote}/x"])
def test_bytes_go_both_ways_on_every_transport(context, tmp_path, remote, shm, to_buffer, template):
    uri, data = template.format(path=tmp_path / "x", remote=remote), noise(3 * MiB)
    created, source = c.make("create", context, uri, 3 * MiB + 20, 0), to_buffer(data)
    assert c.write(context, created, 11, source, data.size) == data.size
    assert c.close(context, created) == 0

    file, out = c.make("open", context, uri), to_buffer(blank(3 * MiB + 20))
    assert c.write(context, file, 1, b"patch", 5) == 5
    assert c.size(context, file) == c.read(context, file, 0, out, 3 * MiB + 20) == 3 * MiB + 20
    assert same(gpu.fetch(out), b"\0patch" + bytes(5) + bytes(data) + bytes(9))


def test_each_failure_has_its_errno_and_a_message(context, file, path, content):
    out, created = blank(10), c_void_p(1)
    for call, code, why in [
        (
            lambda: c.open(context, "/missing", byref(created)),
            errno.ENOENT,
            "/missing: No such file",
        ),
        (lambda: c.open(context, "ftp://x/y", byref(created)), errno.EINVAL, "unknown scheme"),
        (lambda: c.open(context, None, byref(created)), errno.EINVAL, "URI is NULL"),
        (lambda: c.open(context, path, None), errno.EINVAL, "handle is NULL"),
        (lambda: c.init(None, None), errno.EINVAL, "context is NULL"),
        (lambda: c.init(byref(created), Config(engine=b"warp")), errno.EINVAL, "unknown engine"),
        (lambda: c.read(context, file, content.size - 1, out, 2), errno.ENODATA, "bytes long"),
        (lambda: c.read(context, file, 0, None, 1), errno.EFAULT, "pointer is NULL"),
        (lambda: c.read(context, file, -1, out, 1), errno.EINVAL, "offset"),
        (lambda: c.read(context, file, 0, out, -1), errno.EINVAL, "negative"),
        (
            lambda: c.read_async(context, file, 0, out, 1, Options(priority=9), None),
            errno.EINVAL,
            "9",
        ),
        (
            lambda: c.read_async(context, file, 0, out, 1, Options(flags=DURABLE), None),
            errno.EINVAL,
            "0x1",
        ),
        (lambda: c.proxy_create(context, path, 0, 1, byref(created)), errno.EINVAL, "one byte"),
        (
            lambda: c.proxy_create(context, path, 8, 1 << 40, byref(created)),
            errno.EBADMSG,
            path.name,
        ),
    ]:
        assert (call(), why in c.error_message) == (-code, True), c.error_message
    assert created.value is None and c.read(context, file, 0, None, 0) == 0


def test_a_null_closed_or_mistaken_handle_is_an_error_in_every_call(context, path):
    other, out = c.make("init", None), blank(32)
    closed, foreign = c.make("open", context, path), c.make("open", other, path)
    c.close(context, closed)
    for bad, why in [(None, "is NULL"), (closed, "is closed"), (out, "is closed"), (foreign, "")]:
        for call, *arguments in [
            *((name, bad) for name in ("finalize", "wait", "cancel")),
            *((f"proxy_{name}", bad) for name in ("sync", "destroy", "end_view")),
            *((name, context, bad) for name in ("close", "discard", "size")),
            *((name, context, bad, 0, out, 1) for name in ("read", "write")),
            *((f"{name}_async", context, bad, 0, out, 1, None, None) for name in ("read", "write")),
            *((f"proxy_{name}", bad, 0, 1, out) for name in ("read", "write", "gather")),
            ("stats", bad, None, 0),
            ("open", bad, path, out.copy()),
            ("proxy_prefetch", bad, 0, 1),
            ("proxy_begin_view", bad, out),
        ]:
            assert (getattr(c, call)(*arguments), why in c.error_message) == (-errno.EBADF, True), (
                call
            )
    assert c.finalize(other) == 0 and c.size(other, foreign) == -errno.EBADF


def test_a_route_is_given_without_taking_the_request_s_result(context, path):
    file, out, route = c.make("open", context, f"nvme://{path}"), blank(4096), Route()
    request = c.make("read_async", context, file, 0, out, out.size, None)
    with gpuio.Context(blocking=True) as ctx:
        (same_read := ctx.read(f"nvme://{path}", blank(4096), wait=False)).result()
    assert c.route(request, route) == 0
    found = route.transport, route.engine, route.path, route.reason
    assert found == tuple(os.fsencode(text or "") for text in same_read.route)
    assert c.route(request, None) == -errno.EFAULT
    assert c.route(request, Route(size=0)) == -errno.EINVAL and "sizeof" in c.error_message
    older = Route(size=8 + 32, engine=b"beyond its size")
    assert c.route(request, older) == 0
    assert (older.transport, older.engine) == (route.transport, b"beyond its size")
    assert c.wait(request) == out.size and c.route(request, route) == -errno.EBADF


def test_a_route_waits_for_its_request_and_a_callback_may_ask_for_it(context, manual_file, device):
    in_callback, on_thread, out = Route(), Route(), blank(9)
    recorder = Recorder(lambda request, *_: c.route(request, in_callback))
    options = Options(callback=recorder.callback)
    request = c.make("read_async", context, manual_file, 0, out, out.size, options)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(c.route, request, on_thread)
        device.arrived.acquire()
        assert not asking.done()
        device.finish(error=OSError(errno.EIO, "broken"), moved=0)
        assert asking.result() == 0
    assert c.wait(request) == -errno.EIO and recorder.calls.get()[-1] == 0
    assert in_callback.path == on_thread.path == b"by-hand"


def test_a_config_of_an_older_or_a_newer_header_works():
    class Newer(Config):
        _fields_ = (("novelty", ctypes.c_size_t),)

    created = c_void_p()
    for config in (Config(size=16, engine=b"native", device=b"beyond its size"), Newer()):
        assert c.finalize(c.make("init", config)) == 0
    assert (
        c.init(byref(created), Newer(novelty=1)) == -errno.E2BIG
        and "newer gpuio" in c.error_message
    )
    for size in (0, 13, 1 << 40):
        assert (
            c.init(byref(created), Config(size=size)) == -errno.EINVAL
            and "sizeof" in c.error_message
        )


def test_a_file_is_opened_for_writing_only_when_needed_and_only_if_it_is_the_same(
    context, file, path, content
):
    modes = [
        os.lstat(f"/proc/self/fd/{fd}").st_mode
        for fd, name in open_files().items()
        if name == str(path)
    ]
    assert modes and not any(mode & 0o200 for mode in modes)
    path.with_name("new").write_text("another")
    path.with_name("new").rename(path)
    assert c.write(context, file, 0, b"x", 1) == -errno.ESTALE
    assert path.read_text() == "another" and c.size(context, file) == content.size


@pytest.mark.parametrize("ending", ["discarded", "finalized", "late", "late with a callback"])
def test_a_file_that_was_not_made_whole_never_takes_the_name(context, path, content, ending):
    created, recorder = c.make("create", context, path, 0, DURABLE), Recorder()
    assert c.write(context, created, 0, b"new", 3) == 3
    if ending.startswith("late"):
        options = Options(
            deadline=1.0, callback=recorder.callback if "call" in ending else Callback()
        )
        assert (
            c.wait(c.make("write_async", context, created, 3, b"er", 2, options))
            == -errno.ETIMEDOUT
        )
        assert c.close(context, created) == -errno.ETIMEDOUT
    elif ending == "discarded":
        assert c.discard(context, created) == 0
    else:
        assert c.finalize(context) == -errno.ECANCELED
    assert same(path.read_bytes(), content) and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("call", "arguments", "code"),
    [
        ("write", (0, None, 1), errno.EFAULT),
        ("write", (-1, b"x", 1), errno.EINVAL),
        ("write_async", (0, b"x", 1, Options(priority=9), None), errno.EINVAL),
        ("write_async", (0, b"x", 1, Options(size=3), None), errno.EINVAL),
    ],
)
def test_a_refused_write_fails_the_close_of_a_new_file_only(
    context, file, path, content, call, arguments, code
):
    for handle, closed in ((file, 0), (c.make("create", context, path, 10, 0), -code)):
        assert getattr(c, call)(context, handle, *arguments) == -code
        why = c.error_message
        assert c.close(context, handle) == closed and why in c.error_message
    assert same(path.read_bytes(), content)


def test_a_cancelled_write_fails_the_close(context, path, content):
    created, data = c.make("create", context, path, 0, 0), gpu.GpuArray(blank(10))
    assert c.write(context, created, 0, data, 10) == 10
    with gpu.Stream() as stream:
        stream.hold()
        request = c.make(
            "write_async", context, created, 0, data, 10, Options(stream=stream.handle)
        )
        assert c.cancel(request) == 0
    assert c.wait(request) == c.close(context, created) == -errno.ECANCELED
    assert same(path.read_bytes(), content)


def test_priority_and_deadline_reach_the_scheduler(context, manual_file, device):
    buffers, recorder = [blank(10) for _ in range(4)], Recorder()
    options = [{}, {"priority": BACKGROUND}, {"priority": URGENT}, {"deadline": c.time() + 0.05}]
    for index, (buffer, fields) in enumerate(zip(buffers, options, strict=True)):
        fields = Options(**fields, callback=recorder.callback, user_data=index + 1)
        assert c.read_async(context, manual_file, 0, buffer, 10, fields, None) == 0
    request, result, user_data, why, _ = recorder.calls.get()
    assert (request, result, user_data) == (None, -errno.ETIMEDOUT, 4) and "manual://disk/x" in why
    for user_data in (1, 3, 2):
        device.arrived.acquire()
        device.finish()
        assert recorder.calls.get()[1:3] == (10, user_data)
    assert abs(c.time() - time.monotonic()) < 1


def test_a_cancelled_request_is_not_done_until_its_buffer_is_free(context, manual_file, device):
    out, recorder = blank(10), Recorder()
    request = c.make(
        "read_async", context, manual_file, 0, out, 10, Options(callback=recorder.callback)
    )
    assert c.cancel(request) == 0
    assert c.wait_for(request, 0.0) == c.wait_for(request, 0.05) == -errno.EINPROGRESS
    device.finish()
    assert c.wait(request) == -errno.ECANCELED and set(out) == {manual.FILL}
    assert recorder.calls.get_nowait()[:2] == (request.value, -errno.ECANCELED)
    assert c.wait(request) == c.cancel(request) == -errno.EBADF


def test_a_cancel_that_comes_too_late_changes_nothing(context, file, content):
    out = blank(10)
    request = c.make("read_async", context, file, content.size - 4, out, 10, Options(flags=PARTIAL))
    wait_until(lambda: same(out[:4], content[-4:]))
    wait_until(_objects.CRequest.lookup(request.value).request.done)
    assert (c.cancel(request), c.wait(request)) == (-errno.EALREADY, 4)


def test_a_stall_has_a_result_of_its_own_which_no_file_system_can_fake(device):
    context, out = c.make("init", Config(stall_timeout=0.05)), blank(10)
    manual_file = c.make("open", context, "manual://disk/x")
    request = c.make("read_async", context, manual_file, 0, out, 10, None)
    device.finish(error=OSError(errno.ENOTRECOVERABLE, "not a stall"))
    assert c.wait(request) == -errno.EIO
    request = c.make("read_async", context, manual_file, 0, out, 10, None)
    assert (c.cancel(request), c.wait(request)) == (0, -errno.ENOTRECOVERABLE)
    assert c.discard(context, manual_file) == c.finalize(context) == -errno.ENOTRECOVERABLE
    device.finish()
    wait_until(lambda: not device.open_files)


def test_a_callback_may_call_anything_but_finalize(context, file, content):
    out, quiet = blank(3, 10), Recorder()

    def then(request, *_):
        other = c.make("read_async", context, file, 2, out[2], 10, Options(callback=quiet.callback))
        results = c.wait(request), c.read(context, file, 1, out[1], 10), c.wait(other)
        return *results, c.finalize(context), c.close(context, file)

    recorder = Recorder(then)
    c.make("read_async", context, file, 0, out[0], 10, Options(callback=recorder.callback))
    assert (
        recorder.calls.get()[-1] == (10, 10, 10, -errno.EDEADLK, 0) and quiet.calls.get()[1] == 10
    )
    assert all(same(out[offset], content[offset:][:10]) for offset in range(3))


def test_finalize_waits_for_requests_and_callbacks(context, manual_file, device):
    out, recorder = blank(10), Recorder(lambda *_: time.sleep(0.1))
    c.read_async(context, manual_file, 0, out, 10, Options(callback=recorder.callback), None)
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(c.finalize, context)
        wait_until(lambda: c.stats(context, None, 0) < 0)
        assert not ending.done()
        device.finish(error=OSError(errno.EIO, "bad sector"))
        assert ending.result() == 0 and recorder.calls.get_nowait()[1] == -errno.EIO


def test_close_returns_an_unretrieved_failure(context, file, content):
    out = blank(10)
    assert c.read_async(context, file, content.size, out, 10, None, None) == 0
    assert c.close(context, file) == -errno.ENODATA and c.close(context, file) == -errno.EBADF


@pytest.mark.parametrize("is_default", [False, True])
def test_a_read_follows_its_stream_unless_the_buffer_is_idle(context, file, content, is_default):
    out, spare = gpu.GpuArray(blank(100)), gpu.GpuArray(blank(100))
    assert c.read(context, file, 0, spare, 100) == 100
    with gpu.Stream(default=is_default) as stream:
        stream.hold()
        stream.upload(out, gpu.pinned(blank(100)))
        request = c.make("read_async", context, file, 0, out, 100, Options(stream=stream.handle))
        assert (
            c.wait(c.make("read_async", context, file, 0, spare, 100, Options(flags=IDLE))) == 100
        )
        assert c.wait_for(request, 0.05) == -errno.EINPROGRESS
    assert c.wait(request) == 100 and same(out.get(), content[:100])


def test_a_caller_may_hold_the_gil(context, path, content):
    holding, out, recorder = Library(ctypes.PyDLL), blank(content.size), Recorder()
    file = holding.make("open", context, f"nvme://{path}")
    request = holding.make(
        "read_async", context, file, 0, out, out.size, Options(callback=recorder.callback)
    )
    assert (
        holding.wait(request) == out.size and same(out, content) and holding.finalize(context) == 0
    )


def test_a_handler_that_raises_does_so_after_the_call_which_loses_nothing(
    context, manual_file, device
):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")

    def interrupt_then_finish():
        device.arrived.acquire()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.05)
        device.finish()

    out, before = blank(10), signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(ZeroDivisionError):
            pool.submit(interrupt_then_finish)
            c.read(context, manual_file, 0, out, 10)
            time.sleep(1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert set(out) == {manual.FILL} and c.close(context, manual_file) == 0


def test_the_main_thread_s_gpu_counts_and_its_per_thread_stream_is_refused(
    context, file, path, cuda
):
    with gpu.on_device(1):
        proxy = c.make("proxy_create", context, path, 4, 10)
    assert access_to(_objects.CProxy.lookup(proxy.value).array).placement.device == 1
    if threading.current_thread() is threading.main_thread():
        assert c.read_async(context, file, 0, None, 0, Options(stream=2), None) == -errno.ENOTSUP


def test_stats_are_json_and_are_cut_as_snprintf_cuts(context, file):
    out, text = blank(10), ctypes.create_string_buffer(b"x" * 100_000)
    c.read(context, file, 0, out, 10)
    assert c.stats(context, text, 5) > 100 and text.raw[4:6] == b"\0x"
    assert c.stats(context, text, len(text)) == len(text.value) and "memory" in json.loads(
        text.value
    )


def test_many_rounds_leave_nothing_behind(path):
    def round_():
        context, out = c.make("init", None), blank(MiB)
        file = c.make("open", context, path)
        c.make("read_async", context, file, 0, out, MiB, Options(callback=recorder.callback))
        c.make("proxy_create", context, path, 4, 100)
        assert c.finalize(context) == 0

    recorder = Recorder()
    round_()
    before = threads_and_descriptors()
    for _ in range(10):
        round_()
    wait_until(lambda: all(map(int.__le__, threads_and_descriptors(), before)))
    assert not _objects._objects and recorder.calls.qsize() == 11


@either_memory
def test_a_proxy_reads_gathers_and_writes_elements(context, path, content, to_buffer):
    elements = content[5:][: 12 * 500_000].reshape(-1, 12)
    proxy = c.make("proxy_create_at", context, path, 12, len(elements), 5, WRITABLE)
    out, ids = to_buffer(blank(3, 12)), to_buffer(np.array([499_999, 0, 777]))
    assert c.proxy_read(proxy, 70, 3, out) == 0 and same(gpu.fetch(out), elements[70:73])
    assert c.proxy_gather(proxy, ids, 3, out) == 0
    assert same(gpu.fetch(out), elements[[499_999, 0, 777]])
    assert c.proxy_write(proxy, 10, 3, out) == c.proxy_sync(proxy) == 0
    assert same(path.read_bytes()[125:161], gpu.fetch(out))

    beyond = to_buffer(np.array([0, 500_000, 1]))
    assert c.proxy_read(proxy, 499_998, 3, out) == c.proxy_write(proxy, -1, 3, out) == -errno.ERANGE
    assert (
        c.proxy_gather(proxy, beyond, 3, out)
        == c.proxy_prefetch(proxy, 499_999, 2)
        == -errno.ERANGE
    )
    assert c.proxy_read(proxy, 500_000, 0, None) == c.proxy_gather(proxy, None, 0, None) == 0
    assert c.proxy_destroy(proxy) == 0


def test_a_proxy_sees_another_writer_s_change(context, path, content):
    proxy, out = c.make("proxy_create", context, path, 4, MiB), gpu.GpuArray(blank(4000))
    assert c.proxy_read(proxy, 0, 1000, out) == 0 and same(out.get(), content[:4000])
    with open(path, "r+b") as file:
        file.write(bytes(4000))
    assert c.proxy_read(proxy, 0, 1000, out) == 0 and not out.get().any()


def test_what_a_proxy_has_prefetched_is_served_from_the_cache(context, path, content):
    proxy = c.make("proxy_create_at", context, path, 4, MiB, 0, UNCHECKED)
    out = gpu.GpuArray(blank(4000))
    assert c.proxy_prefetch(proxy, 100_000, 1000) == c.proxy_sync(proxy) == 0
    with open(path, "r+b") as file:
        file.write(bytes(content.size))
    assert c.proxy_read(proxy, 100_000, 1000, out) == 0 and same(
        out.get(), content[400_000:404_000]
    )
    assert c.proxy_write(proxy, 0, 1, out) == -errno.EPERM and "read-only" in c.error_message


KERNEL = """
#include <gpuio/device.cuh>
static_assert(sizeof(gpuio::array<unsigned>) == 32, "gpuio_view_t");
extern "C" __global__ void pick(gpuio::array<unsigned> data, long long step, unsigned *out) {
    out[threadIdx.x] = data[threadIdx.x * step];
}
"""


def test_a_proxy_is_handed_to_a_kernel_and_its_failure_comes_back(context, path, content):
    words = content[: 8 * MiB].view(np.uint32)
    proxy = c.make("proxy_create", context, path, 4, words.size)
    view, out = np.zeros((), ARGUMENT), gpu.GpuArray(np.zeros(64, np.uint32))
    for step, result in ((30_001, 0), (words.size, -errno.ERANGE)):
        assert c.proxy_begin_view(proxy, view) == 0
        assert c.proxy_begin_view(proxy, view) == -errno.EBUSY
        kernels.compiled(KERNEL)("pick", 1, 64, view, step, out)
        assert c.proxy_end_view(proxy) == result
        assert result or same(out.get(), words[::step][:64].copy())
    assert c.proxy_end_view(proxy) == -errno.EINVAL
    assert c.proxy_begin_view(proxy, view) == c.proxy_destroy(proxy) == 0


@pytest.mark.parametrize("to_buffer", [gpu.pinned, gpu.GpuArray], ids=["pinned", "gpu"])
def test_a_read_follows_the_default_stream_whichever_is_cupy_s(
    cuda, context, path, content, monkeypatch, to_buffer
):
    file, out, older = c.make("open", context, path), to_buffer(blank(100)), gpu.pinned(blank(100))
    with gpu.Stream() as other, gpu.Stream(default=True) as default, ThreadPoolExecutor() as pool:
        fake_cuda = SimpleNamespace(
            get_current_stream=lambda _: SimpleNamespace(ptr=other.handle.value)
        )
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=fake_cuda))
        default.hold()
        if to_buffer is gpu.GpuArray:
            default.upload(out, older)
        reading = pool.submit(c.read, context, file, 0, out, 100)
        time.sleep(0.05)
        was_early = reading.done()
        default.release()
    assert not was_early and reading.result() == 100 and same(gpu.fetch(out), content[:100])


def test_a_context_s_end_gives_its_gpu_memory_back_before_it_returns(cuda, path, monkeypatch):
    freed, free = [], _gpu.free
    monkeypatch.setattr(_gpu, "free", lambda *where: (time.sleep(0.1), freed.append(free(*where))))
    # With this delay, a task that nobody awaits is still running when the context closes.
    run_now = Cache.run_now
    monkeypatch.setattr(Cache, "run_now", lambda *task: (time.sleep(0.3), run_now(*task))[1])
    context = c.make("init", Config(cache_bytes=16 * MiB))
    proxy = c.make("proxy_create", context, path, 4, 1000)
    assert c.proxy_read(proxy, 0, 10, gpu.GpuArray(blank(40))) == 0
    assert c.finalize(context) == 0 and freed


def test_a_proxy_takes_pinned_memory_after_the_default_stream_s_work(cuda, context, path, content):
    proxy = c.make("proxy_create_at", context, path, 1, 1000, 0, WRITABLE)
    ids, out = gpu.pinned(np.zeros(3, np.int64)), gpu.pinned(blank(3))
    with gpu.Stream(default=True) as default, ThreadPoolExecutor() as pool:
        wanted = gpu.GpuArray(np.array([5, 9, 7]))
        default.hold()
        default.download(ids, wanted)
        gathering = pool.submit(c.proxy_gather, proxy, ids, 3, out)
        time.sleep(0.05)
        default.release()
    assert gathering.result() == 0 and same(out, content[[5, 9, 7]])
    assert c.proxy_write(proxy, 0, 3, out) == c.proxy_read(proxy, 1, 2, out) == 0
    assert same(out[:2], content[[9, 7]])
