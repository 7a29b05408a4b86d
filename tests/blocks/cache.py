"""A small paged cache whose blocks can be told from their keys."""

import hashlib
from pathlib import Path

import numpy as np

from gpuio.blocks import _journal
from gpuio.blocks._format import BlockFormat
from tests import gpu
from tests.support import MiB

WIDTHS = 300, 1024, 20


def content_of(key, nbytes):
    return np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(nbytes), np.uint8)


class Cache:
    """Its layers are on the host, or with `on_gpu` on the GPU."""

    def __init__(self, rows=64, widths=WIDTHS, on_gpu=False):
        self.widths, self._on_gpu = widths, on_gpu
        self.layers = [np.zeros((rows, width), np.uint8) for width in widths]
        if on_gpu:
            self.layers = [gpu.GpuArray(layer) for layer in self.layers]
        self.slot_bytes = BlockFormat("", self.layers).slot_bytes

    def open(self, ctx, tiers, namespace="model", **options):
        """Open a store whose capacities are given in blocks."""
        capacities = {source: self.capacity(source, count) for source, count in tiers.items()}
        return ctx.block_store(capacities, self.layers, namespace=namespace, **options)

    def capacity(self, source, blocks):
        nbytes = blocks * self.slot_bytes
        if isinstance(source, Path) or source.startswith("nvme://"):
            while _journal.slots_within(nbytes, self.slot_bytes) < blocks:
                nbytes += 4096
        return nbytes

    def fill(self, keys, rows=None):
        """Give rows the blocks of these keys. Return the keys and the rows, as a put takes them."""
        keys = list(keys)
        rows = range(len(keys)) if rows is None else rows
        blocks = np.array([content_of(key, sum(self.widths)) for key in keys], np.uint8)
        parts = np.split(blocks.reshape(-1, sum(self.widths)), np.cumsum(self.widths)[:-1], axis=1)
        for layer, part in zip(self.layers, parts, strict=True):
            content = layer.get() if self._on_gpu else layer
            content[list(rows)] = part
            if self._on_gpu:
                with gpu.Stream() as stream:
                    stream.upload(layer, content)
        return keys, rows

    def has(self, keys, rows=None):
        """Look only at these rows, since requests may be using the others."""
        keys = list(keys)
        rows = list(range(len(keys)) if rows is None else rows)
        layers = [layer.get() if self._on_gpu else layer for layer in self.layers]
        pairs = zip(keys, np.hstack([layer[rows] for layer in layers]), strict=True)
        return all((block == content_of(key, sum(self.widths))).all() for key, block in pairs)

    async def put(self, store, keys, **options):
        return await store.put(*self.fill(keys), **options)

    async def get(self, store, keys, **options):
        """Get blocks into rows that held others, check those that arrive, and return the count."""
        keys = list(keys)
        _, rows = self.fill([None] * len(keys), range(len(keys))[::-1])
        count = await (getting := store.get(keys, rows, **options))
        places = np.flatnonzero(getting.restored)
        assert len(places) == count and self.has(
            [keys[i] for i in places], [rows[i] for i in places]
        )
        return count


def file_of(folder, name):
    (path,) = Path(folder).glob(f"blocks-v1-*/{name}")
    return path


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def stored_bytes(folder):
    """Return the bytes of a folder's slots, put together as the format says."""
    files = [file_of(folder, f"blocks.{number}").read_bytes() for number in range(8)]
    starts = range(0, len(files[0]), MiB)
    return b"".join(file[start : start + MiB] for start in starts for file in files)


def flip_stored(folder, offset):
    stripe, within = divmod(offset, MiB)
    flip(file_of(folder, f"blocks.{stripe % 8}"), stripe // 8 * MiB + within)


def counters(store, key):
    return [tier[key] for tier in store.stats().values()]
