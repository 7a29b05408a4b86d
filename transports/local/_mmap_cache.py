"""Keeps a file's mapping for a moment after its close, for the next request that names the file.

The native engine maps a file to gather many small pieces from it, and filling that mapping's page
tables takes a third of the gather's time. A mapping holds its file, so none is kept for long: a
deleted file's space must come back, and its disk must be able to unmount.
"""

import threading

from gpuio.transports import Errands, identity_of
from gpuio.transports.engine import _engine

SWEEP_INTERVAL_S = 0.5
MAX_YOUNG_MAPPINGS = 16


class MmapCache:
    """One mount's closed files that are still mapped, in two generations.

    Each sweep unmaps the old generation, and the young one becomes the old.
    """

    def __init__(self, threads: Errands) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._young: dict[int, _engine.NativeFile] = {}  # The keys are the files' identities.
        self._old: dict[int, _engine.NativeFile] = {}
        self._is_sweeping = False

    def keep(self, native: _engine.NativeFile) -> None:
        """Take over a file whose descriptors are closed, and unmap it later."""
        identity = identity_of(native.device, native.inode)
        with self._lock:
            has_room = len(self._young) < MAX_YOUNG_MAPPINGS
            is_kept = has_room and self._young.setdefault(identity, native) is native
            was_sweeping, self._is_sweeping = self._is_sweeping, True
        if not is_kept:
            self._threads.run(native.close)
        if not was_sweeping:
            self._threads.run(self._sweep_until_empty)

    def restore(self, native: _engine.NativeFile) -> None:
        """Give a file that was just opened its earlier mapping, if it has not changed since."""
        if not self._is_sweeping:  # Then the cache is empty.
            return
        identity = identity_of(native.device, native.inode)
        with self._lock:
            for generation in (self._young, self._old):
                if identity in generation and native.take_mapping(generation[identity]):
                    del generation[identity]

    def close(self) -> None:
        self._closing.set()
        while self._sweep():
            pass

    def _sweep_until_empty(self) -> None:
        while not self._closing.wait(SWEEP_INTERVAL_S) and self._sweep():
            pass

    def _sweep(self) -> bool:
        """Unmap the old generation, and return whether any mappings are left."""
        with self._lock:
            expired, self._old, self._young = self._old, self._young, {}
            are_any_left = self._is_sweeping = bool(self._old)
        for native in expired.values():
            native.close()
        return are_any_left
