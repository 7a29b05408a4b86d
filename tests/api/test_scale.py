"""Ten times the job costs ten times as much."""

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.scale, pytest.mark.timeout(1200)]

PROGRAM = """
    import asyncio, functools, random, re, sys, time, numpy, gpuio
    path, count, way, rng = sys.argv[1], int(sys.argv[2]), sys.argv[3], random.Random(0)
    out = numpy.zeros(count, numpy.uint8)

    def used():
        peak_kib = re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]
        return numpy.array([time.process_time(), int(peak_kib) * 1024])

    async def main():
        async with gpuio.Context() as ctx, ctx.open(f"nvme://{path}") as handle:
            read = handle.read if way == "handle" else functools.partial(ctx.read, f"nvme://{path}")
            requests = [
                read(out[at : at + 1], at, priority=rng.choice(list(gpuio.Priority)),
                     timeout=rng.choice([None, rng.uniform(1e4, 1e5)]))
                for at in range(count)
            ]
            assert ctx.stats()["queue_depth"] == count
            for request in requests[1::4]:
                request.promote("urgent")
            for request in requests[::2]:
                request.cancel()

    before = used()
    gpuio.run(main())
    assert (out[1::2] == numpy.fromfile(path, numpy.uint8, count)[1::2]).all()
    print(*(used() - before) / count)
"""


@pytest.mark.parametrize("way", ["name", "handle"])
def test_a_million_queued_requests_cost_ten_times_what_a_tenth_of_them_do(path, way):
    few, many = (
        list(map(float, run_python(PROGRAM, path, count, way, seconds=1000).split()))
        for count in (100_000, 1_000_000)
    )
    print(f"seconds and bytes for each request: {few} of 100,000, and {many} of 1,000,000")
    assert many[0] < 3 * few[0]  # Caches cost a little. A quadratic cost would make it ten.
    assert many[1] < 1.5 * few[1]


TENFOLD = """
    import re, sys, time, numpy as np, gpuio
    from tests.gpu import GpuArray
    path, count, remote = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    rng, new = np.random.default_rng(0), path + ".new"

    def used():
        peak_kib = re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]
        return np.array([time.process_time(), int(peak_kib) * 1024])

    with gpuio.Context(device="cpu") as ctx:
        before = used()
        {job}
        print(*(used() - before) / count)
"""
JOBS = {
    "read_many": (
        "ctx.read_many(path, np.empty((count, 8), 'u1'), rng.integers(9e6, size=count))",
        300_000,
    ),
    "rows to a GPU": (
        "ctx.read_many(path, GpuArray(np.empty((count, 8), 'u1')), rng.integers(9e6, size=count))",
        100_000,
    ),
    "remote rows": (
        "ctx.read_many(remote, np.empty((count, 8), 'u1'), rng.integers(9e6, size=count))",
        100_000,
    ),
    "fetch": ("ctx.array(path, (10**6, 8), 'u1')[rng.integers(10**6, size=count)]", 100_000),
    "tensors": (
        "ctx.save(new, {str(n): np.ones(9) for n in range(count)}); ctx.load(new)",
        3000,
    ),
    "sources": ("ctx.write(new, b'x'); all(ctx.stream([new] * count))", 2000),
    "batches": (
        "all(map(len, gpuio.batches(ctx.array(path, count), 32, shuffle=True, epoch=0)))",
        200_000,
    ),
    "bytes": ("ctx.write(new, x := np.ones(count, 'u1')); ctx.read(new, x)", 200 << 20),
}


@pytest.mark.parametrize(("job", "count"), JOBS.values(), ids=JOBS)
def test_time_and_memory_grow_no_faster_than_the_job(path, remote, job, count):
    program, url = TENFOLD.format(job=job), f"{remote}/{path.name}"
    few, many = (
        list(map(float, run_python(program, path, size, url, seconds=1000).split()))
        for size in (count, 10 * count)
    )
    print(f"seconds and bytes for each: {few} of {count}, and {many} of ten times that")
    assert many[0] < 2 * few[0] and many[1] < 1.5 * few[1] + (64 << 20) / (10 * count)
