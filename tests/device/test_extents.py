"""A buffer whose shape reaches beyond its real memory is refused by every call."""

import mmap
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tests.device.buffer_calls import CALLS
from tests.device.test_buffers import OnlyDLPack
from tests.gpu import GpuArray
from tests.support import MiB, blank, same

pytestmark = pytest.mark.usefixtures("shm")


def too_long(owner):
    return as_strided(owner, (64,), (1,))


def on_a_closed_mapping():
    mapping = mmap.mmap(-1, 64)
    array = np.ndarray(64, np.uint8, mapping)
    mapping.close()
    return array


def on_a_shrunk_bytearray():
    held = bytearray(MiB)
    array = np.ndarray(64, np.uint8, held, MiB // 2)
    held.clear()
    return array


def on_a_resized_array():
    owner = blank(MiB)
    view = owner[-64:]
    owner.resize(8, refcheck=False)
    return view


class ClaimsMore(np.ndarray):
    shape = (64,)


def on_a_gpu(**changes):
    held = GpuArray(blank(32))
    interface = held.__cuda_array_interface__ | changes
    return types.SimpleNamespace(__cuda_array_interface__=interface, held=held)


@pytest.mark.parametrize("call", CALLS)
async def test_every_call_refuses_a_view_that_is_longer_than_its_memory(ctx, tmp_path, call):
    with pytest.raises(ValueError, match=r"needs bytes 0 to 64 of .* has only 32"):
        await CALLS[call](ctx, tmp_path, too_long(blank(32)))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: too_long(blank(32))[40:], "needs bytes 40 to 64 of"),
        (lambda: too_long(blank(64)[8:]), "needs bytes 8 to 72 of"),
        (lambda: too_long(np.frombuffer(bytearray(32), np.uint8)), "has only 32"),
        (lambda: memoryview(too_long(blank(32))), "has only 32"),
        (lambda: np.frombuffer(too_long(blank(32)), np.uint8), "has only 32"),
        (lambda: blank(32).view(ClaimsMore), "has only 32"),
        (on_a_closed_mapping, "has been closed"),
        (on_a_shrunk_bytearray, "has only 0"),
        (on_a_resized_array, "has only 8"),
        (lambda: on_a_gpu(shape=(64 * MiB,)), "GPU allocation"),
    ],
)
async def test_memory_that_is_gone_or_too_short_is_refused(ctx, path, make, why):
    for call in (ctx.read, ctx.write):
        with pytest.raises(ValueError, match=why):
            call(path, make())


async def test_rows_that_lie_outside_their_memory_are_refused(ctx, path):
    for strides in ((32, 1), (-8, 1)):
        with pytest.raises(ValueError, match="needs bytes"):
            ctx.read_many(path, as_strided(blank(32), (4, 8), strides), [0], rows=[3])
    with pytest.raises(ValueError, match="GPU allocation"):
        ctx.read_many(path, on_a_gpu(shape=(4, 8), strides=(64 * MiB, 1)), [0], rows=[3])


async def test_a_view_of_the_pool_s_memory_is_checked_against_its_array(ctx, path):
    with pytest.raises(ValueError, match="has only 32"):
        ctx.read(path, too_long(ctx.empty(32, device="cpu")))


async def test_gpu_memory_of_unknown_extent_must_be_mapped_at_both_ends(ctx, cuda, path):
    cuda.pooled = 1
    assert await ctx.read(path, on_a_gpu()) == 32
    with pytest.raises(ValueError, match="GPU allocation"):
        ctx.read(path, on_a_gpu(shape=(64,)))


async def test_views_within_their_memory_are_accepted(ctx, path, content):
    owner = blank(64)
    await ctx.read(path, too_long(owner[:1]))
    assert same(owner, content[:64])
    await ctx.read_many(path, owner.reshape(8, 8)[::-1], [100], rows=[7])
    assert same(owner[:8], content[100:108])
    await ctx.write_many(path, sliding_window_view(owner, 8), [0], rows=[56])
    await ctx.read(path, np.from_dlpack(OnlyDLPack(owner))[8:16])
    assert same(owner[8:16], owner[56:])
    assert await ctx.read(path, as_strided(owner, (0, 1000), (1000, 1))) == 0
