"""`CheckpointIO` under a real `Trainer`. Lightning's own plugin is the oracle."""

import argparse
import concurrent.futures
import copy
import enum
import errno
import io
import os
import pickle
import runpy
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import gpuio
from gpuio.testing import Simulator
from tests.integrations.conftest import WRITABLE
from tests.support import ROOT

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: E402
from lightning.pytorch.loggers.logger import DummyLogger  # noqa: E402
from lightning.pytorch.plugins import TorchCheckpointIO  # noqa: E402

from gpuio.integrations.lightning import CheckpointIO  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning")]

SCORES = [5.0, 3.0, 4.0, 1.0, 6.0, 2.0]


class Model(lightning.LightningModule):
    def __init__(self, width=4, extra=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        linear = torch.nn.Linear
        self.net = torch.nn.Sequential(
            linear(width, width), torch.nn.BatchNorm1d(width), linear(width, width)
        )
        self.net[2].weight = self.net[0].weight

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return (self.net(batch) - batch).square().mean()

    def test_step(self, _):
        self.log("sum", self.net[0].weight.sum())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]


BATCHES = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0))


def trainer_for(plugin, *callbacks, epochs=6, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"devices": 1, "max_epochs": epochs, **quiet, **options}
    return lightning.Trainer(plugins=[plugin], callbacks=list(callbacks), **options)


def fit(plugin, *callbacks, model=None, ckpt_path=None, **options):
    trainer = trainer_for(plugin, *callbacks, **options)
    trainer.fit(model or Model(), BATCHES, ckpt_path=ckpt_path)
    return trainer


def plain(value):
    """Return a checkpoint in a form that `==` compares exactly, with types and devices."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.device, value.tolist()
    if isinstance(value, dict):
        items = [(key, plain(each)) for key, each in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    return type(value), value


def take_folder(folder):
    """Return what stock PyTorch finds in a folder, and empty it."""
    found = {
        path.name: (path.is_symlink() and os.readlink(path), plain(torch.load(path)))
        for path in folder.iterdir()
    }
    for name in found:
        (folder / name).unlink()
    return found


class SlowDisk:
    """Keeps each save from being written until something waits for it, and may then fail it."""

    def __init__(self, monkeypatch):
        self.failing, self.is_open = (), threading.Event()
        disk, write, wait = self, CheckpointIO._write, concurrent.futures.wait

        class Deferred:
            def __init__(self, plugin, checkpoint, path):
                self.arguments = plugin, copy.deepcopy(checkpoint), path

            def result(self):
                disk.is_open.wait(60)
                if Path(self.arguments[2]).name in disk.failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return write(*self.arguments).result()

        def open_and_wait(futures):
            if not all(each.done() for each in futures):
                self.is_open.set()
                wait(futures)
                self.is_open.clear()

        monkeypatch.setattr(CheckpointIO, "_write", lambda *args: Deferred(*args))
        monkeypatch.setattr("gpuio.integrations.lightning._step_queue.wait", open_and_wait)


@pytest.fixture(autouse=True)
def _one_thread():
    """PyTorch's threads would spend more time waiting for each other than these models take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def slow_disk(monkeypatch):
    disk = SlowDisk(monkeypatch)
    yield disk
    disk.is_open.set()


POLICIES = {
    "the latest": {},
    "all": {"save_top_k": -1, "every_n_train_steps": 3},
    "the best two and the last": {"monitor": "score", "save_top_k": 2, "save_last": True},
    "a link": {"monitor": "score", "save_last": "link"},
    "one name": {"monitor": "score", "save_top_k": 3, "filename": "best"},
    "weights only": {"save_weights_only": True, "save_last": True},
}


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_the_folder_ends_as_with_the_stock_plugin(tmp_path, slow_disk, policy):
    fit(TorchCheckpointIO(), ModelCheckpoint(tmp_path, **policy))
    stock = take_folder(tmp_path)
    fit(CheckpointIO(), ModelCheckpoint(tmp_path, **policy))
    assert stock and take_folder(tmp_path) == stock


def test_a_save_returns_before_it_is_durable_and_keeps_the_values_of_its_call():
    with Simulator() as sim, gpuio.Context() as ctx:
        sim.target("s3://bucket", latency=0.1)
        plugin, weights = CheckpointIO(ctx), torch.ones(1000)
        plugin.save_checkpoint({"weights": weights}, "s3://bucket/old.ckpt")
        assert sim.files() == []
        weights += 1
        plugin.save_checkpoint({"weights": weights}, "s3://bucket/new.ckpt")
        weights += 1
        plugin.remove_checkpoint("s3://bucket/old.ckpt")
        plugin.teardown()
        assert sim.files() == ["s3://bucket/new.ckpt"]
        sim.cut_power()
        assert (torch.load(io.BytesIO(sim.get("s3://bucket/new.ckpt")))["weights"] == 2).all()


def test_the_link_and_the_older_checkpoint_stay_while_a_save_is_in_flight(tmp_path, slow_disk):
    seen, plugin = [], CheckpointIO()

    def look(trainer, _):
        if trainer.current_epoch > 1:
            seen.append((sorted(os.listdir(tmp_path)), torch.load(tmp_path / "last.ckpt")["epoch"]))
        plugin.wait()

    keep = ModelCheckpoint(tmp_path, "{epoch}", save_last="link")
    fit(plugin, keep, LambdaCallback(on_train_epoch_start=look), epochs=4)
    assert seen == [(["epoch=0.ckpt", "last.ckpt"], 0), (["epoch=1.ckpt", "last.ckpt"], 1)]


@pytest.mark.parametrize("epochs", [3, 6])
def test_a_failed_save_is_raised_and_keeps_the_older_checkpoint(tmp_path, slow_disk, epochs):
    slow_disk.failing = [f"epoch={epoch}.ckpt" for epoch in range(2, 6)]
    with pytest.raises(OSError, match=r"(?s)No space left.*epoch=2\.ckpt was not saved"):
        fit(CheckpointIO(), ModelCheckpoint(tmp_path, "{epoch}", save_last="link"), epochs=epochs)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 1


@pytest.mark.parametrize("extra", [None, argparse.Namespace()])
def test_a_failed_write_is_raised_once_and_the_next_save_works(extra, caplog):
    with Simulator() as sim, gpuio.Context() as ctx:
        plugin, state = CheckpointIO(ctx), {"weights": torch.ones(10), "extra": extra}
        plugin.save_checkpoint(state, "s3://bucket/1.ckpt")
        sim.fail("s3://bucket/2.ckpt", errno.EIO)
        with pytest.raises(OSError, match="Input/output error"):
            plugin.save_checkpoint(state, "s3://bucket/2.ckpt")
            plugin.remove_checkpoint("s3://bucket/1.ckpt")
            plugin.wait()
        assert sim.files() == ["s3://bucket/1.ckpt"] and "2.ckpt was not saved" in caplog.text
        plugin.save_checkpoint(state, "s3://bucket/3.ckpt")
        plugin.remove_checkpoint("s3://bucket/1.ckpt")
        plugin.teardown()
        assert sim.files() == ["s3://bucket/3.ckpt"]


def test_an_exception_in_training_waits_for_the_saves(tmp_path, slow_disk):
    def fail(trainer, _):
        assert trainer.current_epoch < 2, "out of data"

    with pytest.raises(AssertionError, match="out of data"):
        stop = LambdaCallback(on_train_epoch_start=fail)
        fit(CheckpointIO(), ModelCheckpoint(tmp_path, "{epoch}"), stop)
    assert os.listdir(tmp_path) == ["epoch=1.ckpt"]


def test_a_save_after_training_or_before_a_requeue_is_there_on_return(tmp_path, slow_disk):
    plugin = CheckpointIO()
    plugin.save_checkpoint({}, tmp_path / "hpc_ckpt_1.ckpt")
    assert os.listdir(tmp_path) == ["hpc_ckpt_1.ckpt"]
    trainer = fit(plugin, enable_checkpointing=False, epochs=1)
    trainer.save_checkpoint(tmp_path / "new/final.pt")
    assert Model.load_from_checkpoint(tmp_path / "new/final.pt").hparams.width == 4


@pytest.mark.parametrize(("log_model", "top_k"), [("all", 1), (True, -1)])
def test_a_logger_that_uploads_each_checkpoint_finds_it(tmp_path, slow_disk, log_model, top_k):
    class Uploading(DummyLogger):
        _log_model = log_model

        def after_save_checkpoint(self, callback):
            found.append(os.path.exists(callback.best_model_path))

    found, keep = [], ModelCheckpoint(tmp_path, save_top_k=top_k)
    fit(CheckpointIO(), keep, logger=Uploading(), epochs=2)
    assert found == [True, True]


def test_without_symlinks_the_last_checkpoint_is_a_copy(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    fit(CheckpointIO(), ModelCheckpoint(tmp_path, "{epoch}", save_last="link"), epochs=2)
    found = take_folder(tmp_path)
    assert found == dict.fromkeys(["epoch=1.ckpt", "last.ckpt"], found["epoch=1.ckpt"])


def test_a_callback_still_works_without_a_trainer():
    (callback := ModelCheckpoint()).on_train_start(None, pl_module=None)
    assert callback._last_time_checked


def test_a_save_replaces_a_link_and_not_the_checkpoint_behind_it(tmp_path):
    torch.save({"step": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    plugin = CheckpointIO()
    plugin.save_checkpoint({"step": 2}, tmp_path / "last.ckpt")
    plugin.teardown()
    found = {path.name: torch.load(path)["step"] for path in tmp_path.iterdir()}
    assert found == {"best.ckpt": 1, "last.ckpt": 2}


@pytest.mark.parametrize("store", WRITABLE, indirect=True)
def test_training_resumes_over_every_transport(store, tmp_path):
    def keep_in(folder):
        return ModelCheckpoint(folder, "{epoch}", **POLICIES["the best two and the last"])

    fit(TorchCheckpointIO(), keep_in(tmp_path / "stock"), model=(whole := Model()))
    fit(CheckpointIO(store.ctx), keep_in(store.uri), epochs=3)
    epochs, keep, model = [], keep_in(store.uri), Model()
    note = LambdaCallback(on_train_epoch_start=lambda each, _: epochs.append(each.current_epoch))
    trainer = fit(CheckpointIO(store.ctx), keep, note, model=model, ckpt_path="last")
    assert epochs == [3, 4, 5] and plain(model.state_dict()) == plain(whole.state_dict())
    assert store.ctx.list(store.uri) == ["epoch=3.ckpt", "epoch=5.ckpt", "last.ckpt"]
    best = Model.load_from_checkpoint(keep.best_model_path)
    stock = Model.load_from_checkpoint(tmp_path / "stock/epoch=3.ckpt")
    assert plain(best.state_dict()) == plain(stock.state_dict())
    [tested] = trainer.test(model, BATCHES, ckpt_path="best", verbose=False)
    assert tested["sum"] == pytest.approx(stock.net[0].weight.sum().item())


@pytest.mark.parametrize("store", ["http", "hf"], indirect=True)
def test_a_stock_checkpoint_loads_from_the_web(store, tmp_path):
    fit(TorchCheckpointIO(), ModelCheckpoint(tmp_path / "run", "a"), epochs=1)
    loaded = CheckpointIO(store.ctx).load_checkpoint(f"{store.publish(tmp_path / 'run')}/a.ckpt")
    assert plain(loaded) == plain(TorchCheckpointIO().load_checkpoint(tmp_path / "run/a.ckpt"))


class Size(enum.IntEnum):
    SMALL = 1


class Settings(dict):
    pass


@pytest.mark.parametrize("extra", [Size.SMALL, Settings(depth=2), Path("/data")], ids=repr)
def test_hyperparameters_keep_their_types(tmp_path, extra):
    fit(CheckpointIO(), ModelCheckpoint(tmp_path, "a"), model=Model(extra=extra), epochs=1)
    model = Model.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    loaded = CheckpointIO().load_checkpoint(f"nvme://{tmp_path}/a.ckpt", weights_only=False)
    assert plain(model.hparams.extra) == plain(loaded["hyper_parameters"]["extra"]) == plain(extra)


def test_an_object_in_a_checkpoint_loads_only_if_pytorch_would_load_it(tmp_path):
    torch.save({"size": Size.SMALL}, path := tmp_path / "a.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="Size"):
        CheckpointIO().load_checkpoint(path)
    with torch.serialization.safe_globals([Size]):
        assert CheckpointIO().load_checkpoint(path)["size"] is Size.SMALL


def test_an_ordinary_checkpoint_needs_neither_torch_save_nor_torch_load(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "save", None)
    monkeypatch.setattr(torch, "load", None)
    fit(CheckpointIO(), ModelCheckpoint(tmp_path, "a", monitor="score"), epochs=1)
    resumed = fit(
        CheckpointIO(), ModelCheckpoint(tmp_path), ckpt_path=tmp_path / "a.ckpt", epochs=2
    )
    assert resumed.global_step == 4


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="storage_options"):
        CheckpointIO().save_checkpoint({}, tmp_path / "a.ckpt", storage_options={})
    with pytest.raises(FileNotFoundError, match=r"a\.ckpt"):
        CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(TypeError, match="blocking context"):
        CheckpointIO(gpuio.Context())


def test_a_plugin_that_has_saved_can_go_to_another_process(tmp_path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"step": 1}, tmp_path / "a.ckpt")
    plugin.wait()
    assert pickle.loads(pickle.dumps(plugin)).load_checkpoint(tmp_path / "a.ckpt") == {"step": 1}


TWO_RANKS = """
    import sys, torch
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
    from gpuio.integrations.lightning import CheckpointIO
    from tests.integrations.test_lightning import BATCHES, Model, trainer_for

    keep = ModelCheckpoint(sys.argv[1], "{epoch}", save_last="link")
    look = LambdaCallback(on_fit_end=lambda *_: Model.load_from_checkpoint(keep.last_model_path))
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "epochs": 3}
    trainer_for(CheckpointIO(), keep, look, **options).fit(model := Model(), BATCHES)
    saved = Model.load_from_checkpoint(keep.best_model_path)
    assert torch.equal(saved.net[0].weight, model.net[0].weight)

    # The program ends with a save and a removal in flight, and with no teardown.
    plugin = CheckpointIO()
    plugin.save_checkpoint({"w": torch.ones(1 << 22)}, f"{sys.argv[1]}/end.ckpt")
    plugin.remove_checkpoint(f"{sys.argv[1]}/last.ckpt")
"""


def test_two_ranks_find_the_last_checkpoint_and_the_exit_waits_for_a_save(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", textwrap.dedent(TWO_RANKS), tmp_path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **variables}, check=True, timeout=100)
    assert sorted(os.listdir(tmp_path)) == ["end.ckpt", "epoch=2.ckpt"]


def test_the_example(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/lightning_trainer.py")["main"](str(tmp_path))
    assert capsys.readouterr().out.endswith("average 1.00, and should be 1.\n")
    assert len(os.listdir(tmp_path)) == 3
