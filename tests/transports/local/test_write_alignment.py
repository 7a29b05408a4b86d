"""Where a write is split into direct and buffered IO, on a file system that claims large blocks."""

import pytest

from tests.support import KiB, MiB, noise, run_python, same
from tests.transports.local.preloading import preloading

BLOCK = 64 * KiB
WRITES = [
    (5000, 3 * BLOCK),  # Both ends are partial blocks.
    (5 * BLOCK + 4 * KiB, 8 * KiB),  # These are whole pages within one block.
    (7 * BLOCK - 4 * KiB, 8 * KiB),  # These are whole pages in two blocks.
    (9 * BLOCK, 2 * BLOCK),  # These are whole blocks.
]
PARTIAL_BLOCKS = [
    (5000, BLOCK - 5000),
    (3 * BLOCK, 5000),
    (5 * BLOCK + 4 * KiB, 8 * KiB),
    (7 * BLOCK - 4 * KiB, 4 * KiB),
    (7 * BLOCK, 4 * KiB),
]
PROGRAM = f"""
    import sys, gpuio
    from tests.gpu import GpuArray
    from tests.support import noise

    path, engine = sys.argv[1:]
    data = noise({MiB})
    with gpuio.Context(engine=engine) as ctx:
        for buffer in (data, GpuArray(data)):
            for offset, nbytes in {WRITES}:
                ctx.write("nvme://" + path, buffer[offset : offset + nbytes], offset)
"""


@pytest.mark.parametrize("engine", ["native", "kvikio"])
def test_exactly_the_partial_blocks_of_a_write_go_through_the_page_cache(tmp_path, engine):
    path, environment = tmp_path / "x", preloading("large_blocks", tmp_path)
    path.write_bytes(expected := bytearray(MiB))

    said = run_python(PROGRAM, path, engine, KVIKIO_COMPAT_MODE="ON", **environment)

    buffered = [tuple(map(int, line.split())) for line in said.splitlines()]
    assert sorted(buffered) == sorted(2 * PARTIAL_BLOCKS)  # The host and the GPU each write once.
    for offset, nbytes in WRITES:
        expected[offset : offset + nbytes] = noise(MiB)[offset : offset + nbytes].tobytes()
    assert same(path.read_bytes(), expected)
