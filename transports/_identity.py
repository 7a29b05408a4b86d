"""Helpers that compute `File.identity` and `File.name_identity`."""

import functools
import hashlib
import os


def identity_of(device: int, inode: int) -> int:
    """Return the `File.identity` of a file with this `st_dev` and `st_ino`.

    An inode number is unique only on its own device. The two do not fit side by side in the 64
    bits that a server sends, so the device is hashed, by a large odd multiplier, into an offset
    for its inode numbers. Files on one device never share an identity, and those on two devices
    do so only by a chance of one in 2**64.
    """
    return (device * 0x9E3779B97F4A7C15 + inode) & 0xFFFF_FFFF_FFFF_FFFF


def name_identity_of(*parts: object) -> bytes:
    """Return a `File.name_identity` for the name that these numbers and strings describe.

    The result is the same in every process on this machine, so it also matches what a server on
    this machine sends. On another machine it differs.
    """
    return hashlib.blake2b(ascii((_boot_id(), *parts)).encode(), digest_size=16).digest()


@functools.cache
def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:  # Some sandboxes hide that file.
        return os.uname().nodename
