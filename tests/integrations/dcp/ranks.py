"""The program that test_ranks.py runs under torchrun, with 2 ranks and then 3: `ranks.py DIR`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map

import gpuio
from gpuio.integrations.dcp import StorageReader, StorageWriter
from tests.integrations.dcp.states import assert_same, numbered

FOLDER = Path(sys.argv[1])


class Training:
    """An FSDP2 model and its optimizer. The last layer leaves all ranks but one an empty shard."""

    def __init__(self, mesh, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(700, 500), torch.nn.BatchNorm1d(500), torch.nn.Linear(500, 1)
        self.model = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * seed)
        self.step()

    def step(self):
        self.model(numbered(4, 700).sin()).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)

    def gathered(self):
        def whole(value):
            value = value.full_tensor() if isinstance(value, DTensor) else value
            return value.clone() if isinstance(value, torch.Tensor) else value

        return tree_map(whole, self.state_dict())


class FailingWriter(StorageWriter):
    """On rank 1, the write goes to a folder that is not there."""

    def _write_file(self, name, contents):
        return super()._write_file(f"missing/{name}" if dist.get_rank() else name, contents)


def save_with_two_ranks(mesh):
    training = Training(mesh, seed=1)
    state, expected = {"training": training}, training.gathered()
    if not dist.get_rank():
        torch.save(expected, FOLDER / "expected.pt")
    dcp.save(state, storage_writer=StorageWriter(FOLDER / "ours"))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(FOLDER / "stock"))
    group = dist.new_group()
    saving = dcp.async_save(
        state, storage_writer=StorageWriter(FOLDER / "async"), process_group=group
    )
    training.step()
    saving.result()

    for name in ("ours", "failed"):
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.save(state, storage_writer=FailingWriter(FOLDER / name))
        assert list(caught.value.failures) == [1]
    assert not (FOLDER / "failed/.metadata").exists()

    table = distribute_tensor(numbered(50, 70), mesh, [Shard(1)])
    dcp.async_save({"table": table}, storage_writer=StorageWriter(FOLDER / "columns")).result()


def load_and_compare(mesh, group):
    expected = torch.load(FOLDER / "expected.pt")
    for name in ("ours", "async"):
        training, reader = Training(mesh, seed=2), dcp.FileSystemReader(FOLDER / name)
        dcp.load({"training": training}, storage_reader=reader, process_group=group)
        assert_same(training.gathered(), expected)

    for name in ("ours", "stock"):
        training = Training(mesh, seed=2)
        with gpuio.Context() as context:
            reader = StorageReader(FOLDER / name, context=context)
            dcp.load({"training": training}, storage_reader=reader, process_group=group)
            bytes_read = context.stats()["bytes"]
        assert_same(training.gathered(), expected)
        leaves = tree_leaves(training.state_dict())
        own_bytes = sum(each.to_local().nbytes for each in leaves if isinstance(each, DTensor))
        assert own_bytes < bytes_read < own_bytes + 250_000, (own_bytes, bytes_read)

    for placement in (Shard(0), Shard(1), Replicate()):
        table = distribute_tensor(torch.zeros(50, 70), mesh, [placement])
        reader = StorageReader(FOLDER / "columns")
        dcp.load({"table": table}, storage_reader=reader, process_group=group)
        assert_same(table.full_tensor(), numbered(50, 70))


dist.init_process_group("gloo")
everyone = DeviceMesh.from_group(dist.group.WORLD, "cpu")
if dist.get_world_size() == 2:
    save_with_two_ranks(everyone)
else:
    load_and_compare(everyone, None)
    alone = dist.new_group([0])
    if not dist.get_rank():
        load_and_compare(DeviceMesh.from_group(alone, "cpu"), alone)
runpy.run_path("examples/fsdp_checkpoint.py")["train"](str(FOLDER / "example"), "cpu")
dist.destroy_process_group()
