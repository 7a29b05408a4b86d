"""Three pipelines at once, each of which reads a file, runs a kernel on it, and writes the result.

They share one context: the interactive one is served first, and the others take what is left.
Without a GPU, the kernels are NumPy's.

    python examples/pipelines.py
"""

import asyncio
import collections
import tempfile
import time
from pathlib import Path

import numpy as np

import gpuio

SAMPLES = 1 << 24  # 64 MiB of float32 in each file
PIPELINES = {
    "urgent": lambda x: x * 2,
    "normal": lambda x: abs(x),
    "background": lambda x: x.clip(-1, 1),
}
MAX_PENDING_WRITES = 2


async def run(ctx: gpuio.Context, source: Path, priority: str) -> None:
    started, writes = time.perf_counter(), collections.deque[gpuio.Request[int]]()
    # The output file appears only once it is whole.
    async with ctx.open(source.with_suffix(".out"), "w") as out:
        async for chunk in ctx.stream(source, chunk_bytes="8MiB", priority=priority):
            result = PIPELINES[priority](chunk.data.view(np.float32))
            # The write waits for the kernel that makes `result`.
            writes.append(out.write(result, chunk.offset, priority=priority))
            if len(writes) > MAX_PENDING_WRITES:
                await writes.popleft()
    print(f"{priority:>10}: done in {time.perf_counter() - started:.2f} s")


async def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    signals = {name: random.standard_normal(SAMPLES, np.float32) for name in PIPELINES}
    async with gpuio.Context() as ctx:
        for name, signal in signals.items():
            await ctx.write(folder / f"{name}.in", signal)
        async with asyncio.TaskGroup() as group:
            for name in PIPELINES:
                group.create_task(run(ctx, folder / f"{name}.in", name))

    for name, kernel in PIPELINES.items():
        if not np.array_equal(
            np.fromfile(folder / f"{name}.out", np.float32), kernel(signals[name])
        ):
            raise SystemExit(f"The {name} pipeline's output is wrong.")
    print("All three outputs are right.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        gpuio.run(main(Path(scratch)))
