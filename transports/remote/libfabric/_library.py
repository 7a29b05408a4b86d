"""Loads the binding, and with it libfabric, which takes its settings from the environment.

Every function here may block.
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
from gpuio.transports.remote import hardware, wire
from gpuio.transports.remote._libfabric_build import NO_BINDING, binding_path
from gpuio.transports.remote.endpoint import BackendMissingError

if TYPE_CHECKING:
    from gpuio.transports.remote.libfabric import _binding

RXM_ON_TCP = "tcp;ofi_rxm"
"""The tcp provider of a libfabric before 1.18."""

# The user's own settings come before these.
FI_DEFAULTS = {
    # Otherwise the PSM libraries, which libfabric links to, take over SIGINT, SIGTERM and SIGSEGV.
    "IPATH_NO_BACKTRACE": "1",
    "HFI_NO_BACKTRACE": "1",
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",  # The shm provider takes over those signals too.
    "FI_EFA_FORK_SAFE": "1",  # Otherwise EFA aborts a process that forks, before Linux 5.13.
    # This is the default on verbs. With tcp's default, an endpoint would take 50 MB more.
    "FI_OFI_RXM_MSG_RX_SIZE": "128",
}
# Soft-RoCE cannot make a queue that is large enough for the default of 256 peers.
FI_SOFT_ROCE_DEFAULTS = {"FI_UNIVERSE_SIZE": "4"}
# The buffer guarantee depends on these, so no environment variable overrides them.
FI_FORCED_SETTINGS = {
    # The verbs provider's cache leaves a buffer open to the peer's writes after its request.
    "FI_MR_CACHE_MAX_COUNT": "0",
    # The monitor would patch the C library's mmap, although there is no cache.
    "FI_MR_CACHE_MONITOR": "disabled",
    "FI_OFI_RXM_USE_RNDV_WRITE": "0",  # Only a receiver may write to its buffer.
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
    with _lock, _temporary_environment(SETTINGS_BY_PROVIDER.get(provider, {})):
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
    if not (path := binding_path()):
        raise BackendMissingError(NO_BINDING)
    with _lock, lazy_import.importing("libfabric"):
        if _is_loaded:
            return
        defaults = FI_DEFAULTS | (FI_SOFT_ROCE_DEFAULTS if hardware.has_soft_roce() else {})
        unset = {name: value for name, value in defaults.items() if name not in os.environ}
        with _temporary_environment(unset | FI_FORCED_SETTINGS):
            # An import would hold the GIL, and libpsm2 sleeps for 0.2 s as it loads.
            ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_NOW)
            try:
                from gpuio.transports.remote.libfabric import _binding
            except ImportError as error:
                why = (
                    f"libfabric cannot be loaded ({error}): install it (libfabric1 on Debian, "
                    "libfabric on Red Hat), or add your cluster's own to LD_LIBRARY_PATH"
                )
                raise BackendMissingError(why) from None
            # This call makes libfabric read the variables.
            _binding.providers("tcp", "127.0.0.1", False, False)
        _is_loaded = True


@contextlib.contextmanager
def _temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a block.

    They are restored because the application's child processes may have other uses for libfabric.
    `os.environ` is left alone because another thread may be copying it.
    """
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


def _reset_after_fork() -> None:
    global _is_inherited
    _is_inherited = _is_loaded or _lock.locked()


after_fork(_reset_after_fork)
