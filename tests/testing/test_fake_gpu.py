import asyncio
import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices, integer_array_indices

import gpuio
from gpuio.testing import BufferInUseError, FakeGpuBuffer, Simulator
from tests.support import run_python, same

USES = {
    "get": lambda ctx, buffer: buffer.get(),
    "copy": lambda ctx, buffer: buffer.copy(),
    "gather": lambda ctx, buffer: buffer[[1, 2]],
    "view": lambda ctx, buffer: buffer.view(np.uint16).reshape(2, 2)[1, 0].get(),
    "assign from": lambda ctx, buffer: FakeGpuBuffer(8).set(buffer),
    "write from": lambda ctx, buffer: ctx.write("/y", buffer),
    "fill": lambda ctx, buffer: buffer.fill(0),
    "assign": lambda ctx, buffer: buffer.__setitem__(7, 1),
    "read into": lambda ctx, buffer: ctx.read("/x", buffer[7:]),
    "scatter into": lambda ctx, buffer: ctx.read_many("/x", buffer.reshape(4, 2), [0], rows=[3]),
}
CHANGES = ("fill", "assign", "read into", "scatter into")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("verb", ["read", "write"])
async def test_a_read_has_its_buffer_to_itself_and_a_write_shares_it(sim, ctx, verb, use):
    sim.put("/x", size=8)
    request = getattr(ctx, verb)("/x", buffer := FakeGpuBuffer(8))
    refused = verb == "read" or use in CHANGES
    with BufferInUseError.expected() if refused else contextlib.nullcontext():
        USES[use](ctx, buffer)
    await request
    await asyncio.sleep(1)
    USES[use](ctx, buffer)


async def test_it_is_as_strict_on_a_real_file_that_is_read_at_once(ctx, path, content):
    buffer = FakeGpuBuffer(100)
    async with ctx.open(path) as handle:
        request = handle.read(buffer)
        with BufferInUseError.expected():
            buffer.get()
        await request
    assert same(buffer.get(), content[:100])


async def test_a_cancel_does_not_free_it_but_the_await_does(sim, ctx):
    sim.put("/x", size=8)
    request = ctx.read("/x", buffer := FakeGpuBuffer(8))
    request.cancel()
    with BufferInUseError.expected():
        buffer.fill(0)
    await asyncio.gather(request, return_exceptions=True)
    buffer.fill(0)


async def test_a_stall_takes_it_for_good(sim, ctx):
    sim.put("/x", size=8)
    with sim.stall(), pytest.raises(gpuio.StalledError):
        await ctx.read("/x", buffer := FakeGpuBuffer(8), timeout=1)
    await asyncio.sleep(1)
    with BufferInUseError.expected():
        buffer.get()


async def test_a_call_that_was_refused_takes_nothing(sim, ctx):
    buffer = FakeGpuBuffer((2, 4))
    with pytest.raises(ValueError, match="strided"):
        ctx.read("/x", buffer[:, :2])
    await ctx.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        ctx.read("/x", buffer)
    assert (buffer.get() == 0xA5).all()


def test_a_blocking_request_has_it_until_its_result(sim):
    sim.put("/x", b"12345678")
    with gpuio.Context() as ctx:
        with sim.stall():
            request = ctx.read("/x", buffer := FakeGpuBuffer(8), wait=False)
            with BufferInUseError.expected():
                buffer.get()
        request.result()
        assert bytes(buffer.get()) == b"12345678"


SHAPE = (6, 4, 3)


@given(basic_indices(SHAPE, allow_newaxis=True) | integer_array_indices(SHAPE))
def test_just_the_bytes_that_requests_have_are_refused(key):
    async def main():
        async with gpuio.Context() as ctx:
            ctx.read_many("/x", [buffer, FakeGpuBuffer(SHAPE)], [[0, 0]] * 2, rows=[4, 1])
            ctx.read("/x", buffer[2, 3])
            for use in (lambda: buffer[key].get(), lambda: buffer.__setitem__(key, 1)):
                with BufferInUseError.expected() if taken[key].any() else contextlib.nullcontext():
                    use()

    buffer, taken = FakeGpuBuffer(SHAPE, np.float32), np.zeros(SHAPE, bool)
    taken[[1, 4]] = taken[2, 3] = True
    with Simulator() as sim:
        sim.put("/x", size=100)
        asyncio.run(main())


def test_a_misuse_that_the_application_swallows_is_raised_by_the_simulator():
    async def main():
        async with gpuio.Context() as ctx:
            ctx.write("/x", buffer := FakeGpuBuffer(8))
            with contextlib.suppress(Exception):
                buffer[3:].fill(0)

    message = r"written while request \d+, the write of '/x', had its byte 3: await"
    with pytest.raises(BufferInUseError, match=message), Simulator():
        asyncio.run(main())


def test_expecting_a_misuse_that_does_not_come_fails():
    with pytest.raises(AssertionError, match="no buffer was used"), BufferInUseError.expected():
        FakeGpuBuffer(1).get()


def test_it_behaves_as_a_gpu_array_does():
    values = np.arange(12, dtype=np.int16).reshape(3, 4)
    buffer = FakeGpuBuffer.of(values)
    assert (buffer.shape, buffer.dtype, buffer.nbytes, len(buffer)) == ((3, 4), np.int16, 24, 3)
    assert [row.get().tolist() for row in buffer] == values.tolist()
    assert (buffer[FakeGpuBuffer.of([2, 0])].get() == values[[2, 0]]).all()
    assert (pickle.loads(pickle.dumps(buffer)).get() == values).all()
    buffer[1, 2].set(-1)
    assert buffer.get()[1, 2] == -1 and values[1, 2] == 6
    for to_host in (np.asarray, memoryview, bytes, bool, lambda x: x == 0, lambda x: x != 0):
        with pytest.raises(TypeError):
            to_host(buffer)


def test_a_forked_child_can_use_a_buffer_whose_lock_another_thread_held():
    program = """
        import os, signal, threading, warnings
        from gpuio.testing import _borrow_checker

        warnings.simplefilter("ignore", DeprecationWarning)
        holder = threading.Thread(target=_borrow_checker._lock.acquire)
        holder.start()
        holder.join()
        if not os.fork():
            signal.alarm(60)
            os._exit(len(_borrow_checker.take_misuses()))
        print(os.wait()[1])
    """
    assert run_python(program) == "0"
