"""The real CuPy, PyTorch, Numba and JAX, wherever they are installed."""

import asyncio

import numpy as np
import pytest

from tests import gpu
from tests.device.buffer_calls import CALLS, READING_CALLS, REGION, WRITING_CALLS
from tests.support import MiB, run_python, same

pytestmark = pytest.mark.frameworks

needs_gpu = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

LATE_FILL = """
extern "C" __global__ void late_fill(unsigned char *bytes, int count, volatile int *go) {
    for (long long began = clock64(); !*go && clock64() - began < 40000000000;) {}
    for (int i = threadIdx.x; i < count; i += blockDim.x) bytes[i] = 7;
}
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    if not gpu.IS_REAL:
        pytest.skip("needs a GPU")
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
async def test_a_torch_tensor_of_any_dtype_is_a_buffer(ctx, path, content, torch, where, dtype):
    tensor = torch.nn.Parameter(torch.empty(64, 32, dtype=getattr(torch, dtype), device=where))
    await ctx.read(path, tensor, 3)
    await ctx.read_many(path, tensor[:, :16], [100], rows=[5])
    expected = content[3:][: tensor.nbytes].reshape(64, -1).copy()
    expected[5, : 16 * tensor.itemsize] = content[100:][: 16 * tensor.itemsize]
    assert same(tensor.detach().view(torch.uint8).cpu().numpy(), expected)


async def test_a_torch_tensor_whose_bytes_are_not_its_values_is_refused(ctx, path, torch):
    for tensor, why in [
        (torch.zeros(4, 4).T, "strided"),
        (torch.zeros(4, dtype=torch.complex64).conj(), "lazy view"),
        (torch.zeros(4, 4).to_sparse(), "sparse"),
        (torch.zeros(4, device="meta"), "meta"),
    ]:
        with pytest.raises(ValueError, match=why):
            ctx.read(path, tensor)


def freed(torch, where="cpu", keep_bytes=0):
    flat = torch.ones(128, dtype=torch.uint8, device=where)
    view = flat[64:]
    flat.untyped_storage().resize_(keep_bytes)
    return view


def wrapped(torch):
    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @staticmethod
        def __new__(cls):
            return cls._make_wrapper_subclass(cls, (64,), (1,), 64, dtype=torch.uint8)

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return cls()

    return Wrapper()


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(128, dtype=torch.uint8)[64:]


def claiming_more(torch):
    class ClaimsMore(torch.Tensor):
        shape = torch.Size([64])

    return torch.ones(32, dtype=torch.uint8).as_subclass(ClaimsMore)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (freed, "storage has been freed"),
        (lambda torch: freed(torch, keep_bytes=100), "64 to 128 of its storage.* only 100"),
        pytest.param(lambda torch: freed(torch, "cuda"), "has been freed", marks=needs_gpu),
        (wrapped, "Wrapper that has no storage"),
        (fake, "FakeTensor that has no storage"),
        (claiming_more, "0 to 64 of its storage.* only 32"),
        (lambda torch: torch.ones(128, dtype=torch.uint8, device="meta")[64:], "meta"),
    ],
)
async def test_a_tensor_without_its_bytes_is_refused(ctx, shm, tmp_path, torch, call, make, why):
    if (call, why) == ("load", "meta"):
        pytest.skip("a load puts a real tensor in its place")
    with pytest.raises(ValueError, match=why):
        await CALLS[call](ctx, tmp_path, make(torch))


async def test_numpy_s_view_of_a_tensor_is_checked_against_the_storage(ctx, path, torch):
    array = torch.ones(64, dtype=torch.uint8)[:32].numpy()
    assert await ctx.read(path, np.lib.stride_tricks.as_strided(array, (64,))) == 64
    with pytest.raises(ValueError, match="0 to 65 of its storage"):
        ctx.read(path, np.lib.stride_tricks.as_strided(array, (65,)))


def test_a_dtensor_is_refused_and_its_local_tensor_is_saved(tmp_path, torch):
    program = """
        import sys, torch, gpuio
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        tensor = DTensor.from_local(torch.arange(16.0), DeviceMesh("cpu", [0]), [Shard(0)])
        with gpuio.Context() as ctx:
            try:
                ctx.save(sys.argv[1], {"x": tensor[8:]})
            except ValueError as error:
                print(error)
            ctx.save(sys.argv[1], {"x": tensor.to_local()[8:]})
        torch.distributed.destroy_process_group()
    """
    output = run_python(program, tmp_path / "x.safetensors", GLOO_SOCKET_IFNAME="lo")
    assert "DTensor that has no storage of its own: pass to_local()" in output
    assert "gpuio.integrations.dcp" in output


async def test_an_exposed_tensor_that_has_shrunk_is_stale(ctx, shm, torch):
    ctx.expose(REGION, tensor := torch.ones(64, dtype=torch.uint8))
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(32)
    with pytest.raises(OSError, match="was resized"):
        await ctx.read(REGION, bytearray(64))


async def fill_as_a_region(ctx, folder, buffer):
    ctx.expose(REGION, buffer)
    version = buffer._version
    await ctx.read(REGION, bytearray(64))
    assert buffer._version == version
    await ctx.write(REGION, bytes(64), 0)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("call", [*WRITING_CALLS, "region"])
async def test_autograd_refuses_a_tensor_that_was_filled(ctx, shm, tmp_path, torch, call, where):
    weight = torch.ones(64, requires_grad=True, device=where)
    scale = torch.ones(64, dtype=torch.uint8, device=where)
    loss = (weight * scale).sum()
    await WRITING_CALLS.get(call, fill_as_a_region)(ctx, tmp_path, scale)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_a_tensor_that_is_not_written_keeps_its_version(ctx, shm, tmp_path, path, torch):
    tensor = torch.ones(64, dtype=torch.uint8)
    for call in READING_CALLS.values():
        await call(ctx, tmp_path, tensor)
    with pytest.raises(ValueError, match="negative"):
        ctx.read(path, tensor, -1)
    assert tensor._version == 0


async def test_an_inference_tensor_can_be_filled(ctx, path, content, torch):
    with torch.inference_mode():
        tensor = torch.ones(64, dtype=torch.uint8)
    await ctx.read(path, tensor)
    assert same(tensor.numpy(), content[:64])


async def test_a_cupy_view_is_checked_against_its_allocation(ctx, path, content, cupy):
    array, as_strided = cupy.zeros(1024, cupy.uint8), cupy.lib.stride_tricks.as_strided
    await ctx.read(path, as_strided(array[:1], (1024,), (1,)))
    assert same(array.get(), content[:1024])
    with pytest.raises(ValueError, match="of its allocation"):
        ctx.read(path, as_strided(array, (MiB,), (1,)))
    unsized = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(array.data.ptr, 0, array), 0)
    assert await ctx.read(path, cupy.ndarray(1024, cupy.uint8, unsized)) == 1024


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_jax_array_is_only_a_source(ctx, path, monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    array = jnp.arange(100_000, dtype=dtype) * 3
    await ctx.write(path, array)
    assert path.read_bytes() == np.asarray(array).tobytes()
    with pytest.raises(ValueError, match="read-only"):
        ctx.read(path, array)


@needs_gpu
async def test_a_numba_array_is_a_buffer(ctx, path, content):
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    array = cuda.to_device(np.zeros(1000, np.float32), stream=stream)
    await ctx.read(path, array)
    event = cuda.event()
    event.record(stream)
    await ctx.read(path, array[:1], after=event)
    await ctx.read(path, array[:1], after=stream)
    assert same(array.copy_to_host().view(np.uint8), content[:4000])


async def test_a_cupy_array_is_a_buffer_unless_it_is_strided(ctx, path, content, cupy):
    array = cupy.zeros((100, 30), cupy.complex64)
    await ctx.read(path, array)
    assert same(array.get().view(np.uint8), content[: array.nbytes])
    with pytest.raises(ValueError, match="strided"):
        ctx.read(path, array[:, :5])


@pytest.mark.parametrize("how", ["current", "stream", "event"])
async def test_a_transfer_follows_cupy_work(ctx, path, content, cupy, how):
    kernel, stream = cupy.RawKernel(LATE_FILL, "late_fill"), cupy.cuda.Stream(non_blocking=True)
    array, other = cupy.zeros(MiB, cupy.uint8), cupy.zeros(MiB, cupy.uint8)
    go = ctx.empty(1, np.int32, device="pinned")
    go[0] = 0
    await ctx.read(path, other)
    with stream:
        kernel((1,), (256,), (array, np.int32(MiB), np.uint64(go.ctypes.data)))
        request = ctx.read(path, array) if how == "current" else None
    request = request or ctx.read(path, array, after=stream if how == "stream" else stream.record())
    await ctx.read(path, other, after="idle")
    state, go[0] = request.state, 1
    await request
    stream.synchronize()
    assert state == "queued"
    assert same(array.get(), content[:MiB])


@needs_gpu
@pytest.mark.parametrize("how", ["current", "stream", "event"])
@pytest.mark.parametrize("memory", ["gpu", "pinned"])
async def test_a_transfer_follows_torch_work(ctx, path, torch, how, memory):
    tensor, stream = torch.zeros(MiB, dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    pinned = torch.zeros(MiB, dtype=torch.uint8).pin_memory()
    source = tensor if memory == "gpu" else pinned
    tensor.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        pinned.copy_(tensor.fill_(7), non_blocking=True)
        request = ctx.write(path, source) if how == "current" else None
    after = stream if how == "stream" else stream.record_event()
    await asyncio.ensure_future(request or ctx.write(path, source, after=after))
    assert same(path.read_bytes(), b"\7" * MiB)


def test_a_dataloader_s_workers_use_the_context_that_they_inherit(path):
    pytest.importorskip("torch")
    program = """
        import sys, warnings, numpy, torch, gpuio
        warnings.simplefilter("ignore")
        path, ctx = sys.argv[1], gpuio.Context(blocking=True)
        rows = torch.from_numpy(numpy.fromfile(path, numpy.uint8, 64 << 17)).reshape(64, -1)

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 64

            def __getitem__(self, index):
                ctx.read(path, row := torch.empty(1 << 17, dtype=torch.uint8), index << 17)
                return row

        ours = torch.zeros_like(rows, device="cuda" if torch.cuda.is_available() else "cpu")
        for epoch in range(2):
            request = ctx.read(path, ours, wait=False)
            loader = torch.utils.data.DataLoader(
                Rows(), 8, num_workers=2, multiprocessing_context="fork"
            )
            print(torch.equal(torch.cat(list(loader)), rows), request.result() == rows.numel())
        print(torch.equal(ours.cpu(), rows))
    """
    assert run_python(program, path).split() == ["True"] * 5
