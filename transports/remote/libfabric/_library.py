"""Loads the shim, and with it libfabric, which takes its settings from the environment.

Everything here may block.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio._runtime.fork import after_fork
from gpuio.transports.remote import backends, hardware, wire
from gpuio.transports.remote.endpoint import BackendMissingError

if TYPE_CHECKING:
    from gpuio.transports.remote.libfabric import _binding

RXM_ON_TCP = "tcp;ofi_rxm"
"""The tcp provider of a libfabric before 1.18."""

# The user's own settings come before these.
DEFAULTS = {
    # Or the PSM libraries that libfabric links to take SIGINT, SIGTERM and SIGSEGV as they load.
    "IPATH_NO_BACKTRACE": "1",
    "HFI_NO_BACKTRACE": "1",
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",  # the shm provider takes them too
    "FI_EFA_FORK_SAFE": "1",  # or before Linux 5.13, EFA aborts a process that forks
    "FI_OFI_RXM_MSG_RX_SIZE": "128",  # as on verbs; on tcp an endpoint would take 50 MB more
}
SOFT_ROCE_DEFAULTS = {"FI_UNIVERSE_SIZE": "4"}  # it cannot make a queue for the usual 256 peers
# Our guarantees rest on these, so no variable overrides them.
SETTINGS = {
    # The verbs provider's cache leaves a buffer open to the peer's writes after its request.
    "FI_MR_CACHE_MAX_COUNT": "0",
    "FI_MR_CACHE_MONITOR": "disabled",  # which would patch the C library's mmap, for no cache
    "FI_OFI_RXM_USE_RNDV_WRITE": "0",  # only a receiver writes to its buffer
}
# These are read as an endpoint opens. Without them a receiver fetches a large message by RMA, under
# a key that anyone could guess, and before 1.18 it crashes if it is closed meanwhile.
SETTINGS_BY_PROVIDER = {
    RXM_ON_TCP: {
        "FI_OFI_RXM_EAGER_LIMIT": str(wire.FABRIC_MESSAGE_BYTES),
        "FI_OFI_RXM_ENABLE_DYN_RBUF": "1",
        "FI_OFI_RXM_ENABLE_DIRECT_SEND": "1",
    }
}

_lock = threading.Lock()
_is_loaded = _is_inherited = False


def providers(provider: str, node: str | None, registers: bool, for_gpu: bool) -> list[str]:
    _load()
    return _binding.providers(provider, node, registers, for_gpu)


def new_endpoint(
    provider: str, node: str | None, registers: bool, for_gpu: bool
) -> "_binding.Endpoint":
    _load()
    with _lock, _environment(SETTINGS_BY_PROVIDER.get(provider, {})):
        return _binding.Endpoint(provider, node, registers, for_gpu)


def version() -> str:
    _load()
    return _binding.version()


def _load() -> None:
    global _is_loaded, _binding
    if _is_inherited:
        raise UnavailableError(
            "a forked child cannot use the libfabric that its parent loaded: start it with spawn"
        )
    if not (path := backends.shim_path()):
        raise BackendMissingError(backends.NO_SHIM)
    with _lock, lazy_import.importing("libfabric"):
        if _is_loaded:
            return
        defaults = DEFAULTS | (SOFT_ROCE_DEFAULTS if hardware.has_soft_roce() else {})
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        with _environment(unset | SETTINGS):
            # An import would hold the GIL, and libpsm2 sleeps for 0.2 s as it loads.
            ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_NOW)
            try:
                from gpuio.transports.remote.libfabric import _binding
            except ImportError as error:
                why = f"libfabric cannot be loaded ({error}): {backends.HOW_TO_INSTALL}"
                raise BackendMissingError(why) from None
            _binding.providers("tcp", "127.0.0.1", False, False)  # the first call reads them
        _is_loaded = True


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Not for good, since the application's children may have other uses for libfabric; and not in
    `os.environ`, which another thread may be copying."""
    for name, value in variables.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def _in_child() -> None:
    global _is_inherited
    _is_inherited = _is_loaded or _lock.locked()


after_fork(_in_child)
