"""Fixtures that run a test with its results on the host, or on the GPU."""

import collections
import dataclasses
import importlib.util
import sys
import types

import numpy as np
import pytest

import gpuio
from tests import gpu


class _Block:
    """An allocation. As in a framework's pool, the next one of its size reuses its memory."""

    spare = None

    def __init__(self, nbytes):
        self._spare = self.spare[nbytes]
        self._array = self._spare.pop() if self._spare else gpu.GpuArray(np.zeros(nbytes, np.uint8))
        self.ptr = self._array.base

    def __del__(self):
        self._spare.append(self._array)


class _Cupy(types.ModuleType):
    """The part of CuPy that gpuio needs to allocate a result on the stand-in driver."""

    class ndarray:
        def __new__(cls, shape, dtype, memory):
            address, _, owner, device = memory
            array = object.__new__(gpu.GpuArray)
            vars(array).update(device=device, root=owner, base=address, keys=(), stream=None)
            array.model = np.empty(shape, dtype)
            return array

    def __init__(self):
        super().__init__("cupy")
        default = types.SimpleNamespace(ptr=0)
        runtime = types.SimpleNamespace(getDevice=lambda: None, is_hip=False)
        self.cuda = types.SimpleNamespace(
            runtime=runtime,
            alloc=_Block,
            UnownedMemory=lambda *given: given,
            MemoryPointer=lambda memory, _: memory,
            Device=gpu.on_device,
            get_current_stream=lambda _: default,
        )

    def empty(self, shape, dtype):
        content = np.full(int(np.prod(shape)) * dtype.itemsize, 0xEE, np.uint8).view(dtype)
        array = gpu.GpuArray(content, gpu.current_device())
        array.model = array.model.reshape(shape)
        return array


@dataclasses.dataclass
class Side:
    """The host side or the GPU side. It makes contexts and arrays there, and reads results back."""

    device: str

    def context(self, **options):
        return gpuio.Context(device=self.device, **options)

    def put(self, array):
        return np.array(array) if self.device == "cpu" else gpu.GpuArray(array)

    def get(self, result):
        assert isinstance(result, np.ndarray | np.generic) == (self.device == "cpu")
        return result if self.device == "cpu" else result.get()


@pytest.fixture
def on_gpu(monkeypatch):
    if not gpu.IS_REAL:
        monkeypatch.setitem(sys.modules, "cupy", _Cupy())
        monkeypatch.setattr(_Block, "spare", collections.defaultdict(list))
    elif not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")
    return Side("cuda:0")


@pytest.fixture(params=["host", "gpu"])
def side(request):
    """Run the test once for each side."""
    return Side("cpu") if request.param == "host" else request.getfixturevalue("on_gpu")
