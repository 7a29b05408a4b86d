"""A pipeline's iterator on the wrong thread, or in the wrong process."""

import asyncio
import queue
import threading

import numpy as np
import pytest

import gpuio
from gpuio.pipelines import _batches
from gpuio.pipelines._iterator import PipelineIterator
from tests.support import run_python, until


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(100))
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("kind", ["stream", "batches"])
def test_next_in_a_callback_of_its_own_context_raises(sim, kind):
    def callback(_):
        try:
            outcomes.put(next(iterator))
        except RuntimeError as error:
            outcomes.put(error)

    sim.put("/data/x", size=100)
    outcomes = queue.Queue()
    with gpuio.Context(device="cpu") as ctx:
        data = ctx.array("/data/x")
        iterator = iter(ctx.stream("/data/x") if kind == "stream" else gpuio.batches(data, 10))
        with sim.stall("/data/x"):
            ctx.read("/data/x", bytearray(1), wait=False).add_done_callback(callback)
        assert "would wait for itself" in str(outcomes.get(timeout=30))
        assert len(list(iterator)) == (1 if kind == "stream" else 10)


async def test_next_on_an_async_iterator_raises(ctx, rows):
    iterator = aiter(ctx.stream(rows, device="cpu"))
    with pytest.raises(RuntimeError, match=r"use `await anext\(\)`"):
        next(iterator)
    assert (await anext(iterator)).offset == 0


def test_a_forked_child_cannot_use_its_parent_s_iterator_but_may_begin_its_own(rows):
    program = """
        import os, signal, sys, gpuio
        ctx = gpuio.Context(blocking=True, device="cpu")
        stream = ctx.stream(sys.argv[1], chunk_bytes=100)
        pipelines = stream, gpuio.batches(ctx.array(sys.argv[1]), 10)
        iterators = [iter(pipeline) for pipeline in pipelines]
        for iterator in iterators:
            next(iterator)
        if not os.fork():
            signal.alarm(50)
            for pipeline in pipelines:
                try:
                    list(iterators.pop(0))
                except RuntimeError as error:
                    print("before the fork" in str(error), len(list(pipeline)), flush=True)
            print(len(ctx._dispatcher.resources), flush=True)
            os._exit(0)
        os.wait()
        print(*(len(list(iterator)) for iterator in iterators))
    """
    lines = run_python(program, rows, PYTHONWARNINGS="ignore").splitlines()
    assert lines == ["True 10", "True 10", "1", "9 9"]


async def test_close_on_another_thread_leaves_the_cancels_to_the_loop(sim):
    sim.put("/data/x", size=1000)
    sim.target("/data", latency=1, queue_depth=1)
    async with gpuio.Context(device="cpu") as ctx:
        iterator = aiter(stream := ctx.stream("/data/x", chunk_bytes=100))
        await anext(iterator)
        thread = threading.Thread(target=stream.close)
        thread.start()
        thread.join()
        assert "cancelled" not in [record.state for record in sim.requests]
        await asyncio.sleep(2)
        await until(lambda: "cancelled" in [record.state for record in sim.requests])


def test_batches_that_were_read_together_are_taken_without_deferring_signals(tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", rows := np.arange(40000))
    resumed, resume = [], PipelineIterator._resume
    monkeypatch.setattr(_batches, "MAX_OVERHEAD_SHARE", 0)
    monkeypatch.setattr(PipelineIterator, "_resume", lambda it: resumed.append(1) or resume(it))
    with gpuio.open(path, device="cpu") as data:
        assert (np.concatenate(list(gpuio.batches(data, 10))) == rows).all()
    assert len(resumed) < 1000


def test_an_error_within_a_group_of_batches_ends_the_pass(tmp_path, monkeypatch):
    class Labels(np.ndarray):
        def __getitem__(self, rows):
            if rows[0] == 2030:
                raise KeyError("no label")
            return rows

    np.save(path := tmp_path / "x.npy", rows := np.arange(4000))
    monkeypatch.setattr(_batches, "MAX_OVERHEAD_SHARE", 0)
    with gpuio.open(path, device="cpu") as data:
        iterator = iter(gpuio.batches((data, rows.view(Labels)), 10))
        with pytest.raises(KeyError):
            list(iterator)
        with pytest.raises(RuntimeError, match="stopped by an error"):
            next(iterator)
