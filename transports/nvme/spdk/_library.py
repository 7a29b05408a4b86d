"""Loads and starts SPDK. Both affect the whole process, and neither can be undone."""

import ctypes
import importlib.util
import mmap
import os
import re
import signal
import threading
from pathlib import Path

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio._runtime.fork import after_fork

BINDING_MODULE = "gpuio.transports.nvme.spdk._binding"
MIN_HUGE_BYTES = 128 << 20
SIGACTION_BYTES = mmap.PAGESIZE  # This is more than any `struct sigaction` needs.

_lock = threading.Lock()
_started_in_pid: int | None = None
_failure: str | None = None


def is_spdk_built() -> bool:
    """Return whether gpuio was built with SPDK, without loading it."""
    return bool(importlib.util.find_spec(BINDING_MODULE))


def load_spdk() -> str:
    """Load SPDK without starting it, and return its version."""
    # Loading SPDK installs a handler for SIGBUS, under which a real SIGBUS would repeat for ever.
    # So the previous handler is put back.
    sigaction, previous = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(SIGACTION_BYTES)
    with lazy_import.importing("spdk"), _lock:
        sigaction(signal.SIGBUS, None, previous)
        try:
            return str(importlib.import_module(BINDING_MODULE).VERSION)
        except ModuleNotFoundError:
            raise UnavailableError(
                "gpuio was built without SPDK: install that, put its lib/pkgconfig in "
                "PKG_CONFIG_PATH, and install gpuio again with pip's --no-cache-dir"
            ) from None
        except ImportError as error:
            raise UnavailableError(f"SPDK cannot be loaded ({error}): install it") from None
        finally:
            sigaction(signal.SIGBUS, previous, None)


def start(for_pci: bool) -> None:
    """Start SPDK, unless that has been tried. A failure is final, and each later call raises it."""
    global _started_in_pid, _failure
    if _started_in_pid not in (None, os.getpid()):
        raise UnavailableError("SPDK was started before this process was forked: spawn it instead")
    if not _started_in_pid:
        load_spdk()
    from gpuio.transports.nvme.spdk import _binding

    with _lock:
        if not _started_in_pid:
            _started_in_pid = os.getpid()
            # Huge pages need privileges, and a fabric works without them. So for a fabric they are
            # used only by root.
            may_use_huge_pages = for_pci or not os.geteuid()
            try:
                _binding.start(may_use_huge_pages and free_huge_bytes() >= MIN_HUGE_BYTES)
            except OSError:
                _failure = "SPDK does not start: its reason is on standard error"
    if _failure:
        raise UnavailableError(_failure)


def free_huge_bytes(root: Path = Path("/")) -> int:
    """Return the bytes in free huge pages of the default size, or 0 if no hugetlbfs is mounted."""
    try:
        memory, mounts = (root / "proc/meminfo").read_text(), (root / "proc/mounts").read_bytes()
    except OSError:
        return 0
    match = re.search(r"HugePages_Free: *(\d+).*Hugepagesize: *(\d+) kB", memory, re.DOTALL)
    return int(match[1]) * int(match[2]) << 10 if match and b" hugetlbfs " in mounts else 0


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


after_fork(_reset_after_fork)
