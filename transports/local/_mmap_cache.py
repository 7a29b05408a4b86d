"""Keeps a gather's mapping of a file for a moment, for the next request that names that file.

Filling a mapping's page tables costs a gather a third of its time. A mapping holds its file, so
none is kept for long: a deleted file's space must come back, and its disk must unmount.
"""

import threading

from gpuio.transports import Errands, identity_of
from gpuio.transports.engine import _engine

KEEP_S = 0.5
MAX_KEPT = 16


class Mappings:
    def __init__(self, errands: Errands) -> None:
        self._errands = errands
        self._lock = threading.Lock()
        self._closing = threading.Event()
        # Closed files, by identity. At each sweep the old are unmapped, and the young become old.
        self._young: dict[int, _engine.File] = {}
        self._old: dict[int, _engine.File] = {}
        self._sweeping = False

    def keep(self, raw: _engine.File) -> None:
        """Take over a file whose descriptors are closed."""
        identity = identity_of(raw.device, raw.inode)
        with self._lock:
            kept = len(self._young) < MAX_KEPT and self._young.setdefault(identity, raw) is raw
            idle, self._sweeping = not self._sweeping, True
        if not kept:
            self._errands.run(raw.close)
        if idle:
            self._errands.run(self._sweep)

    def lend(self, raw: _engine.File) -> None:
        """Give a file that was just opened its earlier mapping, if it has not changed since."""
        if not self._sweeping:
            return
        identity = identity_of(raw.device, raw.inode)
        with self._lock:
            for kept in (self._young, self._old):
                if identity in kept and raw.take_mapping(kept[identity]):
                    del kept[identity]

    def close(self) -> None:
        self._closing.set()
        while self._unmap_old():
            pass

    def _sweep(self) -> None:
        while not self._closing.wait(KEEP_S) and self._unmap_old():
            pass

    def _unmap_old(self) -> bool:
        """Says whether any are left."""
        with self._lock:
            expired, self._old, self._young = self._old, self._young, {}
            left = self._sweeping = bool(self._old)
        for raw in expired.values():
            raw.close()
        return left
