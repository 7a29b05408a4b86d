"""Read a file into a GPU buffer, and see a small urgent read overtake that large one.

Without a GPU, it reads into host memory.

    python examples/read_file.py [FILE]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpuio

SAMPLE_BYTES = 256 << 20
BLOCK_BYTES = 64 << 10


def array_module() -> Any:
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, RuntimeError) as error:
        print(f"No GPU to use ({error}): reading into host memory.")
        return np
    print(f"Reading into the memory of an {name}.")
    return cupy


async def show(ctx: gpuio.Context, path: Path, xp: Any) -> None:
    size = (await ctx.stat(path)).size
    whole, block = xp.zeros(size, np.uint8), xp.zeros(min(size, BLOCK_BYTES), np.uint8)
    # The first reads also start threads and pin staging memory, so they are not timed.
    await ctx.read(path, whole)
    await ctx.read(path, block)

    started = time.perf_counter()
    bulk = ctx.read(path, whole, priority="background")  # This starts without an await.
    await ctx.read(path, block, priority="urgent", timeout=5)
    urgent_s, moved = time.perf_counter() - started, bulk.transferred
    await bulk
    seconds = time.perf_counter() - started

    print(f"Read {size / 1e6:.0f} MB at {size / seconds / 1e9:.1f} GB/s.")
    print(f"An urgent read, sent after it, took {urgent_s * 1e3:.2f} ms.")
    print(f"By then {moved / 1e6:.0f} MB of the large one had moved.")
    print(f"Route: the {bulk.route.engine} engine, by {bulk.route.path}.")
    if bulk.route.reason:
        print(f"Why not a faster one: {bulk.route.reason}.")
    if not np.array_equal(whole if xp is np else whole.get(), np.fromfile(path, np.uint8)):
        sys.exit("The buffer differs from the file.")
    print("Every byte matches the file.")


async def main(given: list[str]) -> None:
    xp = array_module()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(given[0]) if given else Path(folder, "sample.bin")
        async with gpuio.Context() as ctx:
            if not given:
                await ctx.write(path, np.random.default_rng().bytes(SAMPLE_BYTES))
            await show(ctx, path, xp)


if __name__ == "__main__":
    try:
        gpuio.run(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(str(error))
