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

PRIVATE_MODE = 0o600
ACL_XATTR = "system.posix_acl_access"

# These vouch for the old content, and the kernel drops or recomputes them when a file is written.
_CONTENT_ATTRIBUTES = ("security.capability", "security.ima", "security.evm")
# These hold ACLs and security labels.
_ACCESS_NAMESPACES = ("system.", "security.")
# These are failures of the device. Any other error means that an attribute is not ours to copy.
_DEVICE_ERRORS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ESTALE)
# File systems without extended attributes say so in any of these ways.
_NO_XATTR_ERRORS = (errno.ENOTSUP, errno.ENOSYS, errno.ENODATA, errno.EINVAL)
_READ_ATTEMPTS = 3

# The kernel stores an ACL as a version, and then entries of a tag, permissions and an id.
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_OWNING_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 0x04, 0x08, 0x10, 0x20


class FileMetadata(NamedTuple):
    """What a replacement copies from the old file."""

    status: os.stat_result
    attributes: dict[str, bytes | None]
    """The extended attributes. The value of one that cannot be read is None."""


def read(path: str, follow_symlinks: bool) -> FileMetadata | None:
    """Return a file's metadata, or None if it does not exist. Raise if it is not a regular file."""
    attempts = 0
    while True:
        try:
            return _read_once(path, follow_symlinks)
        except FileNotFoundError:
            return None
        except OSError as error:
            attempts += 1
            # ESTALE means that another host has replaced the file meanwhile.
            if error.errno != errno.ESTALE or attempts == _READ_ATTEMPTS:
                raise


def copy(old: FileMetadata, fd: int) -> None:
    """Apply the old file's metadata to a new file, whose mode must be `PRIVATE_MODE`."""
    status, attributes = old.status, dict(old.attributes)
    mode = stat.S_IMODE(status.st_mode)

    # Some file systems have no owners or modes, and a user may give a file only their own groups.
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, status.st_gid)
    keeps_group = os.fstat(fd).st_gid == status.st_gid
    if not keeps_group:
        if acl := attributes.get(ACL_XATTR):
            attributes[ACL_XATTR], mode = _acl_for_another_group(acl, mode)
        else:
            shared = mode >> 3 & mode & 0o7  # Both the group and others had these rights.
            mode = mode & ~0o077 | shared << 3 | shared
        mode &= ~stat.S_ISGID

    if not _copy_attributes(attributes, fd, keeps_group):
        mode &= ~0o077

    with contextlib.suppress(OSError):  # Only root may give a file away.
        os.fchown(fd, status.st_uid, -1)
    new_status = os.fstat(fd)
    if new_status.st_uid != status.st_uid:
        mode &= ~stat.S_ISUID
    if stat.S_IMODE(new_status.st_mode) != mode:
        os.fchmod(fd, mode)


def _read_once(path: str, follow_symlinks: bool) -> FileMetadata:
    # One descriptor ensures that the mode and the ACL are the same file's, despite any rename.
    fd = os.open(path, O_PATH | (0 if follow_symlinks else os.O_NOFOLLOW))
    try:
        status, fd_path = os.fstat(fd), f"/proc/self/fd/{fd}"
        require_regular(status.st_mode)
        names = [name for name in _list_xattrs(fd_path) if name not in _CONTENT_ATTRIBUTES]
        return FileMetadata(status, {name: _get_xattr(fd_path, name) for name in names})
    finally:
        os.close(fd)


def _copy_attributes(attributes: dict[str, bytes | None], fd: int, keeps_group: bool) -> bool:
    """Return whether the file got the old one's access controls. If not, it is still private."""
    # The new file may have inherited the folder's default ACL. That is removed first, because it
    # would take effect once the file had the old file's mode.
    is_protected = ACL_XATTR not in _list_xattrs(fd) or _set_xattr(fd, ACL_XATTR, None)
    # Setting an ACL opens the file to others, so the "system." namespace comes last.
    for name in sorted(attributes, key=lambda name: name.startswith("system.")):
        is_acl, value = name.startswith("system."), attributes[name]
        if is_acl and not is_protected:
            break
        # An ACL of another kind, such as NFSv4's, may grant rights to whichever group owns it.
        is_safe = keeps_group or not is_acl or name == ACL_XATTR
        is_copied = value is not None and is_safe and _set_xattr(fd, name, value)
        if not is_copied and name.startswith(_ACCESS_NAMESPACES):
            is_protected = False
    return is_protected


def _acl_for_another_group(acl: bytes, mode: int) -> tuple[bytes, int]:
    """Return the ACL and the mode for a file that cannot keep its group.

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


def _list_xattrs(file: str | int) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError as error:
        if error.errno not in _NO_XATTR_ERRORS:
            raise
        return []


def _get_xattr(file: str | int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in _DEVICE_ERRORS:
            raise
        return None


def _set_xattr(fd: int, name: str, value: bytes | None) -> bool:
    """Set an attribute, or remove it if the value is None. Return whether that has worked."""
    try:
        if value is None:
            os.removexattr(fd, name)
        else:
            os.setxattr(fd, name, value)
    except OSError as error:
        if error.errno in _DEVICE_ERRORS:
            raise
        # A security module often refuses to set a label, but has given the file that very one.
        return value is not None and _get_xattr(fd, name) == value
    return True
