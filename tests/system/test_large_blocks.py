"""Direct and buffered writes on a real XFS whose blocks are larger than a page."""

import asyncio
import itertools
import subprocess

import numpy as np
import pytest

from tests.support import KiB, MiB, evict, noise, same
from tests.system.conftest import system

pytestmark = pytest.mark.system

ROUNDS = 12


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xfs")
    image, point = folder / "image", folder / "mount"
    point.mkdir()
    system("truncate", "--size=320M", image)
    system("mkfs.xfs", "-q", "-b", f"size={64 * KiB}", image)
    system("mount", "-o", "loop", image, point)  # This needs Linux 6.12.
    yield point
    subprocess.run(["umount", "--lazy", point], check=True)
    image.unlink()


async def test_concurrent_unaligned_writes_all_reach_the_disk(way, xfs, tmp_path):
    path, random = xfs / tmp_path.name, np.random.default_rng(0)
    async with way.context(threads=8) as ctx:
        for seed in range(ROUNDS):
            path.write_bytes(bytes(2 * MiB))
            evict(path)
            data = noise(2 * MiB, seed)
            cuts = [0, *np.unique(random.integers(1, data.size, 60)).tolist(), data.size]
            buffer = way.put(data)
            async with ctx.open(way.uri(path), "r+") as file:
                await asyncio.gather(
                    *(file.write(buffer[a:b], a) for a, b in itertools.pairwise(cuts))
                )
            evict(path)  # Its fsync gives EIO if a direct write met a dirty block in the cache.
            assert same(path.read_bytes(), data)
