"""Gives a replacement the owner, mode, ACL and other extended attributes of the file it replaces.

The new file starts out private, and no step lets in anybody whom the old file kept out. Where
something cannot be copied, the permissions become narrower. Everything here may block.
"""

import contextlib
import errno
import os
import stat
import struct
from typing import NamedTuple

from gpuio._base.linux import O_PATH
from gpuio.transports.local._resolve_beneath import require_regular

PRIVATE = 0o600
ACL = "system.posix_acl_access"

# These vouch for the old content, and the kernel drops or recomputes them when a file is written.
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")
# These hold ACLs and security labels.
_ACCESS_NAMESPACES = ("system.", "security.")
# These are failures of the device. Any other error means that an attribute is not ours to copy.
_DEVICE_ERRORS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ESTALE)
# File systems without extended attributes say so in any of these ways.
_NO_ATTRIBUTES = (errno.ENOTSUP, errno.ENOSYS, errno.ENODATA, errno.EINVAL)
_READ_ATTEMPTS = 3

# The kernel's form of an ACL: a version, and then entries of a tag, permissions and an id.
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_OWNING_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 0x04, 0x08, 0x10, 0x20


class Metadata(NamedTuple):
    status: os.stat_result
    attributes: dict[str, bytes | None]
    """With None for one that cannot be read."""


def read(path: str, follow_symlinks: bool) -> Metadata | None:
    """None if nothing has that name. Raises if it is no regular file."""
    attempts = 0
    while True:
        try:
            return _read(path, follow_symlinks)
        except FileNotFoundError:
            return None
        except OSError as error:
            attempts += 1
            # ESTALE means that another host has replaced the file meanwhile.
            if error.errno != errno.ESTALE or attempts == _READ_ATTEMPTS:
                raise


def copy(old: Metadata, fd: int) -> None:
    """Apply it to a file whose mode is `PRIVATE`."""
    status, attributes = old.status, dict(old.attributes)
    mode = stat.S_IMODE(status.st_mode)

    # Some file systems have no owners or modes, and a user may give a file only their own groups.
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, status.st_gid)
    keeps_group = os.fstat(fd).st_gid == status.st_gid
    if not keeps_group:
        if acl := attributes.get(ACL):
            attributes[ACL], mode = _acl_for_another_group(acl, mode)
        else:
            shared = mode >> 3 & mode & 0o7  # what both the group and all others were allowed
            mode = mode & ~0o077 | shared << 3 | shared
        mode &= ~stat.S_ISGID

    if not _copy_attributes(attributes, fd, keeps_group):
        mode &= ~0o077

    with contextlib.suppress(OSError):  # only root may give a file away
        os.fchown(fd, status.st_uid, -1)
    now = os.fstat(fd)
    if now.st_uid != status.st_uid:
        mode &= ~stat.S_ISUID
    if stat.S_IMODE(now.st_mode) != mode:
        os.fchmod(fd, mode)


def _read(path: str, follow_symlinks: bool) -> Metadata:
    # By one descriptor, so that the mode and the ACL are one file's whatever is renamed meanwhile.
    fd = os.open(path, O_PATH | (0 if follow_symlinks else os.O_NOFOLLOW))
    try:
        status, same_file = os.fstat(fd), f"/proc/self/fd/{fd}"
        require_regular(status.st_mode)
        names = [name for name in _names(same_file) if name not in _OF_THE_CONTENT]
        return Metadata(status, {name: _value(same_file, name) for name in names})
    finally:
        os.close(fd)


def _copy_attributes(attributes: dict[str, bytes | None], fd: int, keeps_group: bool) -> bool:
    """Says whether the file has the old one's access controls. If not, it is still private."""
    # The folder's default ACL gave the new file one, which the old file's mode would bring to life.
    is_protected = ACL not in _names(fd) or _set(fd, ACL, None)
    # Setting an ACL opens the file to others, so the "system." namespace comes last.
    for name in sorted(attributes, key=lambda name: name.startswith("system.")):
        is_acl, value = name.startswith("system."), attributes[name]
        if is_acl and not is_protected:
            break
        # An ACL of another kind, such as NFSv4's, may grant rights to whichever group owns it.
        is_safe = keeps_group or not is_acl or name == ACL
        is_copied = value is not None and is_safe and _set(fd, name, value)
        if not is_copied and name.startswith(_ACCESS_NAMESPACES):
            is_protected = False
    return is_protected


def _acl_for_another_group(acl: bytes, mode: int) -> tuple[bytes, int]:
    """The ACL and the mode for a file that has to change its group.

    The old group's members become others, so others get no more than that group did. The new
    group's members were others or in a named group, so it gets no more than any of those did.
    """
    entries = list(_ACL_ENTRY.iter_unpack(acl[_ACL_HEADER_BYTES:]))
    narrowed = {_OWNING_GROUP: 0o7, _OTHERS: 0o7}
    for tag, allowed, _ in entries:
        if tag in (_OWNING_GROUP, _NAMED_GROUP, _OTHERS):
            narrowed[_OWNING_GROUP] &= allowed
        if tag in (_OWNING_GROUP, _MASK, _OTHERS):
            narrowed[_OTHERS] &= allowed
    packed = [
        _ACL_ENTRY.pack(tag, narrowed.get(tag, allowed), who) for tag, allowed, who in entries
    ]
    return acl[:_ACL_HEADER_BYTES] + b"".join(packed), mode & ~0o007 | narrowed[_OTHERS]


def _names(file: str | int) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError as error:
        if error.errno not in _NO_ATTRIBUTES:
            raise
        return []


def _value(file: str | int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in _DEVICE_ERRORS:
            raise
        return None


def _set(fd: int, name: str, value: bytes | None) -> bool:
    """None removes the attribute. Says whether the file is now as asked."""
    try:
        if value is None:
            os.removexattr(fd, name)
        else:
            os.setxattr(fd, name, value)
    except OSError as error:
        if error.errno in _DEVICE_ERRORS:
            raise
        # A security module often refuses to set a label, but has given the file that very one.
        return value is not None and _value(fd, name) == value
    return True
