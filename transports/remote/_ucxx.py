"""Loads and configures UCXX, and queries UCX directly for what UCXX does not report.

This uses `ucxx._lib`, which is private. So CI runs on the oldest and the newest version that are
known to work, and any version is checked as it is loaded.
"""

import ctypes
import functools
import importlib.util
import operator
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
"""UCX copies a shorter message through its first transport, whatever others it has."""

OLDEST_UCXX, OLDEST_UCX = (0, 45), (1, 18)
"""The tests of the buffer guarantee have run on no older ones. Before 1.16, UCX ignores PROTOS."""
HOW_TO_GET_A_VERSION = "install UCXX 0.45 to 0.52 (RAPIDS 25.08 to 26.10), on UCX 1.18 or later"
# gpuio uses these names of `ucxx._lib.libucxx`, each with the members that follow it.
NEEDED_NAMES = {
    "Feature": ("TAG", "WAKEUP"),
    "UCXAddress": ("create_from_buffer",),
    "UCXContext": ("cuda_support", "info"),
    "UCXEndpoint": ("close_blocking", "handle", "tag_recv", "tag_send"),
    "UCXRequest": ("completed", "status"),
    "UCXWorker": (
        *("address", "arm", "create_endpoint_from_worker_address", "epoll_file_descriptor"),
        *("init_blocking_progress_mode", "progress", "tag_probe", "tag_recv"),
    ),
    "UCXXTag": ("value",),
    "UCXXTagMask": ("value",),
}

# UCX reads these as it is loaded, or as a context is made. The user's own settings come first.
UCX_DEFAULTS = {
    "UCX_DEBUG_SIGNO": "0",  # Otherwise UCX swallows SIGHUP.
    "UCX_ERROR_SIGNALS": "",
    "UCX_MM_ERROR_HANDLING": "y",  # Otherwise UCX uses no shared memory.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # Otherwise CUDA IPC has only `put` without NVLink.
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # UCXX sets a variable that UCX has dropped.
}
# Soft-RoCE may report twice that a queue pair has drained, and UCX 1.22 then frees it twice.
# Without those events UCX frees it with the worker, which for us is just as soon.
UCX_SOFT_ROCE_DEFAULTS = {"UCX_IB_ASYNC_EVENTS": "n"}
# The buffer guarantee depends on these, so no environment variable overrides them.
UCX_FORCED_SETTINGS = {
    # Only a receiver may write to its buffer. With `put`, a frozen peer could write later.
    "PROTOS": "^rndv/put/*",
    # Longer messages wait for their receive (rendezvous). Only those can be aborted half way.
    "RNDV_THRESH": str(EAGER_BYTES),
    # If UCX could not make this cache, it would go on without, and crash when a peer dies.
    "RCACHE_ENABLE": "yes",
}

_lock = threading.Lock()
_inherited = False


def why_missing() -> str | None:
    """Return why UCX cannot be used, or None. This does not load it."""
    if _inherited:
        return "a forked child cannot use the UCX that its parent loaded: start it with spawn"
    return None if importlib.util.find_spec("ucxx") else NOT_INSTALLED


def library() -> Any:
    return sys.modules["ucxx._lib.libucxx"]


def array_of(exporter: object) -> Any:
    return sys.modules["ucxx._lib.arr"].Array(exporter)


def new_context(devices: str) -> Any:
    """Load UCXX, and return a context that uses these devices. This blocks, and opens no port."""
    if reason := why_missing():
        raise UnavailableError(reason)
    settings = UCX_FORCED_SETTINGS | (
        {} if "UCX_NET_DEVICES" in os.environ else {"NET_DEVICES": devices}
    )
    # With both an RDMA port (only those have a colon) and shared memory, UCX lists both for a peer
    # on this machine, and does not report which one carries the bytes.
    if ":" in devices and not {"UCX_TLS", "UCX_SHM_DEVICES"} & os.environ.keys():
        settings["SHM_DEVICES"] = ""
    environment = UCX_DEFAULTS | (UCX_SOFT_ROCE_DEFAULTS if hardware.has_soft_roce() else {})
    with _lock:
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        try:
            with lazy_import.importing("ucxx"):
                _load_libucs()
                lazy_import.module("ucxx._lib.arr")
            _check_versions()
            feature = library().Feature
            return library().UCXContext(settings, (feature.TAG, feature.WAKEUP))
        except Exception as error:
            raise UnavailableError(f"UCXX cannot start ({error})") from None


def _check_versions() -> None:
    """Raise an ImportError if the UCXX or the UCX that is loaded lacks what gpuio needs."""
    version = sys.modules["ucxx"].__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_UCXX:
        raise ImportError(f"its version {version} is too old: {HOW_TO_GET_A_VERSION}")
    for name in (f"{owner}.{each}" for owner, members in NEEDED_NAMES.items() for each in members):
        try:
            operator.attrgetter(name)(library())
        except AttributeError:
            why = f"its version {version} has no {name}: {HOW_TO_GET_A_VERSION}"
            raise ImportError(why) from None
    if (ucx := library().get_ucx_version()) < OLDEST_UCX:
        raise ImportError(f"UCX {ucx[0]}.{ucx[1]} is too old: {HOW_TO_GET_A_VERSION}")


def _load_libucs() -> None:
    """Load, without the GIL, the libucs that importing UCXX would load with it.

    That library can take a third of a second to start. This makes the same choice as the wheel
    `libucx` does. Without UCXX's wheels it does nothing, since the linker might choose another.
    """
    if "ucxx" in sys.modules:
        return
    specs = [importlib.util.find_spec(name) for name in ("libucx", "libucxx", "librmm")]
    if not all(specs) or not (origin := specs[0] and specs[0].origin):
        return
    paths = [os.path.join(os.path.dirname(origin), "lib", "libucs.so")]
    if os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false").lower() != "false":
        paths.insert(0, "libucs.so")
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    for path in paths:
        if dlopen(os.fsencode(path), os.RTLD_NOW):
            return


class _UcpTransportEntry(ctypes.Structure):
    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _UcpEndpointAttributes(ctypes.Structure):
    """UCX's `ucp_ep_attr_t`."""

    TRANSPORTS = 1 << 3
    _fields_ = (
        ("wanted", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.POINTER(_UcpTransportEntry)),
        ("count", ctypes.c_uint),
        ("entry_bytes", ctypes.c_size_t),
        ("user_data", ctypes.c_void_p),
    )


def transports_of(endpoint: Any) -> list[str]:
    """Return the names of an endpoint's transports. The first carries short messages."""
    entries = (_UcpTransportEntry * 64)()
    query = _UcpEndpointAttributes(
        _UcpEndpointAttributes.TRANSPORTS,
        b"",
        entries,
        len(entries),
        ctypes.sizeof(_UcpTransportEntry),
    )
    if _libucp().ucp_ep_query(ctypes.c_void_p(endpoint.handle), ctypes.byref(query)) & 0xFF:
        return []
    return [entry.transport.decode() for entry in entries[: query.count]]


@functools.cache
def _libucp() -> ctypes.CDLL:
    return ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)


def _reset_after_fork() -> None:
    global _inherited, _lock
    _inherited, _lock = "ucxx" in sys.modules, threading.Lock()


after_fork(_reset_after_fork)
