"""Which objects are accepted as buffers, and which are refused."""

import array
import ctypes
import mmap
import types

import ml_dtypes
import numpy as np
import pytest

from tests.gpu import GpuArray, pinned
from tests.support import blank, same


class OnlyDLPack:
    def __init__(self, held, versioned=True):
        self.held, self.versioned = held, versioned

    def __dlpack_device__(self):
        return self.held.__dlpack_device__()

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword")
        return self.held.__dlpack__(**newer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: memoryview(bytearray(70))[3:67],
        lambda: array.array("d", range(8)),
        lambda: mmap.mmap(-1, 64),
        lambda: (ctypes.c_int * 4 * 4)(),
        lambda: np.zeros((2, 4, 2), np.float32),
        lambda: np.zeros(32, ml_dtypes.bfloat16),
        lambda: np.zeros(64, ml_dtypes.float8_e4m3fn),
        lambda: np.zeros(8, "datetime64[s]"),
        lambda: np.zeros((), [("O", "u1", 64)]),
        lambda: np.zeros((1, 64), np.uint8).T,
        lambda: np.zeros(64, np.uint8).view(np.recarray),
        lambda: pinned(blank(64)),
    ],
)
async def test_any_contiguous_buffer_can_be_filled_and_written(ctx, path, content, make):
    buffer = make()
    assert await ctx.read(path, buffer, 5) == 64
    await ctx.write(path, buffer)
    assert path.read_bytes() == bytes(content[5:69])


@pytest.mark.parametrize("nbytes", [1 << 10, 1 << 20])
async def test_an_array_interface_may_hold_numpy_s_integers(ctx, path, content, nbytes):
    held = GpuArray(blank(nbytes))
    interface = held.__cuda_array_interface__ | {
        "data": (np.uint64(held.__cuda_array_interface__["data"][0]), np.False_),
        "shape": (np.int64(nbytes),),
        "strides": (np.int32(1),),
        "stream": np.int64(1),
    }
    count = await ctx.read(path, types.SimpleNamespace(__cuda_array_interface__=interface))
    assert type(count) is int and same(held.get(), content[:nbytes])


@pytest.mark.parametrize("versioned", [True, False])
async def test_dlpack_alone_is_enough(ctx, path, content, versioned):
    held = np.zeros((4, 8), np.int16)
    await ctx.read(path, OnlyDLPack(held[1:3], versioned))
    await ctx.read_many(path, OnlyDLPack(held[:, 2:4], versioned), [100], rows=[3])
    assert held.tobytes() == b"".join(
        [bytes(16), content[:32], bytes(4), content[100:104], bytes(8)]
    )


def read_only():
    held = blank(8)
    held.flags.writeable = False
    return held


class Interface:
    def __init__(self, **changes):
        self.held = GpuArray(blank(8))
        self.__cuda_array_interface__ = {**self.held.__cuda_array_interface__, **changes}


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: b"12345678", "read-only"),
        (read_only, "read-only"),
        (lambda: OnlyDLPack(read_only()), "(?i)read-?only"),
        (lambda: Interface(data=(GpuArray(blank(8)).base, True)), "read-only"),
        (lambda: blank(8)[::2], "strided"),
        (lambda: blank(8)[::-1], "strided"),
        (lambda: blank(4, 4).T, "strided"),
        (lambda: memoryview(bytearray(8))[::2], "strided"),
        (lambda: GpuArray(blank(4, 4))[:, :2], "strided"),
        (lambda: OnlyDLPack(blank(8)[::2]), "strided"),
        (lambda: np.zeros(4, object), "Python objects"),
        (lambda: memoryview(np.zeros(2, "O,i8")), "Python objects"),
        (lambda: (ctypes.py_object * 4)(), "Python objects"),
        (lambda: Interface(mask=object()), "masked"),
        (lambda: Interface(data=(4096, False)), "no memory"),
    ],
)
async def test_an_unusable_destination_is_refused_by_the_call(ctx, path, make, why):
    with pytest.raises(ValueError, match=why) as caught:
        ctx.read(path, make())
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("buffer", ["text", [1, 2], None, 7])
async def test_an_object_that_is_no_buffer_is_a_type_error(ctx, path, buffer):
    with pytest.raises(TypeError, match=r"data\.bin: \w+ is not a buffer"):
        ctx.write(path, buffer)


async def test_a_read_only_buffer_can_be_written_out(ctx, path):
    await ctx.write(path, b"abc")
    await ctx.write(path, read_only(), 3)
    assert path.read_bytes() == b"abc" + b"\xee" * 8


async def test_a_bytearray_cannot_move_while_a_request_has_it(ctx, device):
    buffer = bytearray(100)
    request = ctx.read("manual://a/x", buffer)
    with pytest.raises(BufferError):
        buffer.extend(bytes(1 << 20))
    device.finish()
    await request
    buffer.clear()


async def test_one_request_may_mix_host_and_gpu_buffers(ctx, path, content):
    host, on_gpu = blank(10), GpuArray(blank(20))
    assert await ctx.read_many(path, [on_gpu, host], [1, 50]) == 30
    assert same(on_gpu.get(), content[1:21])
    assert same(host, content[50:60])
