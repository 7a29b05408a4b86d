"""Loading and starting SPDK, which is for the whole process and cannot be undone."""

import ctypes
import importlib
import mmap
import os
import re
import signal
import threading
from pathlib import Path

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import

MIN_HUGE_BYTES = 128 << 20
SIGACTION_BYTES = mmap.PAGESIZE

_lock = threading.Lock()
_started_in: int | None = None
_failure: str | None = None


def load() -> str:
    """Gives SPDK's version."""
    # As it is loaded it takes SIGBUS, and with its handler a real one would repeat for ever.
    sigaction, before = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(SIGACTION_BYTES)
    with lazy_import.importing("spdk"), _lock:
        sigaction(signal.SIGBUS, None, before)
        try:
            return str(importlib.import_module("gpuio.transports.nvme.spdk._binding").VERSION)
        except ModuleNotFoundError:
            raise UnavailableError(
                "gpuio was built without SPDK: install that, put its lib/pkgconfig in "
                "PKG_CONFIG_PATH, and install gpuio again with pip's --no-cache-dir"
            ) from None
        except ImportError as error:
            raise UnavailableError(f"SPDK cannot be loaded ({error}): install it") from None
        finally:
            sigaction(signal.SIGBUS, before, None)


def start(for_pci: bool) -> None:
    global _started_in, _failure
    if _started_in not in (None, os.getpid()):
        raise UnavailableError("SPDK was started before this process was forked: spawn it instead")
    if not _started_in:
        load()
    from gpuio.transports.nvme.spdk import _binding

    with _lock:
        if not _started_in:
            _started_in = os.getpid()
            try:  # huge pages take privileges that fabrics otherwise do not
                _binding.start(
                    free_huge_bytes() >= MIN_HUGE_BYTES and (for_pci or not os.geteuid())
                )
            except OSError:
                _failure = "SPDK does not start: its reason is on standard error"
    if _failure:
        raise UnavailableError(_failure)


def free_huge_bytes(root: Path = Path("/")) -> int:
    """Those of the default size, if they are mounted."""
    try:
        memory, mounts = (root / "proc/meminfo").read_text(), (root / "proc/mounts").read_bytes()
    except OSError:
        return 0
    found = re.search(r"HugePages_Free: *(\d+).*Hugepagesize: *(\d+) kB", memory, re.DOTALL)
    return int(found[1]) * int(found[2]) << 10 if found and b" hugetlbfs " in mounts else 0
