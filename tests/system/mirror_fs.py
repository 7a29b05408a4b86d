"""A FUSE file system that mirrors a folder. It has no O_TMPFILE, hard links or extended attributes.

python mirror_fs.py MOUNT FOLDER
"""

import os
import sys

import mfusepy

mount, folder = sys.argv[1:]


class Mirror(mfusepy.Operations):
    use_ns = True

    def getattr(self, path, fh=None):
        found = os.lstat(folder + path)
        return {name: getattr(found, name) for name in ("st_mode", "st_size", "st_nlink")}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(folder + path)]

    def create(self, path, mode, *_):
        return os.open(folder + path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    def open(self, path, flags):
        return os.open(folder + path, flags)

    def release(self, path, fh):
        os.close(fh)
        return 0

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def chmod(self, path, mode):
        os.chmod(folder + path, mode)
        return 0

    def rename(self, old, new):
        os.rename(folder + old, folder + new)
        return 0

    def unlink(self, path):
        os.unlink(folder + path)
        return 0


mfusepy.FUSE(Mirror(), mount, foreground=True, attr_timeout=0, entry_timeout=0)
