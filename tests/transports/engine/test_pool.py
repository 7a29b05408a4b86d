"""Which jobs share a batch or start on the caller's thread, and the races among the workers."""

import time

import numpy as np
import pytest

from gpuio.transports.engine import _engine
from tests import gpu
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, run_python, same, wait_until
from tests.transports.engine.direct_pool import DirectPool, open_file, open_pinned
from tests.transports.local.preloading import preloading


def occupy_both_workers(pool, cuda, file, spare):
    """Give the workers of a pool with `threads=1` a copy each, and pause the GPU."""
    copies, cuda.paused = cuda.copies, 1
    for row in range(2):
        pool.submit(file, [0], [spare.base + row * 300 * KiB], 300 * KiB)
    wait_until(lambda: cuda.copies == copies + 2)


@pytest.mark.parametrize(
    ("pieces", "piece_bytes", "launches"),
    [(1, 4 * KiB, 1), (1, 256 * KiB, 4), (64, 32 * KiB, 16 + 3 * 3)],
    ids=["small", "medium", "scattered"],
)
def test_a_deep_small_lane_takes_few_launches(cuda, path, content, pieces, piece_bytes, launches):
    """Sixteen reads wait while both workers are on a slow copy. Of the large ones, only the last
    three are cut into four chunks."""
    file, spare = open_file(path), GpuArray(blank(2, 300 * KiB))
    out = GpuArray(blank(16, pieces, piece_bytes))
    steps = np.arange(pieces) * piece_bytes
    with DirectPool(threads=1) as pool:
        occupy_both_workers(pool, cuda, file, spare)
        before = cuda.launches
        for row in range(16):
            addresses = out.base + row * pieces * piece_bytes + steps[::-1]
            pool.submit(file, row + steps, addresses, piece_bytes)
        cuda.paused = 0
    assert 0 < cuda.launches - before <= launches
    expected = [content[row:][: pieces * piece_bytes].reshape(pieces, -1) for row in range(16)]
    assert same(out.get(), np.array(expected)[:, ::-1])


@pytest.mark.parametrize(("queued", "arriving"), [(1, 0), (2, 1), (0, 0), (0, 1)])
def test_the_caller_launches_a_lone_read_only_past_lower_classes(
    cuda, path, content, queued, arriving
):
    region, out = gpu.pinned(content[: 3 * KiB]), GpuArray(blank(3, KiB))
    file, spare = open_pinned(region), GpuArray(blank(2, 300 * KiB))
    with DirectPool(threads=1) as pool:
        pool.wait(pool.submit(file, [KiB, 0], [spare.base, spare.base + KiB], KiB, urgent=False))
        occupy_both_workers(pool, cuda, open_file(path), spare)
        pool.submit(file, [0, KiB], [out.base, out.base + KiB], KiB, priority=queued)
        before = cuda.launches
        pool.submit(file, [2 * KiB], [out.base + 2 * KiB], KiB, priority=arriving)
        assert cuda.launches - before == (arriving < queued)
        cuda.paused = 0
    assert same(out.get().ravel(), region)


def test_in_a_shared_batch_cold_reads_start_together_and_hold_up_no_cached_one(path, content):
    if open_file(path).cache_kind:
        pytest.skip("needs a file system that takes RWF_NOWAIT")
    program = """
        import pathlib, shutil, sys, numpy
        from tests.gpu import GpuArray
        from tests.support import KiB, blank, same, wait_until
        from tests.transports.engine.direct_pool import DirectPool, open_file

        path = pathlib.Path(sys.argv[1])
        content, out = numpy.fromfile(path, "u1"), GpuArray(blank(9, 128 * KiB))
        first, cold = (open_file(shutil.copy(path, path.with_name(f"cold{x}"))) for x in (1, 2))

        def count(name):
            return path.with_name(name).stat().st_size if path.with_name(name).exists() else 0

        def read(file):
            row = len(pool.jobs)
            return pool.submit(file, [row], [out.base + row * 128 * KiB], 128 * KiB)

        with DirectPool(threads=1) as pool:
            for workers in (1, 2):
                read(first)
                wait_until(lambda: count("cold1.waiting") == workers)
            for file in (cold, cold, cold, open_file(path), cold, cold, cold):
                read(file)
            path.with_name("cold1.go").touch()
            pool.wait(5)
            wait_until(lambda: count("cold2.waiting"))
            print(same(out[5].get(), content[5:][: 128 * KiB]), count("cold2.advised"))
            path.with_name("cold2.go").touch()
        print(all(same(out[row].get(), content[row:][: 128 * KiB]) for row in range(9)))
    """
    said = run_python(program, path, **preloading("cold_files", path.parent))
    assert said.split() == ["True", "5", "True"]


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("end", ["whole", "stopped", "short"])
def test_a_job_whose_first_pieces_the_caller_launches_is_reported_exactly(content, write, end):
    count, size = 2000, 100
    data, empty = content[: count * size].reshape(count, size), blank(count, size)
    region, buffer = gpu.pinned(empty if write else data), GpuArray(data if write else empty)
    file, rows = open_pinned(region), np.arange(count)
    offsets, addresses = rows[::-1] * size, buffer.base + rows * size
    if end == "short":
        offsets[300] = region.nbytes
    spare = gpu.pinned(blank(2, size)), GpuArray(blank(2, size))
    with DirectPool(threads=2) as pool:
        # The caller launches only once there is a worker, a slot and the kernel.
        warm_up = [size, 0], [spare[1].base, spare[1].base + size], size
        pool.wait(pool.submit(open_pinned(spare[0]), *warm_up, urgent=False))
        job = pool.submit(file, offsets, addresses, size, urgent=False, write=write)
        if end == "stopped":
            pool.jobs[job].stop()
        report = pool.wait(job)
        result = region[::-1].copy() if write else buffer.get()

    expected = data if write else data[::-1]
    assert (report.status, report.eof) == (0, 300 * size if end == "short" else -1)
    done = 300 if end == "short" else report.moved // size
    assert same(result[:done], expected[:done])
    if end != "short":
        assert done == count if end == "whole" else done >= 512
        assert same(result[done:], empty[done:])


@pytest.mark.parametrize(("seed", "threads"), [(0, 1), (1, 3), (2, 14)])
def test_jobs_that_race_stops_and_a_full_gpu_end_once_with_the_bytes_they_report(
    request, path, content, seed, threads
):
    cuda = None if gpu.IS_REAL else request.getfixturevalue("cuda")
    random, region = np.random.default_rng(seed), gpu.pinned(content)
    files = open_file(path), open_pinned(region)
    shapes = [(1, 1), (1, 4 * KiB), (1, 4 * KiB), (3, 1001), (1, 256 * KiB), (600, 64)]
    chosen = [shapes[index] for index in random.integers(len(shapes), size=400)]
    starts = np.cumsum([0] + [count * size + 3 for count, size in chosen])
    out, expected, sources = GpuArray(blank(starts[-1])), blank(starts[-1]), []

    with DirectPool(threads, staging_bytes=MiB if seed == 1 else 64 * MiB) as pool:
        for (count, size), start in zip(chosen, starts, strict=False):
            offsets = random.integers(content.size - size, size=count)
            sources.append(offsets)
            addresses = out.base + start + np.arange(count) * size
            urgent = count < 600 or bool(random.integers(2))
            file, priority = files[random.integers(2)], int(random.integers(3))
            pool.submit(file, offsets, addresses, size, urgent, priority=priority)
            match random.integers(16):
                case 0 | 1 if job := pool.jobs[-1 - random.integers(min(len(pool.jobs), 4))]:
                    job.stop()
                case 2:
                    pool.collect()
                case 3:
                    time.sleep(random.uniform(0, 0.001))
                case 4 if cuda:
                    cuda.gpu_is_full = random.integers(2)
        if cuda:
            cuda.gpu_is_full = 0
        pool.wait()
        at_the_end = out.get()

    for number, (offsets, (_, size)) in enumerate(zip(sources, chosen, strict=True)):
        moved, eof, status = pool.reports[number]
        assert (eof, status) == (-1, 0)
        pieces = np.concatenate([content[offset:][:size] for offset in offsets])
        expected[starts[number] :][:moved] = pieces[:moved]
    assert sum(report.moved for report in pool.reports.values()) > expected.size // 2
    assert same(at_the_end, expected) and same(out.get(), expected)


def test_a_pool_that_closes_as_idle_has_posted_every_job(content):
    """A worker posts a job after it has released the mutex, and a second close joins no thread."""
    host, out = content[:KiB].copy(), blank(3, KiB)
    file = _engine.open_memory(host.ctypes.data, KiB, _engine.BY_CPU)
    for _ in range(200):
        pool = DirectPool(threads=2)
        pool.staging = None
        for row in out:
            pool.submit(file, [0], [row.ctypes.data], KiB)
        while not pool.pool.close():
            pass
        pool.collect()
        assert len(pool.reports) == 3


@pytest.mark.scale
def test_without_a_free_launch_state_the_copy_engine_is_used(cuda, content):
    region, out = gpu.pinned(content[:KiB]), GpuArray(blank(KiB))
    file, stagings = open_pinned(region), []

    def launches_with_new_staging():
        before, pool.staging = cuda.launches, DirectPool(threads=1).staging
        stagings.append(pool.staging)
        assert pool.wait(pool.submit(file, [0], [out.base], KiB)) == (KiB, -1, 0)
        return cuda.launches - before

    with DirectPool(threads=1) as pool:
        while launches_with_new_staging():
            assert len(stagings) <= 1024
        assert len(stagings) > 1000
        stagings[0].close()
        assert launches_with_new_staging()
    for staging in stagings:
        staging.close()
    assert same(out.get(), region)
