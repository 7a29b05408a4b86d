"""A training run's steps: their order, which are kept, and what a crash or a fault leaves."""

import asyncio
import errno
import gc
import os
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuio
from gpuio.checkpoints import _run_activity, _run_folder
from gpuio.testing import Simulator
from gpuio.transports import Capability
from tests.manual import ManualTransport
from tests.support import run_python, until


def state_of(step, version=0):
    return {"w": np.full(5000, step * 10 + version), "step": step}


def assert_is(state, step, version=0):
    assert state["step"] == step and (state["w"] == step * 10 + version).all()


def names(*steps):
    return sorted(f"step-{step}.safetensors" for step in steps)


@pytest.fixture
async def ctx():
    async with gpuio.Context(device="cpu") as context:
        yield context


@pytest.fixture
async def simulated(sim):
    async with gpuio.Context(device="cpu") as context:
        yield context


@pytest.fixture(params=["path", "nvme", "rdma", "regions", "all regions", "simulator"])
def folder(request, tmp_path):
    if "regions" in request.param:
        request.getfixturevalue("shm")
        return "mem://localhost/" + ("" if "all" in request.param else "a run")
    if request.param == "simulator":
        request.getfixturevalue("sim")
    base = request.getfixturevalue("remote") if request.param == "rdma" else tmp_path
    return f"{'nvme://' if request.param == 'nvme' else ''}{base}/runs/a"


async def test_steps_order_as_numbers_and_the_highest_are_kept(folder):
    async with gpuio.Context(device="cpu") as ctx:
        run = ctx.checkpoints(folder, keep=2)
        assert (await run.latest(), await run.steps()) == (None, [])
        with pytest.raises(FileNotFoundError, match="no whole step"):
            await run.load()
        for step, kept in [(0, [0]), (9, [0, 9]), (10, [9, 10]), (100, [10, 100])]:
            saving = run.save(step, state_of(step))
            assert isinstance(saving, gpuio.Saving)
            assert await saving == (await ctx.stat(run.source(step))).size
            assert (await run.latest(), await run.steps()) == (step, kept)
        assert_is(await run.load(), 100)
        assert_is(await run.load(10, into={"w": np.zeros(5000, int), "step": 0}), 10)
        with pytest.raises(FileNotFoundError, match="step-9"):
            await run.load(9)

        for size in (9000, 3):  # A step that is saved again may have any size.
            await run.save(100, {"w": np.arange(size)})
            assert (await run.load())["w"].tolist() == list(range(size))
        await run.remove(100)
        assert await run.steps() == [10]
        with pytest.raises(FileNotFoundError):
            await run.remove(100)


def test_a_blocking_context_waits_unless_told_not_to(blocking, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = blocking.checkpoints("run")
    monkeypatch.chdir("/")
    for step in range(5):
        saving = run.save(np.int64(step), state_of(step), wait=False)
        saving.captured.result()
    saving.result()
    assert run.latest() == run.latest(wait=False).result() == 4
    assert run.load(wait=False).ready("w").result()[0] == 40
    blocking.close()
    assert sorted(os.listdir(tmp_path / "run")) == names(2, 3, 4)
    assert run.source(4) == str(tmp_path / "run/step-4.safetensors")
    with pytest.raises(ValueError, match="closed"):
        run.latest()


def test_keep_none_keeps_every_step(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path, keep=None)
    for step in range(20):
        run.save(step, {"step": step})
    assert run.steps() == list(range(20))


def test_runs_in_regions_do_not_see_each_other(blocking, shm):
    runs = [blocking.checkpoints(f"mem://localhost/{name}", keep=1) for name in ("a", "ab", "")]
    for step, run in enumerate(runs):
        run.save(step, state_of(step))
    assert [run.steps() for run in runs] == [[0], [1], [2]]


def test_bad_arguments_raise_from_the_call(blocking, tmp_path):
    for keep, error in [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="keep is"):
            blocking.checkpoints(tmp_path, keep=keep)
    run = blocking.checkpoints(tmp_path / "run")
    for step, error in [
        (-1, ValueError),
        (1 << 63, ValueError),
        ("1", TypeError),
        (1.0, TypeError),
    ]:
        for call in (run.load, run.remove, run.source, lambda step: run.save(step, {})):
            with pytest.raises(error, match="a step is"):
                call(step)
    for state in (np.zeros(3), {"x": object()}):
        with pytest.raises(TypeError, match="step-1"):
            run.save(1, state)
    assert os.listdir(tmp_path) == []


async def test_a_transport_that_cannot_remove_is_refused_at_once(ctx, device, monkeypatch):
    monkeypatch.setattr(ManualTransport, "capabilities", {Capability.REPLACE, Capability.LIST})
    with pytest.raises(OSError, match="does not support removal"):
        await ctx.checkpoints("manual://disk/run").save(1, state_of(1))


def test_files_that_are_not_ours_are_neither_counted_nor_removed(blocking, tmp_path, caplog):
    run = blocking.checkpoints(tmp_path, keep=1)
    run.save(5, state_of(5))
    ours = Path(run.source(5)).read_bytes()
    for name in (
        "best.safetensors",
        "step-05.safetensors",
        "step-1.safetensors.bak",
        "step-٣.safetensors",
    ):
        (tmp_path / name).write_bytes(ours)
    (tmp_path / "step-1.safetensors").write_text("notes")
    for name in names(2, 100):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(ours)
    blocking.save(tmp_path / "step-3.safetensors", state_of(3))
    save_file({"w": np.zeros(3)}, tmp_path / "step-99.safetensors")
    others = set(os.listdir(tmp_path)) - set(names(5))

    run.save(6, state_of(6))
    assert run.steps() == [6] and "step-99.safetensors' does not count as a step" in caplog.text
    with pytest.raises(FileExistsError, match="no run has written"):
        run.save(99, state_of(99))
    for call in (run.remove, run.load):
        with pytest.raises(gpuio.FormatError, match="no run has written"):
            call(3)
    assert_is(run.load(3, verify=False), 3)
    assert_is(run.load(), 6)
    assert set(os.listdir(tmp_path)) == others | set(names(6))


DAMAGES = {
    "cut short": lambda content: content[:-1],
    "cut in its header": lambda content: content[:100],
    "header changed": lambda content: content.replace(b'\\"step\\",3', b'\\"step\\",8'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_only_whole_steps_count(blocking, tmp_path, damage, caplog):
    run = blocking.checkpoints(tmp_path, keep=2)
    for step in (2, 3):
        run.save(step, state_of(step))
    path = Path(run.source(3))
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert run.latest() == 2 and "step-3.safetensors' does not count" in caplog.text
    assert_is(run.load(), 2)
    with pytest.raises(gpuio.FormatError):
        run.load(3)
    run.save(4, state_of(4))
    assert sorted(os.listdir(tmp_path)) == names(2, 3, 4)
    run.save(5, state_of(5))
    assert sorted(os.listdir(tmp_path)) == names(4, 5)


def test_an_empty_file_does_not_keep_its_step_from_being_saved(blocking, tmp_path):
    (tmp_path / "step-1.safetensors").touch()
    run = blocking.checkpoints(tmp_path)
    assert run.latest() is None
    run.save(1, state_of(1))
    assert run.latest() == 1


def test_a_latest_step_with_a_bad_tensor_fails_and_the_run_can_go_back(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path, keep=2)
    for step in (1, 2):
        run.save(step, state_of(step))
    path = Path(run.source(2))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(gpuio.FormatError, match=r"step-2\.safetensors: the tensor 'w'"):
        run.load()
    run.remove(run.latest())
    assert_is(run.load(), 1)


@pytest.mark.parametrize("keep", [3, None])
async def test_a_save_below_a_higher_step_is_refused_until_a_rollback(folder, keep):
    async with gpuio.Context(device="cpu") as ctx:
        run = ctx.checkpoints(folder, keep=keep)
        for step in (10, 20, 30, 30):
            await run.save(step, state_of(step))
        for step in (0, 11, 20):
            with pytest.raises(FileExistsError, match=r"the higher step 30.*roll_back"):
                await run.save(step, state_of(step, version=1))
        assert await run.steps() == [10, 20, 30]
        assert_is(await run.load(20), 20)

        await run.roll_back(10)
        assert await run.steps() == [10]
        await run.save(11, state_of(11))
        assert_is(await run.load(), 11)


async def test_a_job_that_has_not_resumed_is_refused_even_if_it_queues_its_saves(sim, simulated):
    run = simulated.checkpoints("/run")
    for step in (1, 2, 3):
        await run.save(step, state_of(step))
    savings = [run.save(step, state_of(step, version=1)) for step in (1, 2, 3)]
    outcomes = await asyncio.gather(*savings, return_exceptions=True)
    assert list(map(type, outcomes)) == [FileExistsError, FileExistsError, int]
    for step in (1, 2):
        assert_is(await run.load(step), step)


async def test_a_save_that_is_slow_to_begin_is_not_refused_for_a_later_one(sim, simulated):
    run = simulated.checkpoints("/run")
    sim.delay("/run", 10, on="list", count=1)
    slow, cancelled, last = (run.save(step, state_of(step)) for step in (1, 2, 3))
    await asyncio.sleep(1)
    cancelled.cancel()
    await asyncio.gather(slow, last)
    assert await run.steps() == [1, 3]


def test_a_rollback_needs_a_whole_step_and_removes_only_the_run_s_files(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path, keep=None)
    for step in (1, 2, 3, 4):
        run.save(step, state_of(step))
    for step in (1, 4):
        os.truncate(run.source(step), 1000)
    blocking.save(tmp_path / "step-5.safetensors", state_of(5))
    for step in (0, 1, 5):
        with pytest.raises(FileNotFoundError, match="no such whole step"):
            run.roll_back(step)
    assert sorted(os.listdir(tmp_path)) == names(1, 2, 3, 4, 5)
    run.roll_back(2)
    assert sorted(os.listdir(tmp_path)) == names(1, 2, 5)


async def test_a_rollback_that_is_cut_short_leaves_the_latest_step(sim, simulated):
    run = simulated.checkpoints("/run", keep=None)
    await asyncio.gather(*(run.save(step, state_of(step)) for step in (1, 2, 3)))
    with sim.fail("/run", on="remove", skip=1), pytest.raises(OSError):
        await run.roll_back(1)
    assert await run.steps() == [1, 3]


@pytest.mark.parametrize("slow", ["write", "list", "remove"])
async def test_saves_and_a_rollback_take_effect_in_the_order_of_the_calls(sim, simulated, slow):
    run = simulated.checkpoints("/run", keep=2)
    for step in (10, 20):
        await run.save(step, state_of(step))
    sim.delay("/run", 10, on=slow, count=2)
    calls = run.save(30, state_of(30)), run.save(25, state_of(25)), run.roll_back(10)
    outcomes = await asyncio.gather(*calls, run.save(11, state_of(11)), return_exceptions=True)
    assert list(map(type, outcomes)) == [int, FileExistsError, type(None), int]
    assert await run.steps() == [10, 11]


async def test_an_old_step_stays_until_a_newer_one_is_durable(sim, simulated):
    run = simulated.checkpoints("/run", keep=1)
    await run.save(1, state_of(1))
    sim.delay("/run/step-3*", 10, on="sync")
    quick, slow = (run.save(step, state_of(step)) for step in (2, 3))
    await quick
    assert not slow.done() and await run.steps() == [2]
    await slow
    assert await run.steps() == [3]


async def test_a_step_that_has_its_name_but_has_failed_displaces_none(sim, simulated, monkeypatch):
    """That is what a failed sync of the folder leaves."""
    real = _run_folder.StepSearch.named_steps

    async def with_the_failed_step(search):
        await search._parent.sleep_until(sim.time() + 1)
        sim.put("/run/step-3.safetensors", sim.get("/other/step-3.safetensors"))
        return await real(search)

    await simulated.checkpoints("/other").save(3, state_of(3))
    run = simulated.checkpoints("/run", keep=2)
    await run.save(1, state_of(1))
    monkeypatch.setattr(_run_folder.StepSearch, "named_steps", with_the_failed_step)
    sim.fail("/run/step-3*", on="commit")
    savings = [run.save(step, state_of(step)) for step in (2, 3)]
    assert isinstance((await asyncio.gather(*savings, return_exceptions=True))[1], OSError)
    assert "/run/step-1.safetensors" in sim.files()


@pytest.mark.parametrize("on", ["list", "write"])
async def test_a_lower_step_that_finishes_late_is_not_kept(sim, simulated, caplog, on):
    run = simulated.checkpoints("/run", keep=1)
    sim.delay("/run/step-1*" if on == "write" else "/run", 10, on=on, count=1)
    slow = run.save(1, state_of(1))
    await simulated.checkpoints("/run/", keep=1).save(2, state_of(2))
    await slow
    assert sim.files() == ["/run/step-2.safetensors"] and not caplog.text


async def test_of_two_saves_of_a_step_the_later_call_wins(sim, simulated):
    run = simulated.checkpoints("/run")
    sim.delay("/run", 10, on="write", count=1)
    await asyncio.gather(run.save(1, state_of(1)), run.save(1, state_of(1, version=1)))
    assert_is(await run.load(), 1, version=1)


@pytest.mark.parametrize("step", [1, None])
async def test_a_step_is_not_removed_under_its_load(sim, simulated, step):
    run = simulated.checkpoints("/run", keep=1)
    await run.save(1, state_of(1))
    sim.delay("/run/step-1*", 10, on="read", at=9000)
    loading = run.load(step)
    await asyncio.sleep(1)
    await run.save(2, state_of(2))
    assert await run.steps() == [1, 2]
    removal = run.remove(1)
    await asyncio.sleep(1)
    assert not loading.done() and not removal.done()
    assert_is(await loading, 1)
    await removal


@pytest.mark.parametrize(("verify", "opens_before"), [(True, 0), (False, 0), (False, 1)])
async def test_a_load_finds_the_new_step_if_another_process_removes_the_old(
    sim, simulated, verify, opens_before
):
    async with gpuio.Context(device="cpu") as other:
        writer = other.checkpoints("/run", keep=1)
        await writer.save(1, state_of(1))
        sim.delay("/run/step-1*", 10, on="open", skip=opens_before, count=1)
        loading = simulated.checkpoints("/run").load(verify=verify)
        await asyncio.sleep(1)
        await writer.save(2, state_of(2))
        assert_is(await loading, 2)


async def test_a_save_waits_for_an_earlier_removal_of_its_step(sim, simulated):
    run = simulated.checkpoints("/run", keep=1)
    await run.save(1, state_of(1))
    sim.delay("/run", 10, on="remove", count=1)
    removing = run.remove(1)
    await asyncio.sleep(1)
    await asyncio.gather(removing, run.save(1, state_of(1, version=1)))
    assert_is(await run.load(1), 1, version=1)


@pytest.mark.parametrize("on", ["open", "write", "sync", "commit"])
async def test_a_failed_save_removes_nothing(sim, simulated, on):
    run = simulated.checkpoints("/run", keep=1)
    await run.save(1, state_of(1))
    with sim.fail("/run/step-2*", errno.ENOSPC, on=on), pytest.raises(OSError, match="No space"):
        await run.save(2, state_of(2))
    assert sim.files() == ["/run/step-1.safetensors"]


@pytest.mark.parametrize("on", ["list", "read", "remove"])
async def test_a_failure_to_remove_is_logged_and_the_next_save_tries_again(
    sim, simulated, on, caplog
):
    run = simulated.checkpoints("/run", keep=1)
    await run.save(1, state_of(1))
    with sim.fail("/run", errno.EACCES, on=on, skip=int(on == "list")):
        await run.save(2, state_of(2))
    assert await run.steps() == [1, 2] and "older steps could not be removed" in caplog.text
    await run.save(3, state_of(3))
    assert await run.steps() == [3]


async def test_a_deadline_during_the_removal_does_not_fail_a_durable_step(sim, simulated):
    run = simulated.checkpoints("/run", keep=1)
    sim.delay("/run", 10, on="list", skip=1)
    assert await run.save(1, state_of(1), timeout=1) > 0


async def test_a_step_that_cannot_be_read_is_an_error_and_is_not_skipped(sim, simulated):
    run = simulated.checkpoints("/run")
    for step in (1, 2):
        await run.save(step, state_of(step))
    sim.fail("/run/step-2*", on="read")
    for call in (run.latest, run.steps, run.load):
        with pytest.raises(OSError, match="step-2"):
            await call()


async def test_a_run_holds_neither_its_tensors_nor_any_record_once_idle(
    ctx, tmp_path, no_collector
):
    run, state = ctx.checkpoints(tmp_path), state_of(1)
    references = [weakref.ref(state["w"])]
    await run.save(1, state)
    references.append(weakref.ref((await run.load())["w"]))
    del state
    await until(lambda: all(each() is None for each in references))
    gc.collect()
    assert not _run_activity._activities


@pytest.mark.parametrize("seed", range(12))
def test_no_durable_progress_is_lost_to_faults_cancels_and_power_cuts(seed):
    chance, acknowledged = random.Random(seed), [-1]
    keep = chance.choice([1, 2, 3])

    async def train():
        async with gpuio.Context(device="cpu") as ctx:
            run, savings = ctx.checkpoints("/run", keep=keep), {}
            latest = await run.latest()
            assert (-1 if latest is None else latest) >= max(acknowledged)
            for step in await run.steps():
                assert_is(await run.load(step), step)

            on = chance.choice(["write", "sync", "commit", "list", "read", "remove"])
            cut = sim.cut_power("/run", on=on, skip=chance.randrange(6), seconds=1000)
            with cut, sim.fail("/run", probability=0.03):
                for step in range(first := (latest or 0) + 1, first + 6):
                    try:
                        savings[step] = saving = run.save(step, state_of(step))
                    except OSError:  # That is an earlier save's failure.
                        continue
                    await asyncio.sleep(chance.random() / 50)
                    if chance.random() < 0.15:
                        saving.cancel()
                outcomes = await asyncio.gather(*savings.values(), return_exceptions=True)
            acknowledged.extend(s for s, o in zip(savings, outcomes, strict=True) if type(o) is int)
            sim.cut_power()
            await asyncio.sleep(2000)

    with Simulator(seed=seed) as sim:
        sim.target("/run", latency=0.001, jitter=0.01)
        for _ in range(3):
            asyncio.run(train())
        with gpuio.Context(device="cpu") as ctx:
            sim.target("/run", latency=0, jitter=0)
            run = ctx.checkpoints("/run", keep=keep)
            assert (run.latest() or -1) >= max(acknowledged)
            run.save(99, state_of(99))
            assert len(sim.files()) == len(run.steps()) <= keep


KILLED_AGAIN_AND_AGAIN = """
    import os, random, signal, sys, time
    import numpy as np, gpuio
    from gpuio.transports.local import _atomic_file

    folder, chance = sys.argv[1], random.Random(0)
    if sys.argv[2] == "named":  # This is as on a file system without O_TMPFILE.
        _atomic_file.O_TMPFILE = os.O_RDONLY

    def train(report):
        with gpuio.Context(device="cpu") as ctx:
            run, state = ctx.checkpoints(folder, keep=2), {"w": np.zeros(50_000, int), "step": 0}
            if run.latest() is not None:
                run.load(into=state)
                assert state["step"] == run.latest() and (state["w"] == state["step"]).all()
            os.write(report, b"%d " % state["step"])
            while True:
                state["w"] += 1
                state["step"] += 1
                saving = run.save(step := state["step"], state, wait=False)
                text = b"%d " % step
                saving.add_done_callback(lambda s, text=text: s.result() and os.write(report, text))
                saving.captured.result()
                if step % 3 == 0:
                    saving.result()

    durable = 0
    for _ in range(12):
        reports, report = os.pipe()
        if not (child := os.fork()):
            train(report)
        os.close(report)
        steps = os.read(reports, 99).split()
        time.sleep(chance.random() * 0.03)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert int(steps[0]) >= durable
        durable = max(map(int, steps + os.read(reports, 9999).split()))

    with gpuio.Context(device="cpu") as ctx:
        run = ctx.checkpoints(folder, keep=2)
        assert (run.latest() or 0) >= durable
        for step in (1000, 1001):
            run.save(step, {"step": step})
"""


@pytest.mark.parametrize("temporaries", ["nameless", "named"])
def test_after_kill_9_the_run_resumes_and_leftovers_are_cleared(tmp_path, temporaries):
    run_python(KILLED_AGAIN_AND_AGAIN, tmp_path, temporaries)
    assert sorted(os.listdir(tmp_path)) == names(1000, 1001)


def test_a_forked_child_can_use_its_parent_s_run(tmp_path):
    program = """
        import os, sys, gpuio
        with gpuio.Context(device="cpu") as ctx:
            run = ctx.checkpoints(sys.argv[1], keep=1)
            run.save(1, {"step": 1})
            if not (child := os.fork()):
                run.save(2, {"step": run.load()["step"] + 1})
                os._exit(0)
            os.waitpid(child, 0)
            print(run.steps(), run.load())
    """
    assert run_python(program, tmp_path, PYTHONWARNINGS="ignore") == "[2] {'step': 2}"
