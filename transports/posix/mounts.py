"""The mount table. Reading it asks no file system anything, so it cannot hang."""

import errno
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from gpuio.transports.engine import _engine
from gpuio.transports.posix.devices import is_device_name

FRESH_S = 1.0
LOCAL_KINDS = _engine.local_file_systems()

_DEVICE_PATH = re.compile(r"/dev/([^/]+)(/.*)", re.DOTALL)


class Mount(NamedTuple):
    point: str
    number: str
    """The device, as "major:minor"."""
    root: str
    """The folder of the file system that is mounted there."""
    kind: str
    source: str
    options: tuple[str, ...]
    """The file system's."""


class Mounts:
    def __init__(self, root: Path = Path("/")) -> None:
        self.version = 0
        """Grows when the table changes."""
        self._root = root
        self._text = b""
        self._by_point: dict[str, Mount] = {}
        self._read_at = -FRESH_S

    def point_of(self, path: str) -> str:
        """Where the mount that holds a path is mounted, if no symlink leads elsewhere."""
        self.refresh(FRESH_S)
        while path and path not in self._by_point:
            path = path.rpartition("/")[0]
        return path or "/"

    def holding(self, path: str) -> Mount | None:
        point = self.point_of(path)
        return self._by_point.get(point)

    def is_local(self, point: str) -> bool:
        """Whether a mount answers without asking a daemon or a server."""
        mount = self._by_point.get(point)
        return mount is not None and mount.kind in LOCAL_KINDS

    def through_device(self, path: str) -> str:
        """Turn /dev/nvme0n1/x into x under that device's mount. Other paths stay as they are."""
        match = _DEVICE_PATH.fullmatch(path)
        if not match or not is_device_name(match[1], self._root):
            return path  # /dev/shm, say
        name, rest = match.groups()
        mounts = self.on_device(re.sub("^ng", "nvme", name))
        if not mounts:
            raise OSError(errno.ENOENT, f"Neither /dev/{name} nor a partition of it is mounted")
        # A container sees folders of its host's disk at several places.
        whole = [mount for mount in mounts if mount.root == "/"]
        if len({mount.number for mount in mounts}) > 1 or (not whole and len(mounts) > 1):
            places = ", ".join(f"{mount.source} on {mount.point}" for mount in mounts)
            raise OSError(errno.EINVAL, f"/dev/{name} has several mounts ({places}): name one")
        return (whole or mounts)[0].point.rstrip("/") + rest

    def on_device(self, name: str) -> list[Mount]:
        """Those of /dev/NAME and of its partitions."""
        self.refresh(0)
        block = self._root / "sys/class/block" / name
        numbers = {file.read_text().strip() for file in [*block.glob("dev"), *block.glob("*/dev")]}
        own_name = re.compile(
            f"/dev/{re.escape(name)}" + (r"(p\d+)?" if name[-1].isdigit() else r"\d*")
        )
        return [
            mount
            for mount in self._by_point.values()
            if mount.number in numbers or own_name.fullmatch(mount.source)
        ]

    def refresh(self, unless_within_s: float) -> None:
        now = time.monotonic()
        if now - self._read_at < unless_within_s:
            return
        self._read_at = now
        try:
            text = (self._root / "proc/self/mountinfo").read_bytes()
        except OSError:  # no /proc, or no descriptor to spare: the last table will do
            return
        if text != self._text:
            mounts = map(_parse, text.rstrip(b"\n").split(b"\n"))
            self._by_point = {mount.point: mount for mount in mounts}
            self._text = text
            self.version += 1


def _parse(line: bytes) -> Mount:
    fields = [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), field))
        for field in line.split(b" ")
    ]
    kind, source, options = fields[fields.index("-", 6) + 1 :][:3]
    return Mount(fields[4], fields[2], fields[3], kind, source, tuple(options.split(",")))
