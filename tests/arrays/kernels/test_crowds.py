"""Every box asks at once, as a full grid's do. The test plays the kernel."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from gpuio.arrays.kernels._frames import BOXES, MASK_BYTES
from gpuio.transports.engine import _engine
from tests.arrays.kernels.conftest import PAGE
from tests.support import evict, noise, threads_and_descriptors, wait_until

PAGES, LEAD, TAIL, WRITE = 700, 128, 100, 1 << 23
MAIL = np.dtype(
    [
        ("asks", np.int64, BOXES),
        ("answers", np.int64, BOXES),
        ("masks", np.uint8, (BOXES, MASK_BYTES)),
        ("pages", np.uint8, (BOXES, PAGE)),
    ]
)


class Crowd:
    """An array of PAGES pages, the last of them short, with other bytes on both sides."""

    def __init__(self, path, threads):
        self.path, self.threads, self.turn = path, threads, 0
        self.content = noise(LEAD + (PAGES + 1) * PAGE)
        self.content.tofile(path)
        self.array = self.content[LEAD : LEAD + (PAGES - 1) * PAGE + TAIL]
        self.mail = np.zeros((), MAIL)
        self.desk = _engine.Desk(self.mail.ctypes.data, LEAD, self.array.size, True)
        self.random = np.random.default_rng(0)

    @contextlib.contextmanager
    def served(self):
        mailbox, file = _engine.Mailbox(), _engine.open(bytes(self.path), os.O_RDWR, 0, False)
        pool = _engine.Pool(mailbox, self.threads)
        (thread := threading.Thread(target=self.desk.serve, args=(pool, file))).start()
        try:
            yield self
        finally:
            self.desk.close()
            thread.join()
            pool.close()
            file.close()
            mailbox.close()

    def some_pages(self):
        return self.random.integers(0, PAGES, BOXES)

    def ask(self, pages, flags=0):
        """Gives which were granted."""
        self.turn += 1
        # A ufunc stores whole words, as a kernel does. Under a sanitizer, a copy tears them.
        asks = np.bitwise_or(pages << 24, flags | self.turn, out=self.mail["asks"])
        answers, until = self.mail["answers"], time.monotonic() + 20
        while not ((answers == asks) | (answers == ~asks)).all():
            assert time.monotonic() < until
            time.sleep(0.0001)
        return answers == asks

    def read(self, pages):
        """Gives how many bytes those have."""
        self.mail["pages"] = 0
        assert self.ask(pages).all()
        padded = np.append(self.array, np.zeros(PAGE - TAIL, np.uint8)).reshape(PAGES, PAGE)
        assert (self.mail["pages"] == padded[pages]).all()
        return int(np.where(pages == PAGES - 1, TAIL, PAGE).sum())

    def hire_clerks(self):
        for _ in range(100):
            self.read(self.some_pages())
            if clerks():
                return
        pytest.fail("no clerk was hired")


def clerks():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return names.count("gpuio-clerk\n")


@pytest.fixture
def crowd(tmp_path):
    with Crowd(tmp_path / "data", 4).served() as them:
        them.hire_clerks()
        yield them


@pytest.mark.parametrize("threads", [1, 3, 100])
def test_each_box_gets_its_page_and_each_is_counted_once(tmp_path, threads):
    before = threads_and_descriptors()
    with Crowd(tmp_path / "data", threads).served() as crowd:
        nbytes = sum(crowd.read(crowd.some_pages()) for _ in range(20))
        assert crowd.desk.report() == (0, 20 * BOXES, nbytes, 0, 0)
        assert 0 < clerks() <= threads
    # A thread is listed for a moment after it has been joined.
    wait_until(lambda: all(np.less_equal(threads_and_descriptors(), before)))


def test_pages_that_are_not_cached_are_read_too(crowd):
    for _ in range(5):
        evict(crowd.path)
        crowd.read(crowd.some_pages())


def test_a_write_in_a_crowd_of_reads_keeps_its_bytes(crowd):
    for box in range(BOXES - 1, 0, -100):
        pages, writes = np.ones(BOXES, np.int64), np.arange(BOXES) == box
        pages[box], crowd.mail["masks"][box], crowd.mail["pages"][box] = 5, 0xFF, box % 251
        assert crowd.ask(pages, WRITE * writes).all()
        crowd.array[5 * PAGE : 6 * PAGE] = box % 251
        assert crowd.path.read_bytes() == crowd.content.tobytes()


@pytest.mark.parametrize("code", [errno.EFAULT, errno.ERANGE])
def test_a_page_past_the_array_or_the_file_is_refused_and_so_is_all_after_it(crowd, code):
    pages = np.zeros(BOXES, np.int64)
    pages[-1] = PAGES if code == errno.EFAULT else 9
    if code == errno.ERANGE:
        os.truncate(crowd.path, LEAD + 9 * PAGE + 1)
    assert not crowd.ask(pages)[-1]
    assert crowd.desk.report()[0] == code
    assert not crowd.ask(np.zeros(BOXES, np.int64)).any()


def test_clerks_sleep_once_the_crowd_has_gone(crowd):
    time.sleep(0.2)
    began = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - began < 0.15
