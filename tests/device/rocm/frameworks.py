"""Stand-ins for the parts of the ROCm builds of CuPy and PyTorch that gpuio uses.

Like the real ones, they call AMD's GPUs "cuda" and number them from 0. A test sets `streams`, which
holds the current stream of each GPU.
"""

import types
from types import SimpleNamespace

import numpy as np

from tests.device.rocm import amd
from tests.device.rocm.amd import AmdArray


def _uninitialised(shape, dtype):
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xEE, np.uint8).view(dtype)


class Cupy(types.ModuleType):
    class ndarray:
        def __new__(cls, shape, dtype, memory):
            address, _, owner, device = memory
            array = object.__new__(AmdArray)
            vars(array).update(device=device, root=owner, base=address, keys=(), stream=None)
            array.model = np.empty(shape, dtype)
            return array

    def __init__(self):
        super().__init__("cupy")
        self.streams = [0, 0]
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(is_hip=True, getDevice=amd.current_device),
            alloc=lambda nbytes: SimpleNamespace(
                held=(x := self.empty(nbytes, np.uint8)), ptr=x.base
            ),
            UnownedMemory=lambda *given: given,
            MemoryPointer=lambda memory, _: memory,
            Device=amd.on_device,
            get_current_stream=lambda index: SimpleNamespace(ptr=self.streams[index]),
        )

    def empty(self, shape, dtype):
        array = AmdArray(_uninitialised(shape, dtype), amd.current_device())
        array.model = array.model.reshape(shape)
        return array


class _Dtype(str):
    __module__ = "torch"

    def __str__(self):
        return f"torch.{super().__str__()}"


class Tensor(AmdArray):
    __module__ = "torch"
    is_cuda, is_cpu, layout = True, False, "torch.strided"
    is_nested = False
    is_conj = is_neg = is_contiguous = staticmethod(lambda: False)
    is_inference = staticmethod(lambda: True)  # Then gpuio does not call autograd.

    def detach(self):
        return self

    @property
    def nbytes(self):
        return self._view_of(self.model).nbytes

    @property
    def shape(self):
        return self.__cuda_array_interface__["shape"]

    def data_ptr(self):
        return self.__cuda_array_interface__["data"][0]

    def element_size(self):
        return self.model.itemsize

    def stride(self):
        return [step // self.model.itemsize for step in self._view_of(self.model).strides]

    def untyped_storage(self):
        nbytes, device = self.model.nbytes, SimpleNamespace(type="cuda")
        return SimpleNamespace(
            held=self, device=device, data_ptr=lambda: self.base, nbytes=lambda: nbytes
        )


class Torch(types.ModuleType):
    dtype, float32 = _Dtype, _Dtype("float32")

    def __init__(self):
        super().__init__("torch")
        self.streams = [0, 0]
        self.version = SimpleNamespace(hip="6.2.41133", cuda=None)
        self._C = SimpleNamespace(_cuda_getCurrentRawStream=self.streams.__getitem__)
        self.cuda = SimpleNamespace(
            Stream=lambda index, priority: SimpleNamespace(cuda_stream=0),
            is_available=lambda: True,
            is_initialized=lambda: True,
            current_device=amd.current_device,
            current_stream=lambda index: SimpleNamespace(cuda_stream=self.streams[index]),
        )

    def empty(self, shape, dtype, device):
        kind, index = device.split(":")
        assert kind == "cuda"
        return Tensor(_uninitialised(shape, dtype[:]).reshape(shape), int(index))

    def stream_like(self, stream):
        """Return a `torch.cuda.Stream` for one of the tests' streams."""
        kind = type("Stream", (SimpleNamespace,), {"__module__": "torch.cuda.streams"})
        return kind(cuda_stream=stream.handle.value, device=SimpleNamespace(index=stream.device_id))
