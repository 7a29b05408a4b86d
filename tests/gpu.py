"""GPU arrays and streams for tests, which call the real driver or the stand-in directly."""

import collections
import contextlib
import ctypes
import os
import weakref
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

from tests import fakes

libc = ctypes.CDLL(None)


def _real_driver():
    with contextlib.suppress(OSError):
        if not os.environ.get("GPUIO_TEST_STANDIN") and IS_PRESENT:
            return ctypes.CDLL("libcuda.so.1")


IS_PRESENT = os.path.exists("/dev/nvidiactl")
driver = _real_driver()
IS_REAL = driver is not None
cuda_controls, cufile_controls = (None, None) if IS_REAL else fakes.load()
driver = driver or cuda_controls.library


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


@contextlib.contextmanager
def on_device(device):
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(context))


def _free(function, address, device):
    with on_device(device):
        getattr(driver, function)(address)


_being_copied = collections.deque(maxlen=100)
"""This keeps recent copies' arrays alive, as the stand-in's free waits for no copy."""


class GpuArray:
    """A GPU array with `__cuda_array_interface__`. Indexing gives views, by NumPy's rules."""

    def __init__(self, content, device=0):
        content = np.ascontiguousarray(content)
        address = c_void_p()
        with on_device(device):
            call("cuMemAlloc_v2", byref(address), c_size_t(max(content.nbytes, 1)))
        weakref.finalize(self, _free, "cuMemFree_v2", address, device).atexit = False
        self.device, self.root, self.base, self.keys = device, None, address.value, ()
        self.model = np.empty_like(content)  # Only its layout is used.
        self.stream = None
        with Stream(device) as stream:
            stream.upload(self, content)

    def __getitem__(self, key):
        view = object.__new__(type(self))
        vars(view).update(vars(self), root=self.root or self, keys=(*self.keys, key))
        return view

    def __len__(self):
        return len(self._view_of(self.model))

    def __bool__(self):
        return True

    @property
    def __cuda_array_interface__(self):
        interface = self._view_of(self.model).__array_interface__
        address = self.base + interface["data"][0] - self.model.ctypes.data
        return {**interface, "data": (address, False), "stream": self.stream}

    def copy(self):
        """Queue a copy on the array's stream, and return it. For a view, return None."""
        if self.keys:
            return None
        twin = GpuArray(self.model, self.device)
        twin.stream = self.stream
        _being_copied.append((self, twin))
        with on_device(self.device):
            addresses = c_void_p(twin.base), c_void_p(self.base)
            call("cuMemcpyAsync", *addresses, c_size_t(self.model.nbytes), c_void_p(self.stream))
        return twin

    def get(self):
        """Return the content as a new stream sees it now, without waiting for any other stream."""
        host = np.empty_like(self.model)
        if host.nbytes:
            with Stream(self.device) as stream:
                to, source = c_void_p(host.ctypes.data), c_void_p(self.base)
                call("cuMemcpyDtoHAsync_v2", to, source, c_size_t(host.nbytes), stream.handle)
        return self._view_of(host)

    def _view_of(self, array):
        for key in self.keys:
            array = array[key]
        return array


class ManagedArray:
    def __init__(self, content):
        address = c_void_p()
        with on_device(0):
            call("cuMemAllocManaged", byref(address), c_size_t(content.nbytes), 1)
        weakref.finalize(self, _free, "cuMemFree_v2", address, 0).atexit = False
        memory = (ctypes.c_char * content.nbytes).from_address(address.value)
        self.host = np.frombuffer(memory, np.uint8)
        self.host[:] = content
        self.__cuda_array_interface__ = self.host.__array_interface__


def pinned_untouched(nbytes):
    address = c_void_p()
    with on_device(0):
        call("cuMemHostAlloc", byref(address), c_size_t(max(nbytes, 1)), 0)
    memory = (ctypes.c_char * nbytes).from_address(address.value)
    weakref.finalize(memory, _free, "cuMemFreeHost", address, 0).atexit = False
    return np.frombuffer(memory, np.uint8)


def pinned(content):
    array = pinned_untouched(content.nbytes).view(content.dtype).reshape(content.shape)
    array[...] = content
    return array


class Stream:
    """A stream for a `with` block. Leaving the block releases a hold, and waits for the work."""

    def __init__(self, device=0, default=False):
        self.device_id, self.handle, self._default = device, c_void_p(), default
        self._semaphore = ctypes.create_string_buffer(64)
        self._kept = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.enter_context(on_device(self.device_id))
        if not self._default:
            call("cuStreamCreate", byref(self.handle), 1)
            self._stack.callback(call, "cuStreamDestroy_v2", self.handle)
        libc.sem_init(self._semaphore, 0, 0)
        return self

    def __exit__(self, *_):
        with self._stack:
            self.release()
            call("cuStreamSynchronize", self.handle)

    def hold(self):
        """Make later work on the stream wait until `release` is called."""
        call("cuLaunchHostFunc", self.handle, libc.sem_wait, self._semaphore)

    def release(self):
        libc.sem_post(self._semaphore)

    def upload(self, array, content):
        self._kept.append(content)
        if content.nbytes:
            to, source = c_void_p(array.base), c_void_p(content.ctypes.data)
            call("cuMemcpyHtoDAsync_v2", to, source, c_size_t(content.nbytes), self.handle)

    def download(self, host, array):
        to, source = c_void_p(host.ctypes.data), c_void_p(array.base)
        call("cuMemcpyDtoHAsync_v2", to, source, c_size_t(host.nbytes), self.handle)


class Event:
    def __init__(self):
        self.handle = c_void_p()
        call("cuEventCreate", byref(self.handle), 2)

    def record(self, stream):
        call("cuEventRecord", self.handle, stream.handle)


def fetch(buffer):
    """Return a buffer's content on the host."""
    return buffer.get() if isinstance(buffer, GpuArray) else np.asarray(buffer)


def current_device():
    device = ctypes.c_int()
    return None if driver.cuCtxGetDevice(byref(device)) else device.value


def framework_on_a_real_gpu(name):
    """Import a framework, or skip the test if it or a real GPU is missing."""
    if not IS_REAL:
        pytest.skip("needs a GPU")
    return pytest.importorskip(name)
