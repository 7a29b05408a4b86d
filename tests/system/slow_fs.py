"""A FUSE file system of one file, "x", that stops answering while a flag file exists.

python slow_fs.py MOUNT CONTENT FLAGS. A file FLAGS/<call> makes that call hang. Reads return
at most 5000 bytes, and a read of the last byte fails.
"""

import errno
import stat
import sys
import time
from pathlib import Path

import mfusepy

mount, content, flags = sys.argv[1], Path(sys.argv[2]).read_bytes(), Path(sys.argv[3])


class Slow(mfusepy.Operations):
    use_ns = True

    def _hold(self, call):
        while (flags / call).exists():
            (flags / "held").touch()
            time.sleep(0.005)

    def getattr(self, path, fh=None):
        if path == "/":
            return {"st_mode": stat.S_IFDIR | 0o755}
        self._hold("getattr")
        if path != "/x":
            raise mfusepy.FuseOSError(errno.ENOENT)
        return {"st_mode": stat.S_IFREG | 0o644, "st_size": len(content)}

    def open(self, path, flags):
        self._hold("open")
        return 0

    def flush(self, path, fh):
        self._hold("flush")
        return 0

    def read(self, path, size, offset, fh):
        self._hold("read")
        if offset == len(content) - 1:
            raise mfusepy.FuseOSError(errno.EIO)
        return content[offset : offset + min(size, 5000)]


mfusepy.FUSE(Slow(), mount, foreground=True, direct_io=True, attr_timeout=0, entry_timeout=0)
