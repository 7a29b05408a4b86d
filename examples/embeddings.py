"""An embedding table that is eight times the size of its cache: look rows up, and train some.

A few ids are popular and most are rare, as words and products are, so the cache serves most rows.
Without a GPU, it runs on NumPy arrays.

    python examples/embeddings.py
"""

import tempfile
import time

import numpy as np

import gpuio

ROWS, WIDTH = 1 << 18, 128  # 128 MiB of float32
BATCH, BATCHES = 4096, 40


def make_table(ctx: gpuio.Context, path: str) -> None:
    """Fill each row with its own number, so that any lookup can be checked."""
    with ctx.array(path, (ROWS, WIDTH), np.float32, mode="w+") as table:
        for start in range(0, ROWS, 1 << 15):
            table[start : start + (1 << 15)] = np.arange(start, start + (1 << 15))[:, None]


def main(path: str) -> None:
    random = np.random.default_rng(0)
    by_popularity = random.permutation(ROWS)
    with gpuio.Context(cache_bytes="16MiB") as ctx:
        make_table(ctx, path)
        with ctx.array(path, mode="r+") as table:
            print(f"{table.shape} of {table.dtype}, looked up into {type(table[0]).__module__}")
            seconds = 0.0
            for _ in range(BATCHES):
                ids = by_popularity[random.zipf(1.2, BATCH) % ROWS]
                started = time.perf_counter()
                vectors = table[ids]  # The ids could be on the GPU too.
                seconds += time.perf_counter() - started
                if vectors[:, -1].tolist() != ids.tolist():
                    raise SystemExit("A lookup gave the wrong rows.")

            counts = ctx.stats()["cache"]
            share = 1 - counts["misses"] / (BATCH * BATCHES)
            print(f"{BATCH * BATCHES / seconds / 1e6:.1f} M rows a second, {share:.0%} cached")

            trained = np.unique(ids)
            table[trained] = table[trained] + 0.5  # This is durable once the block is left.

    if not (np.load(path, mmap_mode="r")[trained, 0] == trained + 0.5).all():
        raise SystemExit("The file lacks an update.")
    print(f"NumPy finds all {len(trained)} updated rows in the file.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(f"{scratch}/embeddings.npy")
