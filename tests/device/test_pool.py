"""The arrays of `Context.empty`, when their memory is reused, and the NUMA node of workers."""

import asyncio
import gc
import os
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.device import _gpu, _pool, numa
from gpuio.transports.local._kvikio import KvikioFile
from tests import gpu
from tests.support import KiB, MiB, blank, kernel_threads, run_python, same, until


def address_of(array):
    return gpuio.device.memory_of(array, True)[0]


@pytest.mark.parametrize("device", ["cpu", "pinned"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(1, np.uint8), ((3, 5), "bfloat16"), ((), float), ((0, 4), "i2"), (MiB + 1, "?")],
)
async def test_an_array_is_as_asked_and_aligned(ctx, device, shape, dtype):
    array = ctx.empty(shape, dtype, device=device)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, np.empty(shape).shape, dtype)
    assert array.ctypes.data % 4096 == 0 and array.flags.writeable and array.flags.c_contiguous
    assert _gpu.locate(array.ctypes.data)[1] == (0 if device == "pinned" else -1)


async def test_memory_is_reused_only_when_no_view_refers_to_it(ctx):
    first = ctx.empty((100, 100), device="cpu")
    address, view = first.ctypes.data, memoryview(first[50:].T)
    del first
    assert ctx.empty(10_000, device="cpu").ctypes.data != address
    del view
    assert ctx.empty(2500, np.int32, device="cpu").ctypes.data == address


async def test_memory_is_not_reused_while_a_request_has_it(ctx, device):
    request = ctx.read("manual://a/x", array := ctx.empty(KiB, device="cpu"))
    address = array.ctypes.data
    del array
    kept = ctx.empty(KiB, device="cpu")
    assert kept.ctypes.data != address
    device.finish()
    await request
    assert ctx.empty(KiB, device="cpu").ctypes.data == address


async def test_memory_is_not_reused_until_its_stream_has_passed(ctx):
    array, on_gpu = ctx.empty(KiB, device="pinned"), gpu.GpuArray(blank(KiB))
    address, kept = array.ctypes.data, ctx.empty(KiB, device="pinned")
    spare = kept.ctypes.data
    del kept
    with gpu.Stream(default=True) as stream:
        stream.hold()
        stream.download(array, on_gpu)
        del array
        kept = ctx.empty(KiB, device="pinned")
        assert kept.ctypes.data == spare and ctx.stats()["memory"]["pool_idle_bytes"] == 0
    await until(lambda: ctx.stats()["memory"]["pool_idle_bytes"])
    assert ctx.empty(KiB, device="pinned").ctypes.data == address


async def test_idle_memory_is_bounded_and_arrays_outlive_the_context(cuda, monkeypatch):
    monkeypatch.setattr(_pool, "MAX_IDLE_BYTES", 3 * MiB)
    before = cuda.registrations
    async with gpuio.Context() as ctx:
        arrays = [ctx.empty(MiB, device="pinned") for _ in range(6)]
        last = arrays.pop()
        arrays.clear()
        memory = ctx.stats()["memory"]
        assert (memory["pool_bytes"], memory["pool_idle_bytes"]) == (MiB, 3 * MiB)
        await until(lambda: cuda.registrations == before + 4)
    await until(lambda: cuda.registrations == before + 1)
    last[:] = 1
    del last
    await until(lambda: cuda.registrations == before)
    with pytest.raises(RuntimeError, match="closed"):
        ctx.empty(1)


async def test_where_pinning_is_refused_an_array_is_plain(ctx, cuda):
    cuda.refuse_pinning = 1
    assert _gpu.locate(ctx.empty(1, device="pinned").ctypes.data) == (-1, -1)


@pytest.mark.parametrize(
    ("shape", "keywords", "error", "why"),
    [
        (1, {"device": "gpu"}, ValueError, "unknown device 'gpu'"),
        (1, {"device": "cuda:63"}, ValueError, "no device cuda:63"),
        (1, {"device": "cuda", "framework": "numpy"}, ValueError, "cannot be on the GPU"),
        (None, {"device": "cpu"}, TypeError, "a shape is"),
        (1 << 50, {"device": "cpu"}, MemoryError, "no 1125899906842624 bytes"),
        ((1 << 40, 1 << 40), {"device": "cpu"}, MemoryError, "would take"),
    ],
)
async def test_a_wrong_argument_raises_an_error_that_names_it(ctx, shape, keywords, error, why):
    with pytest.raises(error, match=why):
        ctx.empty(shape, **keywords)


async def test_the_context_s_device_is_the_default_and_numpy_means_the_host(ctx):
    assert type(ctx.empty(1, framework="numpy")) is np.ndarray
    async with gpuio.Context(device="cpu") as on_host:
        assert type(on_host.empty(1)) is np.ndarray


async def test_a_torch_dtype_gives_a_tensor(ctx, path, content):
    torch = pytest.importorskip("torch")
    tensor = ctx.empty((2, 8), torch.bfloat16, device=torch.device("cpu"))
    await ctx.read(path, tensor)
    assert same(tensor.view(torch.uint8).numpy(), content[:32]) and tensor.data_ptr() % 4096 == 0
    assert ctx.empty(0, "float8_e5m2", device="cpu", framework="torch").dtype == torch.float8_e5m2


@pytest.mark.parametrize("framework", ["cupy", "torch"])
async def test_gpu_memory_is_the_framework_s_and_goes_back_when_its_stream_has_passed(
    ctx, path, content, framework
):
    library = gpu.framework_on_a_real_gpu(framework)
    if framework == "cupy":
        used = library.get_default_memory_pool().used_bytes
    else:
        used = library.cuda.memory_allocated
    gc.collect()
    before = used()
    odd = ctx.empty(100, framework=framework)
    array = ctx.empty(
        (1000, 250), np.float32, framework=framework if framework == "torch" else None
    )
    assert type(array).__module__.startswith(framework) and tuple(array.shape) == (1000, 250)
    assert address_of(array) % 4096 == address_of(odd) % 4096 == 0
    await ctx.read(path, array)
    assert same((array.get() if framework == "cupy" else array.cpu().numpy()), content[:1_000_000])
    assert tuple(ctx.empty((0, 2), framework=framework).shape) == (0, 2)
    del odd
    other = library.cuda.Stream(non_blocking=True) if framework == "cupy" else library.cuda.Stream()
    with gpu.Stream(default=True) as stream:
        stream.hold()
        held = used()
        ctx.empty(100, framework=framework)
        assert used() == held  # It is freed at once, as the framework orders its own stream.
    with gpu.Stream(default=True) as stream:
        stream.handle.value = other.ptr if framework == "cupy" else other.cuda_stream
        stream.hold()
        with other if framework == "cupy" else library.cuda.stream(other):
            del array
        assert used() >= before + 1_000_000
    await until(lambda: used() == before and not ctx.stats()["memory"]["pool_bytes"])


@pytest.fixture
def near(cuda, monkeypatch, tmp_path):
    """Fake a NUMA node for GPU 1, and return that node's one core. GPU 0 has no node."""
    *far, near = sorted(os.sched_getaffinity(0))
    if not far:
        pytest.skip("needs two cores")
    for name, text in {
        "devices/system/node/has_memory": "0-1",
        "devices/system/node/node0/cpulist": f"{near},4000-4003",
        "bus/pci/devices/0000:f1:1f.7/numa_node": "0",
        "bus/pci/devices/0000:f0:1f.7/numa_node": "-1",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    return near


async def test_workers_and_staging_sit_on_their_gpu_s_node(near, path):
    cores, before = sorted(os.sched_getaffinity(0)), set(kernel_threads())

    def workers_cores():
        threads = kernel_threads()
        ours = [task for task in threads.keys() - before if threads[task] == "gpuio-worker"]
        return [sorted(os.sched_getaffinity(int(task.name))) for task in ours]

    async with gpuio.Context(threads=1, engine="native") as ctx:
        await ctx.read(path, gpu.GpuArray(blank(5 * MiB), device=0))
        assert all(each == cores for each in workers_cores())
        assert " prefer:0 " not in Path("/proc/self/numa_maps").read_text()
        await ctx.read(path, gpu.GpuArray(blank(5 * MiB), device=1))
        assert [near] in workers_cores() and os.sched_getaffinity(0) == set(cores)
        assert " prefer:0 " in Path("/proc/self/numa_maps").read_text()
    assert numa.affinity_of(1, threads=3) == (0, set())


async def test_kvikio_is_called_from_the_node_of_each_buffer_s_gpu(near, kvikio, monkeypatch, path):
    anywhere, seen = os.sched_getaffinity(0), []

    def recording(call):
        return lambda *arguments: seen.append(os.sched_getaffinity(0)) or call(*arguments)

    monkeypatch.setattr(kvikio.CuFile, "__init__", recording(kvikio.CuFile.__init__))
    monkeypatch.setattr(KvikioFile, "read", recording(KvikioFile.read))
    async with gpuio.Context(threads=1, engine="kvikio") as ctx, ctx.open(path) as handle:
        for device in (1, 0, 1, None):
            buffer = blank(5 * MiB)
            await handle.read(buffer if device is None else gpu.GpuArray(buffer, device=device))
    opening, *moves = seen
    assert opening == anywhere and moves == [{near}, anywhere, {near}, anywhere]


async def test_arrays_behind_a_busy_stream_are_polled_one_at_a_time(ctx, monkeypatch):
    arrays, polled = [ctx.empty(1, device="pinned") for _ in range(200)], set()
    poll_event = _gpu.poll_event
    monkeypatch.setattr(_gpu, "poll_event", lambda *event: polled.add(event) or poll_event(*event))
    with gpu.Stream(default=True) as stream:
        stream.hold()
        arrays.clear()
        await until(lambda: polled)
        await asyncio.sleep(0.02)
        assert len(polled) == 1
    await until(lambda: not ctx.stats()["memory"]["pool_bytes"])


def test_cupy_s_arrays_for_another_gpu_make_no_context_on_the_first(shm):
    program = f"""
        import contextlib, sys, types, gpuio
        from types import SimpleNamespace
        from gpuio.transports.memory import _shm
        from tests import gpu

        @contextlib.contextmanager
        def Device(index):  # This mimics CUDA 12's runtime.
            before = gpu.current_device() or 0
            with gpu.on_device(index):
                yield
            with gpu.on_device(before):
                pass

        cupy = sys.modules["cupy"] = types.ModuleType("cupy")
        cupy.ndarray = lambda *_: gpu.current_device()
        cupy.cuda = SimpleNamespace(
            Device=Device,
            alloc=lambda nbytes: SimpleNamespace(ptr=4096),
            get_current_stream=lambda index: SimpleNamespace(ptr=0),
            UnownedMemory=lambda *given: given,
            MemoryPointer=lambda *given: given,
        )
        _shm.SHM_ROOT = {str(shm.parent)!r}
        with gpuio.Context(device="cuda:1") as ctx:
            print(ctx.empty(8), ctx.map("mem://localhost/a?pin=true", 8, create=True))
        print(bin(gpu.cuda_controls.contexts), gpu.current_device())
    """
    assert run_python(program, GPUIO_TEST_STANDIN="1").split() == ["1", "1", "0b10", "None"]
