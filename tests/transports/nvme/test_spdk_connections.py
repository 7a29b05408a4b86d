"""The sharing of controllers, with a stand-in for SPDK's."""

import errno
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuio
from gpuio._base.source import parse
from gpuio.transports.nvme.spdk import _address, _connections, _library


def test_a_context_closes_while_it_is_still_connecting_and_leaves_no_controller(monkeypatch):
    is_connecting, may_connect, closed = threading.Event(), threading.Event(), threading.Event()

    def connect(_):
        is_connecting.set()
        may_connect.wait()
        return types.SimpleNamespace(namespace=lambda _: None, close=closed.set)

    monkeypatch.setattr(_library, "start", lambda _: None)
    monkeypatch.setattr(_connections, "_connect", connect)

    def use():
        with pytest.raises(gpuio.StalledError), gpuio.Context(stall_timeout=0.2) as ctx:
            request = ctx.stat("nvme:///1?driver=spdk&traddr=ffff:ff:1f.7", wait=False)
            is_connecting.wait()
            request.cancel()

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(use).result(timeout=10)
        finally:
            may_connect.set()
    assert closed.wait(10)


class CountedLock:
    """Releases the semaphore `arrivals` whenever a thread is about to wait for the lock."""

    def __init__(self):
        self.lock, self.arrivals = threading.Lock(), threading.Semaphore(0)

    def __enter__(self):
        self.arrivals.release()
        self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


def test_callers_that_wait_for_one_attempt_share_its_failure_and_a_later_one_tries_again(
    monkeypatch,
):
    attempts, lock, callers = [], CountedLock(), 5

    def connect(address):
        if not attempts:
            assert all(lock.arrivals.acquire(timeout=10) for _ in range(callers))
        attempts.append(address)
        raise OSError(errno.EHOSTDOWN, "It did not answer")

    monkeypatch.setattr(_library, "start", lambda _: None)
    monkeypatch.setattr(_connections, "_connect", connect)
    address, nsid = _address.parse(parse("nvme:///1?driver=spdk&traddr=ffff:ff:1f.7"))
    connection = _connections.ControllerConnection(address)
    connection._connect_lock = lock

    with ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(connection.namespace, None, nsid) for _ in range(callers)]
    assert [call.exception().errno for call in calls] == [errno.EHOSTDOWN] * callers
    assert len(attempts) == 1

    with pytest.raises(OSError, match="did not answer"):
        connection.namespace(None, nsid)
    assert len(attempts) == 2


def test_a_child_is_told_that_its_parent_has_started_spdk(monkeypatch):
    monkeypatch.setattr(_library, "_started_in_pid", os.getppid())
    with pytest.raises(gpuio.UnavailableError, match="started before this process was forked"):
        _library.start(for_pci=False)
