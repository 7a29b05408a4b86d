"""Every byte arrives, and no other is touched."""

import asyncio
import errno
import random

import numpy as np
import pytest

import gpuio
from gpuio.testing.conformance._harness import BLANK, KiB, MiB, Rig, Subject, assert_same, noise
from gpuio.transports import Capability

SIZE = 5 * MiB + 123  # large enough for either lane
HUGE = 33 * MiB + 7  # more than one slice
MARGIN = 64


class Bytes(Subject):
    async def test_any_range_is_read_exactly(self, rig: Rig) -> None:
        content, dice = noise(SIZE), random.Random(0)
        source = await rig.put("x", content)
        sizes = [1, 511, 4096, 4097, 64 * KiB + 1, MiB + 3, SIZE - 1, SIZE]
        for nbytes in sizes:
            for offset in {0, dice.randint(0, SIZE - nbytes), SIZE - nbytes}:
                lead = dice.randrange(MARGIN)
                out = rig.blank(lead + nbytes + MARGIN)
                assert await rig.ctx.read(source, out[lead : lead + nbytes], offset) == nbytes
                found = rig.host(out)
                assert_same(found[lead:-MARGIN], content[offset:][:nbytes])
                assert (found[:lead] == BLANK).all() and (found[-MARGIN:] == BLANK).all()

    async def test_a_read_of_several_slices_tells_its_story(self, rig: Rig) -> None:
        source, out = await rig.put("x", noise(HUGE)), rig.blank(HUGE)
        assert await (request := rig.ctx.read(source, out)) == HUGE
        assert (request.state, request.transferred) == ("done", HUGE)
        assert isinstance(request.route, gpuio.Route)
        assert_same(rig.host(out), noise(HUGE))

    async def test_scattered_pieces_go_to_their_rows(self, rig: Rig) -> None:
        content, dice = noise(SIZE), np.random.default_rng(0)
        source = await rig.put("x", content)
        for count, nbytes in ((1, 5), (1500, 100), (7, 700 * KiB)):
            offsets = dice.integers(0, SIZE - nbytes, count)
            rows, out = dice.permutation(count + 3)[:count], rig.blank(count + 3, nbytes)
            expected = rig.host(out)
            expected[rows] = [content[at : at + nbytes] for at in offsets]
            assert await rig.ctx.read_many(source, out, offsets, rows=rows) == count * nbytes
            assert_same(rig.host(out), expected)

    async def test_many_reads_at_once_each_get_their_own_bytes(self, rig: Rig) -> None:
        content, out = noise(SIZE), rig.blank(200, 1000)
        source = await rig.put("x", content)
        async with rig.ctx.open(source) as handle:
            by_name = [rig.ctx.read(source, out[row], row * 1000) for row in range(0, 200, 2)]
            on_handle = [handle.read(out[row], row * 1000) for row in range(1, 200, 2)]
            await asyncio.gather(*by_name, *on_handle)
            assert rig.holds((await handle.stat()).size, SIZE)
        assert_same(rig.host(out), content[: 200 * 1000])

    @pytest.mark.parametrize("size", [0, 1000, SIZE])
    async def test_a_read_past_the_end_is_short(self, rig: Rig, size: int) -> None:
        content, out = noise(SIZE)[:size], rig.blank(size + 5000)
        source, start = await rig.put_last("x", content)
        assert await rig.ctx.read(source, out, start, partial=True) == size
        assert_same(rig.host(out), bytes(content) + bytes([BLANK]) * 5000)
        assert await rig.ctx.read(source, out, start + size + 7, partial=True) == 0
        with pytest.raises(gpuio.ShortReadError):
            await rig.ctx.read(source, out, start)
        with pytest.raises(gpuio.ShortReadError):
            await rig.ctx.read_many(source, rig.blank(2, 10), [0, max(start + size - 9, 0)])

    @pytest.mark.parametrize("size", [0, 1, HUGE])
    async def test_a_replacement_is_just_the_buffer(self, rig: Rig, size: int) -> None:
        rig.need(Capability.REPLACE)
        source, content = await rig.put("x", b"old bytes"), noise(HUGE)[:size]
        assert await rig.ctx.write(source, rig.buffer(content)) == size
        assert_same(await rig.get(source), content)

    async def test_patches_create_and_extend_but_never_truncate(self, rig: Rig) -> None:
        rig.need(Capability.PATCH)
        if rig.fixed_size:
            pytest.skip("the transport's objects have a fixed size")
        source, model, dice = rig.uri("x"), bytearray(), random.Random(0)
        for nbytes in [3, 5000, 1, SIZE, 4096, 70 * KiB, 511, 2]:
            offset, content = dice.randrange(len(model) + 9000), noise(SIZE)[-nbytes:]
            assert await rig.ctx.write(source, rig.buffer(content), offset) == nbytes
            model += bytes(max(offset - len(model), 0))
            model[offset : offset + nbytes] = bytes(content)
        assert_same(await rig.get(source), bytes(model))

    async def test_an_object_of_fixed_size_is_made_by_a_write_and_never_resized(
        self, rig: Rig
    ) -> None:
        rig.need(Capability.PATCH)
        if not rig.fixed_size:
            pytest.skip("the transport's objects can grow")
        ctx, source, content = rig.ctx, await rig.place("x", SIZE + 5), noise(SIZE)
        await ctx.write(source, rig.buffer(content), 5)
        await ctx.write(source, rig.buffer(content[:3]))
        end = (await ctx.stat(source)).size
        assert rig.holds(end, SIZE + 5)
        await rig.expect(errno.EFBIG, source, lambda: ctx.write(source, rig.blank(end - 5), 6))
        async with ctx.open(source, "r+") as handle:
            await rig.expect(errno.EFBIG, source, lambda: handle.write(rig.blank(2), end - 1))
        assert_same(await rig.get(source), bytes(content[:3]) + bytes(2) + bytes(content))

    async def test_a_view_is_the_object_itself_and_outlives_it(self, rig: Rig) -> None:
        rig.need(Capability.MAP)
        ctx, source = rig.ctx, await rig.put("x", b"12345678")
        view = await ctx.map(source, (2, 3), framework="numpy")
        assert bytes(view) == b"123456"
        with pytest.raises(ValueError, match="takes 9 bytes"):
            await ctx.map(source, 9, framework="numpy")
        if rig.can(Capability.PATCH):
            view[1] = ord("-")
            await ctx.write(source, rig.blank(1), 1)
            assert bytes(view) + b"78" == await rig.get(source) == b"1\xee3---78"
        seen = bytes(view)
        if rig.can(Capability.REMOVE):
            await ctx.remove(source)
        await ctx.aclose()
        assert bytes(view) == seen

    async def test_neighbouring_patches_keep_each_other(self, rig: Rig) -> None:
        rig.need(Capability.PATCH)
        content = noise(SIZE)[: 300 * 333].reshape(300, 333)
        source, data = await rig.put("x", bytes(content.size)), rig.buffer(content)
        odd = np.arange(1, 300, 2)
        async with rig.ctx.open(source, "r+") as handle:
            evens = [handle.write(data[row], row * 333) for row in range(0, 300, 2)]
            await asyncio.gather(rig.ctx.write_many(source, data, odd * 333, rows=odd), *evens)
        assert_same(await rig.get(source), content)

    async def test_durable_writes_are_taken(self, rig: Rig) -> None:
        """Whether they would survive a power cut, no test of this kind can tell."""
        rig.need(Capability.DURABLE)
        content = noise(SIZE)[:10_000]
        for capability, offset in ((Capability.REPLACE, None), (Capability.PATCH, 0)):
            if rig.can(capability):
                source = await rig.place(capability.name, content.size)
                await rig.ctx.write(source, rig.buffer(content), offset, durable=True)
                assert_same(await rig.get(source), content)

    async def test_what_is_not_declared_is_refused_and_changes_nothing(self, rig: Rig) -> None:
        ctx, source = rig.ctx, await rig.put("x", b"old")
        for capability, about, call in (
            (Capability.REPLACE, source, lambda: ctx.open(source, "w")),
            (Capability.MAP, source, lambda: ctx.map(source)),
            (Capability.PATCH, source, lambda: ctx.write(source, b"new", 0)),
            (Capability.DURABLE, source, lambda: ctx.write(source, b"new", durable=True)),
            (Capability.LIST, rig.folder, lambda: ctx.list(rig.folder)),
            (Capability.RENAME, source, lambda: ctx.rename(source, rig.uri("y"))),
            (Capability.REMOVE, source, lambda: ctx.remove(source)),
        ):
            if not rig.can(capability):
                await rig.expect(errno.ENOTSUP, about, call)
        assert await rig.get(source) == b"old"
