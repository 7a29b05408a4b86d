"""A breadth-first search whose kernel walks a file of edges that is many times its cache.

The kernel reads only the edges of the nodes that it reaches, and nothing on the host knows which
those will be. The same search on the host checks it. It needs a GPU and CuPy.

    python examples/graph_search.py
"""

import tempfile
import time

import numpy as np

import gpuio

NODES, MEAN_DEGREE = 1 << 20, 64  # 256 MiB of edges
CACHE_BYTES = "32MiB"

KERNEL = """
#include <gpuio/device.cuh>

// Each warp takes a node of this level, and its threads share that node's edges.
extern "C" __global__ void expand(gpuio::array<int> edges, const long long *starts, long long nodes,
                                  long long level, int *levels) {
    const long long thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (long long node = thread / 32; node < nodes; node += gridDim.x * blockDim.x / 32) {
        if (levels[node] != level) continue;
        for (long long edge = starts[node] + thread % 32; edge < starts[node + 1]; edge += 32)
            atomicCAS(&levels[edges[edge]], -1, (int)level + 1);
    }
}
"""


def make_graph(path: str, nodes: int) -> np.ndarray:
    """Save the edges, and return `starts`. Node i leads to edges[starts[i] : starts[i + 1]]."""
    random = np.random.default_rng(0)
    starts = np.append(0, random.integers(1, 2 * MEAN_DEGREE, nodes).cumsum())
    np.save(path, random.integers(0, nodes, starts[-1], np.int32))
    return starts


def search_on_the_host(path: str, starts: np.ndarray) -> np.ndarray:
    edges, degrees = np.load(path, mmap_mode="r"), np.diff(starts)
    levels = np.full(degrees.size, -1, np.int32)
    levels[0] = level = 0
    while (frontier := levels == level).any():
        reached = edges[np.repeat(frontier, degrees)]
        levels[reached[levels[reached] < 0]] = level = level + 1
    return levels


def search_on_the_gpu(edges: gpuio.Array, starts: np.ndarray) -> np.ndarray:
    import cupy

    expand = cupy.RawKernel(KERNEL, "expand", options=(f"-I{gpuio.get_include()}",))
    starts, nodes = cupy.asarray(starts), len(starts) - 1
    levels = cupy.full(nodes, -1, np.int32)
    levels[0] = level = 0
    with edges.kernel_view() as view:  # Leaving the block raises the error of any read that failed.
        while (levels == level).any():
            expand((4096,), (256,), (view, starts, np.int64(nodes), np.int64(level), levels))
            level += 1
    return levels.get()


def main(path: str) -> None:
    starts = make_graph(path, NODES)
    with gpuio.Context(cache_bytes=CACHE_BYTES) as ctx, ctx.array(path, device="cuda") as edges:
        started = time.perf_counter()
        levels = search_on_the_gpu(edges, starts)
        seconds, faults = time.perf_counter() - started, ctx.stats()["cache"]["faults"]
    print(f"{edges.nbytes >> 20} MiB of edges, in a cache of {CACHE_BYTES}")
    print(f"{levels.max() + 1} levels in {seconds:.2f} s, with {faults:,} faults")
    if not np.array_equal(levels, search_on_the_host(path, starts)):
        raise SystemExit("The host finds other levels.")
    print(f"The host finds the same level for all {NODES:,} nodes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(f"{scratch}/edges.npy")
        except gpuio.UnavailableError as error:
            raise SystemExit(error) from None
