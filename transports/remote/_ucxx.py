"""Loads UCXX, and asks UCX what that does not pass on. `ucxx._lib` is private, so it is pinned."""

import ctypes
import functools
import importlib.util
import os
import sys
import threading
from typing import Any

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio._runtime.fork import after_fork
from gpuio.transports.remote import hardware

NOT_INSTALLED = "UCXX is not installed (it comes with the extras cu12, cu13 and ucx)"
EAGER_BYTES = 4 << 10
"""UCX copies a shorter message through its first transport, whatever else it has."""

# UCX reads these as it is loaded, or as a context is made. The user's own settings come first.
ENVIRONMENT = {
    "UCX_DEBUG_SIGNO": "0",  # or it swallows SIGHUP
    "UCX_ERROR_SIGNALS": "",
    "UCX_MM_ERROR_HANDLING": "y",  # or it uses no shared memory
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # or without NVLink, CUDA IPC has only `put`
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # UCXX sets one that UCX has dropped
}
# Soft-RoCE may tell twice that a queue pair has drained, and UCX 1.22 then frees it twice. Without
# those events it frees it with the worker, which for us is just as soon.
SOFT_ROCE_ENVIRONMENT = {"UCX_IB_ASYNC_EVENTS": "n"}
# Our guarantees rest on these, so no variable overrides them.
SETTINGS = {
    # Only a receiver writes to its buffer. Else a peer that was stopped might, when it wakes.
    "PROTOS": "^rndv/put/*",
    # Longer messages wait to be received. Only those can be ended when half of one has come.
    "RNDV_THRESH": str(EAGER_BYTES),
    # Where UCX cannot make this cache it would go on without, and crash when a peer dies.
    "RCACHE_ENABLE": "yes",
}

_lock = threading.Lock()
_inherited = False


def why_missing() -> str | None:
    """Without loading it."""
    if _inherited:
        return "a forked child cannot use the UCX that its parent loaded: start it with spawn"
    return None if importlib.util.find_spec("ucxx") else NOT_INSTALLED


def library() -> Any:
    return sys.modules["ucxx._lib.libucxx"]


def array_of(exporter: object) -> Any:
    return sys.modules["ucxx._lib.arr"].Array(exporter)


def new_context(devices: str) -> Any:
    """Blocks. It opens no port."""
    if reason := why_missing():
        raise UnavailableError(reason)
    settings = SETTINGS | ({} if "UCX_NET_DEVICES" in os.environ else {"NET_DEVICES": devices})
    # Given an RDMA port (only those have a colon) and shared memory too, UCX lists both for a peer
    # on this machine, and does not tell which of them it gives the bytes to.
    if ":" in devices and not {"UCX_TLS", "UCX_SHM_DEVICES"} & os.environ.keys():
        settings["SHM_DEVICES"] = ""
    environment = ENVIRONMENT | (SOFT_ROCE_ENVIRONMENT if hardware.has_soft_roce() else {})
    with _lock:
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        try:
            lazy_import.module("ucxx._lib.arr")
            feature = library().Feature
            return library().UCXContext(settings, (feature.TAG, feature.WAKEUP))
        except Exception as error:
            raise UnavailableError(f"UCXX cannot start ({error})") from None


class _Entry(ctypes.Structure):
    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _Attributes(ctypes.Structure):
    """ucp_ep_attr_t"""

    TRANSPORTS = 1 << 3
    _fields_ = (
        ("wanted", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.POINTER(_Entry)),
        ("count", ctypes.c_uint),
        ("entry_bytes", ctypes.c_size_t),
        ("user_data", ctypes.c_void_p),
    )


def transports_of(endpoint: Any) -> list[str]:
    """UCX's names for those that it really uses. The first carries small messages."""
    entries = (_Entry * 64)()
    asked = _Attributes(_Attributes.TRANSPORTS, b"", entries, len(entries), ctypes.sizeof(_Entry))
    if _libucp().ucp_ep_query(ctypes.c_void_p(endpoint.handle), ctypes.byref(asked)) & 0xFF:
        return []
    return [entry.transport.decode() for entry in entries[: asked.count]]


@functools.cache
def _libucp() -> ctypes.CDLL:
    return ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)


def _in_child() -> None:
    global _inherited, _lock
    _inherited, _lock = "ucxx" in sys.modules, threading.Lock()


after_fork(_in_child)
