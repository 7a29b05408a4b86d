"""A million requests."""

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.scale, pytest.mark.timeout(1200)]

PROGRAM = """
    import asyncio, functools, random, re, sys, time, numpy, gpuio
    path, count, way, dice = sys.argv[1], int(sys.argv[2]), sys.argv[3], random.Random(0)
    out = numpy.zeros(count, numpy.uint8)

    def used():
        peak_kib = re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]
        return numpy.array([time.process_time(), int(peak_kib) * 1024])

    async def main():
        async with gpuio.Context() as ctx, ctx.open(f"nvme://{path}") as handle:
            read = handle.read if way == "handle" else functools.partial(ctx.read, f"nvme://{path}")
            requests = [
                read(out[at : at + 1], at, priority=dice.choice(list(gpuio.Priority)),
                     timeout=dice.choice([None, dice.uniform(1e4, 1e5)]))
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
    assert many[0] < 3 * few[0]  # caches make some difference; a square would make ten
    assert many[1] < 1.5 * few[1]
