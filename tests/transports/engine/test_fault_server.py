"""The fault server in a burst, with a fault in every slot at once. The test plays the kernel."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from gpuio.transports.engine import _engine
from tests.support import evict, noise, threads_and_descriptors, wait_until

PAGES, LEAD, TAIL = 700, 128, 100

# These are from gpuio/detail/view.h.
PAGE, SLOTS, WRITE, PAGE_SHIFT = 4096, 1024, 1 << 23, 24
QUEUE = np.dtype(
    [
        ("faults", np.int64, SLOTS),
        ("answers", np.int64, SLOTS),
        ("masks", np.uint8, (SLOTS, PAGE // 8)),
        ("pages", np.uint8, (SLOTS, PAGE)),
    ]
)


class FakeKernel:
    """A fault queue for an array whose last page is short, with other bytes on both sides."""

    def __init__(self, path, threads):
        self.path, self.threads, self.sequence = path, threads, 0
        self.content = noise(LEAD + (PAGES + 1) * PAGE)
        self.content.tofile(path)
        self.array = self.content[LEAD : LEAD + (PAGES - 1) * PAGE + TAIL]
        self.queue = np.zeros((), QUEUE)
        self.server = _engine.FaultServer(self.queue.ctypes.data, LEAD, self.array.size, True)
        self.random = np.random.default_rng(0)

    @contextlib.contextmanager
    def served(self):
        completions, file = (
            _engine.CompletionQueue(),
            _engine.open(bytes(self.path), os.O_RDWR, 0, False),
        )
        pool = _engine.WorkerPool(completions, self.threads)
        (thread := threading.Thread(target=pool.serve_faults, args=(self.server, file))).start()
        try:
            yield self
        finally:
            self.server.close()
            thread.join()
            pool.close()
            file.close()
            completions.close()

    def random_pages(self):
        return self.random.integers(0, PAGES, SLOTS)

    def post(self, pages, flags=0):
        """Post a fault in every slot, wait for the answers, and return which faults succeeded."""
        self.sequence += 1
        # A ufunc stores whole words, as a kernel does. Under a sanitizer, a copy tears them.
        faults = np.bitwise_or(pages << PAGE_SHIFT, flags | self.sequence, out=self.queue["faults"])
        answers, until = self.queue["answers"], time.monotonic() + 20
        while not ((answers == faults) | (answers == ~faults)).all():
            assert time.monotonic() < until
            time.sleep(0.0001)
        return answers == faults

    def read(self, pages):
        """Fault on these pages, check their bytes, and return the count of those bytes."""
        self.queue["pages"] = 0
        assert self.post(pages).all()
        padded = np.append(self.array, np.zeros(PAGE - TAIL, np.uint8)).reshape(PAGES, PAGE)
        assert (self.queue["pages"] == padded[pages]).all()
        return int(np.where(pages == PAGES - 1, TAIL, PAGE).sum())

    def start_fault_workers(self):
        for _ in range(100):
            self.read(self.random_pages())
            if count_fault_workers():
                return
        pytest.fail("no fault worker was started")


def count_fault_workers():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return names.count("gpuio-burst\n")


@pytest.fixture
def kernel(tmp_path):
    with FakeKernel(tmp_path / "data", 4).served() as kernel:
        kernel.start_fault_workers()
        yield kernel


@pytest.mark.parametrize("threads", [1, 3, 100])
def test_each_slot_gets_its_page_and_each_is_counted_once(tmp_path, threads):
    before = threads_and_descriptors()
    with FakeKernel(tmp_path / "data", threads).served() as kernel:
        nbytes = sum(kernel.read(kernel.random_pages()) for _ in range(20))
        assert kernel.server.report() == (0, 20 * SLOTS, nbytes, 0, 0)
        assert 0 < count_fault_workers() <= threads
    # A thread is listed for a moment after it has been joined.
    wait_until(lambda: all(np.less_equal(threads_and_descriptors(), before)))


def test_pages_that_are_not_cached_are_read_too(kernel):
    for _ in range(5):
        evict(kernel.path)
        kernel.read(kernel.random_pages())


def test_a_write_in_a_burst_of_reads_keeps_its_bytes(kernel):
    for slot in range(SLOTS - 1, 0, -100):
        pages, writes = np.ones(SLOTS, np.int64), np.arange(SLOTS) == slot
        pages[slot], kernel.queue["masks"][slot], kernel.queue["pages"][slot] = 5, 0xFF, slot % 251
        assert kernel.post(pages, WRITE * writes).all()
        kernel.array[5 * PAGE : 6 * PAGE] = slot % 251
        assert kernel.path.read_bytes() == kernel.content.tobytes()


@pytest.mark.parametrize("code", [errno.EFAULT, errno.ERANGE])
def test_a_page_past_the_array_or_the_file_is_refused_and_so_is_all_after_it(kernel, code):
    pages = np.zeros(SLOTS, np.int64)
    pages[-1] = PAGES if code == errno.EFAULT else 9
    if code == errno.ERANGE:
        os.truncate(kernel.path, LEAD + 9 * PAGE + 1)
    assert not kernel.post(pages)[-1]
    assert kernel.server.report()[0] == code
    assert not kernel.post(np.zeros(SLOTS, np.int64)).any()


def test_fault_workers_sleep_once_the_burst_is_over(kernel):
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.15
