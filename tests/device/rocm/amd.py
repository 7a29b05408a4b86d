"""Arrays and streams that call the stand-in for HIP directly. GPUIO_TEST_HIP sets its version."""

import contextlib
import ctypes
import functools
import os
import weakref
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from gpuio.device import _dlpack
from tests import fakes, gpu

MEMCPY_DEFAULT = 4
DL_ROCM, DL_ROCM_HOST = 10, 11


@functools.cache
def controls():
    return fakes.load_hip(int(os.environ.get("GPUIO_TEST_HIP", 6)))


def call(name, *arguments):
    status = getattr(controls().library, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def current_device():
    call("hipGetDevice", byref(device := ctypes.c_int()))
    return device.value


@contextlib.contextmanager
def on_device(device):
    before = current_device()
    call("hipSetDevice", device)
    try:
        yield
    finally:
        call("hipSetDevice", before)


def allocate(owner, function, device, nbytes, *flags):
    with on_device(device):
        call(function, byref(address := c_void_p()), c_size_t(max(nbytes, 1)), *flags)
    weakref.finalize(owner, call, "hipFree", address).atexit = False
    return address.value


class AmdArray(gpu.GpuArray):
    """An array on an AMD GPU. Like those of ROCm's libraries, it has `__cuda_array_interface__`."""

    def __init__(self, content, device=0):
        content = np.ascontiguousarray(content)
        self.base = allocate(self, "hipMalloc", device, content.nbytes)
        self.device, self.root, self.keys, self.stream = device, None, (), None
        self.model = np.empty_like(content)
        with Stream(device) as stream:
            stream.upload(self, content)

    def copy(self):
        return None if self.keys else AmdArray(self.get(), self.device)

    def get(self):
        host = np.empty_like(self.model)
        with Stream(self.device) as stream:
            stream.download(host, self)
        return self._view_of(host)


class ManagedArray:
    def __init__(self, content):
        address = allocate(self, "hipMallocManaged", 0, content.nbytes, 1)
        self.host = np.frombuffer((ctypes.c_char * content.nbytes).from_address(address), np.uint8)
        self.host[:] = content
        self.__cuda_array_interface__ = self.host.__array_interface__


def pinned(content):
    array = np.array(content)
    address = c_void_p(array.ctypes.data)
    call("hipHostRegister", address, c_size_t(array.nbytes), 0)
    weakref.finalize(array, call, "hipHostUnregister", address).atexit = False
    return array


class _ArrayWithOwner(np.ndarray):
    """A NumPy array that takes attributes, so that its capsule can keep an AmdArray alive."""


class OnlyDLPack:
    """Wraps an AmdArray or a pinned array, and offers only DLPack and slicing."""

    def __init__(self, held):
        self.held = held

    def __getitem__(self, key):
        return OnlyDLPack(self.held[key])

    def __len__(self):
        return len(self.held)

    def __dlpack_device__(self):
        return (DL_ROCM, self.held.device) if isinstance(self.held, AmdArray) else (DL_ROCM_HOST, 0)

    def __dlpack__(self, stream):
        if not isinstance(self.held, AmdArray):
            assert stream is None
            return self.held.__dlpack__()
        assert stream not in (1, 2), "DLPack forbids these on ROCm"
        layout = self.held._view_of(self.held.model).view(_ArrayWithOwner)
        layout.kept, capsule = self.held, layout.__dlpack__()
        tensor = _dlpack.DLTensor.from_address(_dlpack.capsule_pointer(capsule, b"dltensor"))
        tensor.data += self.held.base - self.held.model.ctypes.data
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


def fetch(buffer):
    return gpu.fetch(buffer.held if isinstance(buffer, OnlyDLPack) else buffer)


class Stream(gpu.Stream):
    def __enter__(self):
        self._stack.enter_context(on_device(self.device_id))
        if not self._default:
            call("hipStreamCreateWithPriority", byref(self.handle), 1, 0)
            self._stack.callback(call, "hipStreamDestroy", self.handle)
        gpu.libc.sem_init(self._semaphore, 0, 0)
        return self

    def __exit__(self, *_):
        with self._stack:
            self.release()
            call("hipStreamSynchronize", self.handle)

    def hold(self):
        call("hipLaunchHostFunc", self.handle, gpu.libc.sem_wait, self._semaphore)

    def upload(self, array, content):
        self._kept.append(content)
        self._copy(array.base, content.ctypes.data, content.nbytes)

    def download(self, host, array):
        self._copy(host.ctypes.data, array.base, host.nbytes)

    def _copy(self, to, origin, nbytes):
        ends = c_void_p(to), c_void_p(origin)
        call("hipMemcpyAsync", *ends, c_size_t(nbytes), MEMCPY_DEFAULT, self.handle)


class Event:
    def __init__(self):
        self.handle = c_void_p()
        call("hipEventCreateWithFlags", byref(self.handle), 2)

    def record(self, stream):
        call("hipEventRecord", self.handle, stream.handle)
