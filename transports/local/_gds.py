"""Finds out whether GPUDirect Storage (GDS) really works. Everything here may block.

It proves little that cuFile loads. KvikIO and cuFile each have a compatibility mode in which they
silently copy through the host, and cuFile may refuse a file only at its first IO.

A *refusal* here is the text that says why GDS cannot be used. It becomes the reason of a route.
"""

import ctypes
import functools
import os
import threading
import time
from pathlib import Path
from typing import Any

from gpuio.transports.local import _gds_mounts
from gpuio.transports.local._cufile_json import (
    cufile_json_path,
    is_cufile_switch_on,
    read_cufile_json,
)
from gpuio.transports.local._kvikio import kvikio_error_text, load_kvikio
from gpuio.transports.posix import MountTable

NVIDIA_FS = Path("/proc/driver/nvidia-fs")
REFUSAL_TTL_S = 10.0

# These are bits of cuFile's driver properties, with their names in cufile.h.
_P2P_FEATURE = 1 << 4  # CU_FILE_P2P_SUPPORTED, among the feature flags
_NVME_P2P_STATUS = 1 << 11  # CU_FILE_NVME_P2P_SUPPORTED, among the status flags
_POSIX_IO_CONTROL = 1 << 2  # CU_FILE_POSIX_IO_MODE, among the control flags
_FIRST_VERSION_WITH_P2P_FEATURE = 1160  # cuFile 1.16 deprecates the status flag in its favour.

_OPAQUE_FD = 1  # CU_FILE_HANDLE_TYPE_OPAQUE_FD


class GdsSupport:
    """What one context has found out about GDS on this machine."""

    def __init__(self) -> None:
        self.kvikio: Any = None
        """The KvikIO module, once `ensure_kvikio` has imported it."""
        self.refusal: str | None = None
        """The result of `check`. It is also None before the first check."""
        self._is_checked = False
        self._lock = threading.Lock()
        self._mounts = MountTable()

    def ensure_kvikio(self) -> Any:
        self.kvikio = self.kvikio or load_kvikio()
        return self.kvikio

    def check(self) -> str | None:
        """Return why no file on this machine can use GDS, or None. This is found out only once."""
        with self._lock:
            if not self._is_checked:
                self.refusal, self._is_checked = _machine_refusal(), True
        return self.refusal

    def mount_refusal(self, point: str) -> str | None:
        """Return why no file under this mount point can use GDS, or None."""
        with self._lock:
            self._mounts.refresh(0)
            mount = self._mounts.mount_of(point)
        obstacle = _gds_mounts.gds_obstacle(mount.fs_type, mount.options) if mount else None
        return _no_gds(obstacle.what) if obstacle else None


class MountGdsStatus:
    """What one context has found out about GDS on one mount."""

    def __init__(self) -> None:
        self.is_proven = False
        """Whether a probe has read a block from this mount into GPU memory."""
        self._refusal, self._refused_at = "", -REFUSAL_TTL_S

    def refusal(self) -> str | None:
        """Return the last refusal, if it is recent. It expires because its cause may pass."""
        return self._refusal if time.monotonic() - self._refused_at < REFUSAL_TTL_S else None

    def refuse(self, reason: str) -> str:
        """Record a refusal, and return it."""
        self.is_proven, self._refusal, self._refused_at = False, reason, time.monotonic()
        return reason


class _CuFileError(ctypes.Structure):
    """CUfileError_t."""

    _fields_ = (("code", ctypes.c_int), ("cuda", ctypes.c_int))


class _CuFileProperties(ctypes.Structure):
    """The start of CUfileDrvProps_t, with room for the rest. The version is that of nvidia-fs."""

    _fields_ = (
        ("major", ctypes.c_uint),
        ("minor", ctypes.c_uint),
        ("poll_bytes", ctypes.c_size_t),
        ("direct_io_bytes", ctypes.c_size_t),
        ("status_flags", ctypes.c_uint),
        ("control_flags", ctypes.c_uint),
        ("feature_flags", ctypes.c_uint),
        ("rest", ctypes.c_char * 1024),
    )


class _CuFileDescriptor(ctypes.Structure):
    """CUfileDescr_t."""

    _fields_ = (("kind", ctypes.c_int), ("fd", ctypes.c_long), ("operations", ctypes.c_void_p))


def _machine_refusal() -> str | None:
    """Check the machine. The cheap checks go first, and load no library."""
    settings = read_cufile_json(cufile_json_path())
    if not NVIDIA_FS.exists() and not is_cufile_switch_on(settings, "use_pci_p2pdma"):
        return _no_gds("nvidia-fs is not loaded, and PCI P2P DMA is not enabled")
    if is_cufile_switch_on(settings, "force_compat_mode"):
        return _no_gds("cuFile is in compatibility mode")
    try:
        if load_kvikio().defaults.is_compat_mode_preferred():
            return _no_gds("KvikIO is in compatibility mode")
        cufile, properties = _cufile(), _CuFileProperties()
    except (ImportError, OSError, ValueError) as error:  # A bad KVIKIO_ variable is a ValueError.
        return _no_gds(kvikio_error_text(error))
    code = cufile.cuFileDriverOpen().code
    if code := code or cufile.cuFileDriverGetProperties(ctypes.byref(properties)).code:
        return _no_gds(f"cuFile's driver does not open (error {code})")
    if properties.control_flags & _POSIX_IO_CONTROL:
        return _no_gds("cuFile is in its POSIX IO mode")
    if not (properties.major or properties.minor or _has_p2p_dma(properties)):
        return _no_gds("cuFile finds neither nvidia-fs nor PCI P2P DMA")
    return None


def _has_p2p_dma(properties: _CuFileProperties) -> bool:
    version = ctypes.c_int()
    if get_version := getattr(_cufile(), "cuFileGetVersion", None):  # It is new in cuFile 1.8.
        get_version.restype = _CuFileError
        get_version(ctypes.byref(version))
    if version.value >= _FIRST_VERSION_WITH_P2P_FEATURE:
        return bool(properties.feature_flags & _P2P_FEATURE)
    return bool(properties.status_flags & _NVME_P2P_STATUS)


def registration_refusal(fd: int) -> str | None:
    """Return why cuFile does not register the file, or None. KvikIO would hide the answer."""
    try:
        direct_fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT | os.O_CLOEXEC)
    except OSError as error:
        return _no_gds(f"O_DIRECT is refused ({error.strerror})")
    try:
        cufile, handle = _cufile(), ctypes.c_void_p()
        descriptor = _CuFileDescriptor(_OPAQUE_FD, direct_fd)
        if code := cufile.cuFileHandleRegister(ctypes.byref(handle), ctypes.byref(descriptor)).code:
            return _no_gds(f"cuFile refuses to register the file (error {code})")
        cufile.cuFileHandleDeregister(handle)
        return None
    finally:
        os.close(direct_fd)


def failure_reason(error: Exception) -> str:
    return _no_gds(f"cuFile failed ({kvikio_error_text(error)})")


def _no_gds(why: str) -> str:
    return f"no GPUDirect Storage: {why}"


@functools.cache
def _cufile() -> ctypes.CDLL:
    cufile = ctypes.CDLL("libcufile.so.0")  # This finds the copy that KvikIO has loaded.
    for name in ("cuFileDriverOpen", "cuFileDriverGetProperties", "cuFileHandleRegister"):
        getattr(cufile, name).restype = _CuFileError
    return cufile
