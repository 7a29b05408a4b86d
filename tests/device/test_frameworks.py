"""The real CuPy, PyTorch, Numba and JAX, wherever they are installed."""

import asyncio

import numpy as np
import pytest

from tests import gpu
from tests.support import MiB, run_python, same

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
