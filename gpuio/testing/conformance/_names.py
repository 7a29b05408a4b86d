"""Names, versions, and the errors about them."""

import contextlib
import errno

from gpuio.testing.conformance._harness import Rig, Subject
from gpuio.transports import Capability

AWKWARD = "a b%41?#*[é].bin"


class Names(Subject):
    async def test_stat_tells_the_size_and_the_kind(self, rig: Rig) -> None:
        found = await rig.ctx.stat(await rig.put(AWKWARD, b"12345"))
        assert (rig.holds(found.size, 5), found.is_dir, type(found.mtime_ns)) == (True, False, int)
        assert await rig.get(rig.uri(AWKWARD)) == b"12345"

    async def test_a_missing_object_is_enoent_and_the_context_goes_on(self, rig: Rig) -> None:
        ctx, there, missing = rig.ctx, await rig.put("x", b"1"), rig.uri("missing")
        await rig.expect(errno.ENOENT, missing, lambda: ctx.read(missing, rig.blank(1)))
        await rig.expect(errno.ENOENT, missing, lambda: ctx.stat(missing))
        await rig.expect(errno.ENOENT, missing, lambda: ctx.open(missing))
        if rig.can(Capability.PATCH):
            await rig.expect(errno.ENOENT, missing, lambda: ctx.open(missing, "r+"))
        assert await rig.get(there) == b"1"

    async def test_a_folder_lists_its_names_sorted_and_cannot_be_read(self, rig: Rig) -> None:
        rig.need(Capability.LIST)
        ctx, names = rig.ctx, ["b", AWKWARD, "C", "a"]
        for name in names:
            await rig.put(name, b"1")
        assert await ctx.list(rig.folder) == sorted(names)
        assert (await ctx.stat(rig.folder)).is_dir
        await rig.expect(errno.EISDIR, rig.folder, lambda: ctx.read(rig.folder, rig.blank(1)))
        await rig.expect(errno.ENOTDIR, rig.uri("a"), lambda: ctx.list(rig.uri("a")))
        await rig.expect(errno.ENOENT, rig.uri("z"), lambda: ctx.list(rig.uri("z")))

    async def test_a_rename_takes_the_name_from_any_holder(self, rig: Rig) -> None:
        rig.need(Capability.RENAME)
        ctx, old, new = rig.ctx, await rig.put("old", b"1"), await rig.put("new", b"22")
        await ctx.rename(old, new)
        assert await rig.get(new) == b"1"
        await rig.expect(errno.ENOENT, old, lambda: ctx.stat(old))
        await rig.expect(errno.ENOENT, old, lambda: ctx.rename(old, new))

    async def test_a_removed_object_is_gone_but_for_its_handles(self, rig: Rig) -> None:
        rig.need(Capability.REMOVE)
        ctx, source, out = rig.ctx, await rig.put("x", b"old"), rig.blank(3)
        async with ctx.open(source) as handle:
            await ctx.remove(source)
            await handle.read(out)
        assert bytes(rig.host(out)) == b"old"
        await rig.expect(errno.ENOENT, source, lambda: ctx.stat(source))
        await rig.expect(errno.ENOENT, source, lambda: ctx.remove(source))

    async def test_a_handle_stays_on_its_version_and_a_name_does_not(self, rig: Rig) -> None:
        rig.need(Capability.REPLACE)
        source, out = await rig.put("x", b"old"), rig.blank(3)
        async with rig.ctx.open(source) as handle:
            await rig.ctx.write(source, b"newer")
            await handle.read(out)
            assert (bytes(rig.host(out)), (await handle.stat()).size) == (b"old", 3)
            assert await rig.get(source) == b"newer"

    async def test_a_replacement_takes_the_name_on_a_clean_exit_only(self, rig: Rig) -> None:
        rig.need(Capability.REPLACE)
        source = await rig.put("x", b"old")
        with contextlib.suppress(KeyError):
            async with rig.ctx.open(source, "w") as handle:
                await handle.write(b"never")
                raise KeyError
        async with rig.ctx.open(source, "w") as handle:
            await handle.write(b"body", 4)
            await handle.write(b"head", 0)
            assert await rig.get(source) == b"old"
        assert await rig.get(source) == b"headbody"
        assert not rig.can(Capability.LIST) or await rig.ctx.list(rig.folder) == ["x"]
