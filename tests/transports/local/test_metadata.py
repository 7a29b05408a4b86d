"""A replacement keeps the old file's ACL and attributes, and is never open to more users."""

import errno
import os
import stat
import struct

import numpy as np
import pytest

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHERS = 1, 2, 4, 8, 16, 32
NO_ID, OTHER_ID = 0xFFFF_FFFF, 4321


def acl(user=6, owning_group=0, group=None, mask=6, others=0):
    """Pack an ACL that names one user, and perhaps one group."""
    entries = [(OWNER, 6, NO_ID), (USER, user, OTHER_ID), (OWNING_GROUP, owning_group, NO_ID)]
    entries += [] if group is None else [(GROUP, group, OTHER_ID)]
    entries += [(MASK, mask, NO_ID), (OTHERS, others, NO_ID)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def metadata(file):
    """Return a file's mode and attributes, without the label that SELinux gives every file."""
    names = set(os.listxattr(file)) - {"security.selinux"}
    return stat.S_IMODE(os.stat(file).st_mode), {name: os.getxattr(file, name) for name in names}


def refuse(monkeypatch, call, code):
    def refusing(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, refusing)


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "x.npy").write_bytes(b"old")
    try:
        os.setxattr(path, "user.probe", b"")
        os.setxattr(path, ACL, acl())
    except OSError as error:
        pytest.skip(f"the temporary folder has no ACLs or no extended attributes: {error}")
    os.removexattr(path, "user.probe")
    os.removexattr(path, ACL)
    path.chmod(0o640)
    return path


@pytest.mark.parametrize("how", ["write", "handle", "array", "save", "server"])
async def test_a_replacement_keeps_the_acl_and_the_other_attributes(
    ctx, server, old, temporaries, how
):
    os.setxattr(old, ACL, acl())
    os.setxattr(old, "user.origin", b"run 7\0")
    os.setxattr(old, "user.empty", b"")
    before, inode = metadata(old), old.stat().st_ino
    if how == "handle":
        async with ctx.open(old, "w") as handle:
            await handle.write(b"new")
    elif how == "array":
        await (await ctx.array(old, 4, np.uint8, mode="w+")).aclose()
    elif how == "save":
        await ctx.save(old, np.ones(4))
    else:
        await ctx.write(old if how == "write" else f"{server.url}/{old.name}", b"new")
    assert old.stat().st_ino != inode
    assert metadata(old) == before


async def test_a_folder_s_default_acl_applies_only_to_new_files(ctx, old, temporaries):
    os.setxattr(old.parent, DEFAULT_ACL, acl())
    await ctx.write(old, b"new")
    await ctx.write(new := old.with_name("new"), b"new")
    assert metadata(old) == (0o640, {})
    assert metadata(new) == (0o660, {ACL: acl()})


@pytest.mark.parametrize("has_acl", [False, True])
async def test_a_replacement_is_private_until_it_has_the_old_permissions(
    ctx, old, temporaries, monkeypatch, has_acl
):
    os.setxattr(old.parent, DEFAULT_ACL, acl(user=7, owning_group=7, mask=7, others=7))
    if has_acl:
        os.setxattr(old, ACL, acl())
    before, seen = metadata(old), []

    def watch(call):
        def watched(fd, *rest):
            seen.append(metadata(fd))
            call(fd, *rest)
            seen.append(metadata(fd))

        return watched

    for name in ("fchown", "fchmod", "setxattr", "removexattr"):
        monkeypatch.setattr(os, name, watch(getattr(os, name)))
    await ctx.write(old, b"new")
    assert seen[-1] == before
    assert all(state == before or state[0] == 0o600 for state in seen)


async def test_permissions_are_those_that_the_old_file_has_at_the_end(ctx, old, temporaries):
    old.unlink()
    async with ctx.open(old, "w") as handle:
        await handle.write(b"new")
        old.touch()
        os.setxattr(old, ACL, acl())
    assert (old.read_bytes(), metadata(old)) == (b"new", (0o660, {ACL: acl()}))


@pytest.mark.parametrize("call", ["getxattr", "setxattr", "removexattr"])
async def test_a_file_whose_acl_cannot_be_copied_becomes_private(ctx, old, monkeypatch, call):
    os.setxattr(old.parent, DEFAULT_ACL, acl(owning_group=6))
    os.setxattr(old, ACL, acl(user=0, others=4))
    refuse(monkeypatch, call, errno.EPERM)
    await ctx.write(old, b"new")
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (b"new", 0o600)


async def test_another_attribute_that_cannot_be_copied_leaves_the_mode(ctx, old, monkeypatch):
    os.setxattr(old, "user.origin", b"run 7")
    refuse(monkeypatch, "setxattr", errno.EPERM)
    await ctx.write(old, b"new")
    assert metadata(old) == (0o640, {})


async def test_no_room_for_an_attribute_leaves_the_old_file(ctx, old, temporaries, monkeypatch):
    os.setxattr(old, "user.origin", b"run 7")
    refuse(monkeypatch, "setxattr", errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        await ctx.write(old, b"new")
    assert (old.read_bytes(), os.listdir(old.parent)) == (b"old", [old.name])


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENODATA, errno.EINVAL])
async def test_a_file_system_without_attributes_keeps_the_mode(ctx, old, monkeypatch, code):
    refuse(monkeypatch, "listxattr", code)
    await ctx.write(old, b"new")
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (b"new", 0o640)


@pytest.mark.system
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
class TestAsRoot:
    async def test_the_owner_is_kept_but_not_the_old_content_s_capabilities(self, ctx, old):
        os.chown(old, OTHER_ID, OTHER_ID)
        os.setxattr(old, ACL, acl())
        os.setxattr(old, "security.capability", struct.pack("<5I", 0x0200_0001, 1 << 13, 0, 0, 0))
        await ctx.write(old, b"new")
        assert (old.stat().st_uid, old.stat().st_gid) == (OTHER_ID, OTHER_ID)
        assert metadata(old) == (0o660, {ACL: acl()})

    @pytest.mark.parametrize(
        ("before", "after"),
        [
            ((0o664, {}), (0o644, {})),
            ((0o604, {}), (0o600, {})),
            ((0o6755, {}), (0o755, {})),
            ((0o664, {ACL: acl(6, 6, others=4)}), (0o664, {ACL: acl(6, 4, others=4)})),
            ((0o664, {ACL: acl(6, 0, others=4)}), (0o660, {ACL: acl(6, 0, others=0)})),
            ((0o664, {ACL: acl(6, 4, 0, others=4)}), (0o664, {ACL: acl(6, 0, 0, others=4)})),
        ],
    )
    async def test_a_group_that_cannot_be_kept_passes_no_rights_to_the_new_one(
        self, ctx, old, monkeypatch, before, after
    ):
        os.chown(old, OTHER_ID, OTHER_ID)
        old.chmod(before[0])
        for name, value in before[1].items():
            os.setxattr(old, name, value)
        refuse(monkeypatch, "fchown", errno.EPERM)
        await ctx.write(old, b"new")
        assert metadata(old) == after
