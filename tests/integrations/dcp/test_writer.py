"""`StorageWriter`, with PyTorch's own reader as the oracle."""

# ruff: noqa: E402 (These imports need PyTorch, whose absence skips the tests.)

import errno
import io
import os
import pickle
import threading
import zipfile

import pytest

import gpuio
from tests import gpu
from tests.transports.objects.conftest import (  # noqa: F401 (These are fixtures.)
    az_server,
    bucket,
    gs_server,
    hub,
    no_cloud,
    plain_network,
    proxy,
    quick_retries,
    s3_server,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from gpuio.integrations.dcp import StorageReader, StorageWriter, _writer
from tests.integrations.dcp.states import (
    assert_same,
    blanked,
    fails_with,
    load,
    numbered,
    save,
    stock_load,
    stock_save,
    varied_state,
)


def small_state(start):
    return {"a": numbered(30, 40, start=start), "b": numbered(5, start=start), "step": start}


def data_file_in(folder):
    (file,) = folder.glob("__0_0.*.distcp")
    return file


class PausedWriter(StorageWriter):
    """It waits for `resume` before the step that is named."""

    def __init__(self, folder, step):
        super().__init__(folder)
        self.is_paused, self.resume, real = (
            threading.Event(),
            threading.Event(),
            getattr(self, step),
        )

        def paused(*arguments, **keywords):
            self.is_paused.set()
            assert self.resume.wait(60)
            return real(*arguments, **keywords)

        setattr(self, step, paused)


def test_both_readers_read_what_it_wrote(tmp_path, where):
    save(state := varied_state(where), folder := tmp_path / "new" / "50% ?")
    assert sorted(os.listdir(folder)) == [".metadata", data_file_in(folder).name]
    assert_same(stock_load(blanked(state), folder), state)
    assert_same(load(blanked(state), folder), state)


def test_its_metadata_is_the_stock_writer_s_and_each_item_is_a_whole_archive(tmp_path, where):
    save(state := varied_state(where), tmp_path / "ours")
    stock_save(state, tmp_path / "stock")
    ours, stock = (dcp.FileSystemReader(tmp_path / n).read_metadata() for n in ("ours", "stock"))
    assert ours.state_dict_metadata == stock.state_dict_metadata
    assert (ours.planner_data, ours.version) == (stock.planner_data, stock.version)
    assert ours.storage_data.keys() == stock.storage_data.keys()
    content = data_file_in(tmp_path / "ours").read_bytes()
    assert b"gpuio." not in (tmp_path / "ours/.metadata").read_bytes()
    for info in ours.storage_data.values():
        with zipfile.ZipFile(io.BytesIO(content[info.offset :][: info.length])) as archive:
            assert archive.testzip() is None  # This verifies the checksums.


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor", "ignore:TypedStorage")
def test_a_quantized_tensor_is_kept_and_a_sparse_one_refused(tmp_path):
    zeros, ones = (
        torch.quantize_per_tensor(torch.ones(3) * n, 0.5, 0, torch.qint8) for n in (0, 1)
    )
    save({"q": ones, "dense": numbered(3)}, tmp_path)
    assert torch.equal(load({"q": zeros}, tmp_path)["q"], ones)
    for call in (save, load):
        with fails_with(TypeError, r"'dense' has the layout torch\.sparse_coo"):
            call({"dense": torch.zeros(3).to_sparse()}, tmp_path)


def test_an_empty_state_is_a_checkpoint_too(tmp_path):
    save({}, tmp_path)
    assert stock_load({}, tmp_path) == load({}, tmp_path) == {}


@pytest.mark.parametrize("scheme", ["file", "nvme", "rdma"])
def test_a_uri_works_as_a_path_does(tmp_path, where, request, scheme):
    base = request.getfixturevalue("remote") if scheme == "rdma" else f"{scheme}://{tmp_path}"
    uri = f"{base}/a%20run/step?fallback=true"
    save(small_state(5), uri)
    save(state := varied_state(where), uri)
    assert_same(load(blanked(state), uri), state)
    assert_same(stock_load(blanked(state), tmp_path / "a run/step"), state)


@pytest.mark.objects
def test_a_bucket_holds_the_same_files(bucket, tmp_path, where):  # noqa: F811
    state = {**varied_state(where), "in parts": numbered(5 << 20).to(where)}
    with gpuio.Context(**bucket.options) as context:
        save(small_state(5), bucket.uri("run"), context=context)
        dcp.async_save(
            state, storage_writer=StorageWriter(bucket.uri("run"), context=context)
        ).result()
        assert_same(load(blanked(state), bucket.uri("run"), context=context), state)
        names = context.list(bucket.uri("run"))
    assert len(names) == 2
    for name in names:
        (tmp_path / name).write_bytes(bucket.get(f"run/{name}"))
    assert_same(stock_load(blanked(state), tmp_path), state)


def test_a_web_server_s_checkpoint_loads_and_its_secret_stays_hidden(tmp_path, proxy):  # noqa: F811
    save(state := small_state(1), tmp_path)
    for file in tmp_path.iterdir():
        url = proxy.put(f"/run/{file.name}", file.read_bytes())
    reader = StorageReader(url.rpartition("/")[0] + "?sig=hunter2")
    dcp.load(found := blanked(state), storage_reader=reader)
    assert_same(found, state)
    assert "hunter2" not in reader.checkpoint_id


def test_a_checkpoint_on_the_hub_loads(tmp_path, hub, blocking):  # noqa: F811
    save(state := small_state(1), folder := tmp_path / "run")
    hub.push("org/name", {f"run/{file.name}": file.read_bytes() for file in folder.iterdir()})
    assert_same(load(blanked(state), "hf://org/name/run", context=blocking), state)


def test_a_region_cannot_be_a_folder(shm):
    with fails_with(OSError, "mem://localhost/run"):
        save(small_state(1), "mem://localhost/run")


def test_one_writer_serves_many_folders(tmp_path):
    writer, reader = StorageWriter(tmp_path / "unused"), StorageReader(tmp_path / "unused")
    for step in (1, 2):
        dcp.save(small_state(step), storage_writer=writer, checkpoint_id=tmp_path / str(step))
    for step in (1, 2):
        dcp.load(found := small_state(0), storage_reader=reader, checkpoint_id=tmp_path / str(step))
        assert_same(found, small_state(step))


def test_a_save_replaces_an_older_checkpoint_and_leaves_other_files(tmp_path):
    stock_save(small_state(0), tmp_path, thread_count=3)
    dcp.save(small_state(0), storage_writer=dcp.FileSystemWriter(tmp_path), use_collectives=False)
    (tmp_path / "notes.distcp").write_text("mine")
    seen, planner = set(os.listdir(tmp_path)), dcp.DefaultSavePlanner(enable_plan_caching=True)
    planner._cached_plans_key = str(tmp_path)
    for step in (1, 2, 3):
        save(small_state(step), tmp_path, planner)
        (name,) = set(os.listdir(tmp_path)) - {".metadata", "notes.distcp"}
        assert name not in seen and (tmp_path / "notes.distcp").exists()
        seen.add(name)
        assert_same(stock_load(small_state(0), tmp_path), small_state(step))


def test_overwrite_false_refuses_a_checkpoint(tmp_path):
    save(small_state(1), tmp_path, overwrite=False)
    with fails_with(FileExistsError, "overwrite is false"):
        save(small_state(2), tmp_path, overwrite=False)
    assert_same(load(small_state(0), tmp_path), small_state(1))


def test_a_save_without_collectives_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="use_collectives=False"):
        dcp.save(small_state(1), storage_writer=StorageWriter(tmp_path), use_collectives=False)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("failing", ["*.distcp", "*.metadata"])
def test_a_failed_write_fails_the_save_and_publishes_nothing(sim, blocking, failing, is_async):
    def try_to_save(folder):
        writer = StorageWriter(folder, context=blocking)
        with fails_with(OSError, "Input/output error"):
            if is_async:
                dcp.async_save(small_state(2), storage_writer=writer).result()
            else:
                dcp.save(small_state(2), storage_writer=writer)

    save(small_state(1), "/run/old", context=blocking)
    with sim.fail(failing, errno.EIO, on="write"):
        try_to_save("/run/old")
        try_to_save("/run/new")
    assert "/run/new/.metadata" not in sim.files()
    assert_same(load(small_state(0), "/run/old", context=blocking), small_state(1))

    save(small_state(3), "/run/old", context=blocking)
    assert len(blocking.list("/run/old")) == 2


def test_a_checkpoint_survives_a_power_cut_once_the_save_returns(sim, blocking):
    for step in (1, 2):
        save(small_state(step), "/run/step", context=blocking)
        sim.cut_power()
        assert_same(load(small_state(0), "/run/step", context=blocking), small_state(step))


@pytest.mark.parametrize("step", ["_write_file", "finish"])
def test_saves_that_overlap_leave_one_whole_checkpoint(tmp_path, step):
    slow = PausedWriter(tmp_path, step)
    first = dcp.async_save(small_state(1), storage_writer=slow)
    assert slow.is_paused.wait(60)
    save({"more": 2, **small_state(2)}, tmp_path)
    slow.resume.set()
    last_to_publish = 2 if first.exception() else 1
    assert_same(stock_load(small_state(0), tmp_path), small_state(last_to_publish))


def test_a_save_whose_other_rank_s_file_was_removed_publishes_nothing(tmp_path):
    slow, other_rank = PausedWriter(tmp_path, "finish"), StorageWriter(tmp_path)
    other_rank.set_up_storage_writer(False, rank=1)
    slow.write_data = other_rank.write_data
    first = dcp.async_save(small_state(1), storage_writer=slow)
    assert slow.is_paused.wait(60)
    save(small_state(2), tmp_path)
    slow.resume.set()
    with fails_with(FileNotFoundError, "A later save to the folder has finished first"):
        first.result()
    assert_same(stock_load(small_state(0), tmp_path), small_state(2))


@pytest.mark.parametrize("is_dead", [False, True])
def test_the_files_of_another_job_that_is_publishing_stay(tmp_path, monkeypatch, is_dead):
    is_paused, resume = threading.Event(), threading.Event()

    def write(ctx, target, *arguments, real=gpuio.Context.write, **keywords):
        if ctx is theirs and target.endswith(".metadata"):
            is_paused.set()
            assert resume.wait(60)
        return real(ctx, target, *arguments, **keywords)

    monkeypatch.setattr(gpuio.Context, "write", write)
    with gpuio.Context() as theirs:
        first = dcp.async_save(
            small_state(1), storage_writer=StorageWriter(tmp_path, context=theirs)
        )
        try:
            assert is_paused.wait(60)
            monkeypatch.setattr(_writer, "_publishing_locks", {})  # This is as in another process.
            if is_dead:
                os.utime(next(tmp_path.glob(".*.publishing")), (0, 0))
            save(small_state(2), tmp_path)
            assert_same(stock_load(small_state(0), tmp_path), small_state(2))
            assert (len(os.listdir(tmp_path)) == 2) == is_dead
        finally:
            resume.set()
        first.result()
    if not is_dead:
        assert_same(stock_load(small_state(0), tmp_path), small_state(1))
        save(small_state(3), tmp_path)
        assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("has_published", [False, True])
def test_a_save_that_is_killed_as_it_publishes_holds_back_only_its_own_files(
    sim, blocking, has_published
):
    def data_files():
        return {name for name in blocking.list("/run") if name.endswith(".distcp")}

    save(small_state(0), "/run", context=blocking)
    first = data_files()
    with sim.fail("/run", on="remove"):  # A killed process removes nothing.
        if has_published:
            save(small_state(1), "/run", context=blocking)
        else:
            with sim.fail("*.metadata", on="write"), fails_with(OSError, "Input/output error"):
                save(small_state(1), "/run", context=blocking)
    (of_killed,) = data_files() - first
    for step in (2, 3):
        save(small_state(step), "/run", context=blocking)
        assert len(data_files()) == 2 and of_killed in data_files()
        assert_same(load(small_state(0), "/run", context=blocking), small_state(step))


def test_a_marker_that_a_power_cut_has_emptied_holds_back_nothing(tmp_path):
    save(small_state(1), tmp_path)
    (tmp_path / f".save-{'0' * 32}.publishing").touch()
    save(small_state(2), tmp_path)
    assert_same(stock_load(small_state(0), tmp_path), small_state(2))
    assert data_file_in(tmp_path)


def test_a_planner_s_copies_are_written_a_few_at_a_time(tmp_path, where, monkeypatch):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value / 2

    monkeypatch.setattr(_writer, "MAX_COPIED_BYTES", 800)
    state = {name: numbered(100, start=ord(name)).to(where) for name in "abcde"}
    save(state, tmp_path / "copied", Halving())
    save(state, tmp_path / "plain")
    assert [len(os.listdir(tmp_path / name)) for name in ("copied", "plain")] == [4, 2]
    found = stock_load(blanked(state), tmp_path / "copied")
    assert_same(found, {name: tensor / 2 for name, tensor in state.items()})


@pytest.mark.parametrize("pin_memory", [True, False])
def test_async_saves_keep_the_state_of_their_calls(tmp_path, where, pin_memory):
    state = {**varied_state(where), "history": [1]}
    state["tied"] = state["large"].detach()
    writers, savings = [PausedWriter(tmp_path / n, "write_data") for n in "01"], []
    for writer in writers:
        writer._pin_memory = pin_memory
        savings.append(dcp.async_save(state, storage_writer=writer))
        state["large"] += 1
        state["on the host"] += 1
        state["history"].append(2)
    for number, (writer, saving) in enumerate(zip(writers, savings, strict=True)):
        writer.resume.set()
        saving.result()
        expected = {**varied_state(where), "history": [1, 2][: number + 1]}
        expected["tied"] = expected["large"].add_(number).clone()
        expected["on the host"] += number
        assert_same(stock_load(blanked(expected), tmp_path / str(number)), expected)


def test_another_stager_works_with_it(tmp_path, where):
    stager = DefaultStager(StagingOptions(False, False, False, False))
    state = {"w": numbered(30, 40).to(where).T, "step": 3}
    dcp.async_save(state, storage_writer=StorageWriter(tmp_path), async_stager=stager).result()
    stager.close()
    assert_same(stock_load(blanked(state), tmp_path), state)


def test_a_writer_and_its_staged_state_can_be_sent_to_a_checkpointing_process(tmp_path):
    dcp.save(small_state(1), storage_writer=(writer := StorageWriter(tmp_path)))
    state, writer = pickle.loads(pickle.dumps((writer.stage(small_state(2)), writer)))
    dcp.save(state, storage_writer=writer)
    assert_same(stock_load(small_state(0), tmp_path), small_state(2))


def test_saves_follow_the_current_stream(tmp_path):
    gpu.framework_on_a_real_gpu("torch")
    state = {"w": torch.zeros(1 << 24, device="cuda")}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step, call in enumerate((dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result())):
            torch.cuda._sleep(100_000_000)
            state["w"].fill_(step + 1)
            call(state, storage_writer=StorageWriter(tmp_path))
            assert (stock_load({"w": torch.zeros(1 << 24)}, tmp_path)["w"] == step + 1).all()


def test_async_save_returns_only_once_another_stream_may_change_the_state(tmp_path):
    gpu.framework_on_a_real_gpu("torch")
    state, other = {"w": torch.ones(1 << 22, device="cuda")}, torch.cuda.Stream()
    for _ in range(2):  # The first save pins memory, which may wait for the GPU by itself.
        state["w"].fill_(1)
        torch.cuda._sleep(200_000_000)
        saving = dcp.async_save(state, storage_writer=StorageWriter(tmp_path))
        with torch.cuda.stream(other):
            state["w"].zero_()
        saving.result()
        other.synchronize()
        assert stock_load({"w": torch.zeros(1 << 22)}, tmp_path)["w"].all()


def test_repeated_async_saves_pin_no_more_memory(tmp_path, no_collector):
    gpu.framework_on_a_real_gpu("torch")
    state, pinned = {"model": {"w": torch.zeros(1 << 22, device="cuda")}}, []
    for _ in range(20):
        dcp.async_save(state, storage_writer=StorageWriter(tmp_path)).result()
        pinned.append(torch.cuda.host_memory_stats()["num_host_alloc"])
    assert pinned[0] == pinned[-1]
