import dataclasses

import numpy as np
import pytest

import gpuio
import gpuio.testing
from tests.support import MiB, noise


@pytest.fixture
def table(tmp_path):
    """4,096 rows of 512 bytes, and their .npy file."""
    rows = np.arange(4096 * 128, dtype=np.float32).reshape(4096, 128)
    np.save(tmp_path / "table.npy", rows)
    return rows, tmp_path / "table.npy"


@dataclasses.dataclass
class Disk:
    """A simulated file of 512-byte rows, and what has been read of it."""

    sim: gpuio.testing.Simulator
    rows: np.ndarray
    path: str = "/data/rows"

    def open(self, ctx, **options):
        return ctx.array(self.path, self.rows.shape, **options)

    def reads(self):
        return [record for record in self.sim.requests if record.verb == "read"]

    def bytes_read(self):
        return sum(record.transferred for record in self.reads())


@pytest.fixture
def disk(sim):
    sim.put(Disk.path, rows := noise(16 * MiB).reshape(-1, 512))
    return Disk(sim, rows)
