import dataclasses
from pathlib import Path

import numpy as np
import pytest

import gpuio
from tests import gpu, kernels
from tests.support import KiB, MiB, noise

PAGE = 4096
SOURCE = Path(__file__).with_name("kernels.cu").read_text()
GRID = (2000, 256) if gpu.IS_REAL else (7, 72)
"""It has more blocks than can run at once. With the stand-in driver, its last warp is short."""
SMALL = 128 * KiB
"""The `cache_bytes` of a view with 24 frames, or with 16 to 24 if it is writable."""


@dataclasses.dataclass
class Kernels:
    launch: object
    kept: list = dataclasses.field(default_factory=list)

    def __call__(self, name, *arguments, grid=GRID, stream=None):
        """Launch a kernel, with NumPy arrays copied to the GPU. Return its last argument."""
        arguments = [gpu.GpuArray(x) if type(x) is np.ndarray else x for x in arguments]
        self.kept.append(arguments)
        self.launch(name, *grid, *arguments, stream=stream)
        return arguments[-1]

    def gather(self, view, ids, dtype=np.uint32, **options):
        """Return an array on the GPU, which holds these elements once the kernel has ended."""
        ids, size = np.asarray(ids, np.int64), np.dtype(dtype).itemsize
        out = np.full(ids.size * size, 0xEE, np.uint8).view(dtype)
        return self(f"gather_{size}", view, ids, ids.size, out, **options)

    def scatter(self, view, ids, values, **options):
        ids = np.asarray(ids, np.int64)
        self(f"scatter_{values.itemsize}", view, ids, ids.size, values, **options)

    def wait(self):
        """Block this thread until the kernels end, as an application's synchronize would."""
        with gpu.Stream(default=True):
            pass


@pytest.fixture
def run(on_gpu):
    yield (runner := Kernels(kernels.compiled(SOURCE)))
    runner.wait()


@pytest.fixture
def blocking(on_gpu):
    with gpuio.Context(blocking=True, cache_bytes="8MiB") as ctx:
        yield ctx


@pytest.fixture
def words(tmp_path):
    """256 pages and a bit of uint32, and their .npy file."""
    np.save(tmp_path / "words.npy", words := noise(MiB + 100).view(np.uint32))
    return words.copy(), tmp_path / "words.npy"


def some(count, among, seed=0):
    return np.random.default_rng(seed).choice(among, count, replace=False)


def faults_of(ctx):
    return ctx.stats()["cache"]["faults"]
