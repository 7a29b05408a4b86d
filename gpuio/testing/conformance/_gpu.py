"""Tests GPU memory. It comes straight from the driver, so that the suite needs no framework."""

import errno

import pytest

from gpuio._base.errors import UnavailableError
from gpuio.device import GpuMemory, resolve_gpu, wrap_address
from gpuio.testing.conformance._harness import (
    BLANK,
    ConformanceFixtures,
    Harness,
    MiB,
    assert_same,
    noise,
)
from gpuio.transports import Capability, copy_in, copy_out

SIZE = 5 * MiB + 123
MARGIN = 3


class GpuTests(ConformanceFixtures):
    async def test_gpu_memory_is_served_if_declared_and_else_refused(
        self, harness: Harness
    ) -> None:
        named = harness.ctx._dispatcher.options.device
        try:
            gpu = resolve_gpu("cuda:0" if named in (None, "cpu") else named)
        except UnavailableError as error:
            pytest.skip(f"needs a GPU: {error}")
        ctx, source, margin = (
            harness.ctx,
            await harness.put("x", noise(SIZE)),
            bytes([BLANK]) * MARGIN,
        )
        memory = GpuMemory(SIZE + 2 * MARGIN, gpu)
        copy_in(gpu, memory.address, margin + bytes(SIZE) + margin)
        buffer = wrap_address(memory.address + MARGIN, (SIZE,), on_gpu=True, keep=memory)
        if not harness.can(Capability.GPU):
            return await harness.expect(errno.ENOTSUP, source, lambda: ctx.read(source, buffer))
        await ctx.read(source, buffer)
        expected = margin + bytes(noise(SIZE)) + margin
        assert_same(copy_out(gpu, memory.address, len(expected)), expected)
        for capability, offset in ((Capability.REPLACE, None), (Capability.PATCH, 0)):
            if harness.can(capability):
                await ctx.write(await harness.place(capability.name, SIZE), buffer, offset)
                assert_same(await harness.get(harness.uri(capability.name)), noise(SIZE))
