"""Calls gpuio.h through ctypes. In this process, libgpuio joins the interpreter of the tests."""

import ctypes
import os
from ctypes import byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p

import numpy as np

from gpuio import capi
from tests.gpu import GpuArray

DURABLE, PARTIAL, IDLE, WRITABLE, UNCHECKED = 1, 2, 4, 8, 16
NORMAL, URGENT, BACKGROUND = range(3)
RETURN_INT64 = {"read", "write", "size", "stats", "wait", "wait_for"}

Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_void_p)


class SizedStruct(ctypes.Structure):
    def __init__(self, **fields):
        super().__init__(**{"size": ctypes.sizeof(self), **fields})


class Config(SizedStruct):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_char_p) for name in ("engine", "device", "token")),
        *((name, c_size_t) for name in ("staging_bytes", "cache_bytes", "threads")),
        ("stall_timeout", c_double),
        ("python", c_char_p),
        ("trusted_network", c_size_t),
    )


class Options(SizedStruct):
    _fields_ = (
        ("size", c_size_t),
        ("priority", c_int),
        ("flags", c_uint),
        ("deadline", c_double),
        ("stream", c_void_p),
        ("callback", Callback),
        ("user_data", c_void_p),
    )


class Route(SizedStruct):
    _fields_ = (
        ("size", c_size_t),
        *((name, ctypes.c_char * 32) for name in ("transport", "engine", "path")),
        ("reason", ctypes.c_char * 1024),
    )


class Library:
    """`library.read(...)` is `gpuio_read(...)`."""

    def __init__(self, kind=ctypes.CDLL):
        self._library = kind(str(capi.LIBRARY))
        self._library.gpuio_last_error.restype = c_char_p
        self._library.gpuio_time.restype = c_double
        for name in RETURN_INT64:
            getattr(self._library, f"gpuio_{name}").restype = c_int64

    def __getattr__(self, name):
        function = getattr(self._library, f"gpuio_{name}")
        return lambda *arguments: function(*map(_for_c, arguments))

    @property
    def error_message(self):
        return os.fsdecode(self.last_error())

    def make(self, name, *arguments):
        """Call a function that creates something, and return the handle. It must succeed."""
        handle = c_void_p()
        arguments = (byref(handle), *arguments) if name == "init" else (*arguments, byref(handle))
        assert getattr(self, name)(*arguments) == 0, self.error_message
        return handle


def _for_c(value):
    if isinstance(value, str | os.PathLike):
        return os.fsencode(value)
    if isinstance(value, np.ndarray):
        return c_void_p(value.ctypes.data)
    if isinstance(value, GpuArray):
        return c_void_p(value.__cuda_array_interface__["data"][0])
    if isinstance(value, ctypes.Structure):
        return byref(value)
    if isinstance(value, float):
        return c_double(value)
    return ctypes.c_uint64(value) if isinstance(value, int) else value
