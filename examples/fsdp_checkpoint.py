"""FSDP2 training that checkpoints in the background, and resumes with any number of ranks.

Each run trains for 20 more steps, from the folder's checkpoint if there is one. The folder may be a
path or a URI, such as s3://bucket/run. It needs `pip install torch`.

    torchrun --standalone --nproc-per-node 2 examples/fsdp_checkpoint.py /tmp/run
    torchrun --standalone --nproc-per-node 3 examples/fsdp_checkpoint.py /tmp/run
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gpuio.integrations.dcp import StorageReader, StorageWriter

STEPS, CHECKPOINT_EVERY, FEATURES = 20, 10, 64


def has_checkpoint(folder: str) -> bool:
    try:
        StorageReader(folder).read_metadata()
    except FileNotFoundError:
        return False
    return True


def train(folder: str, device: str) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 100), torch.nn.ReLU(), torch.nn.Linear(100, 1)
    ).to(device)
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # A save in the background needs a process group that training does not use.
    group = dist.new_group(backend="gloo")

    def state_at(step: int) -> dict[str, object]:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "step": step}

    state, saving = state_at(0), None
    if has_checkpoint(folder):
        dcp.load(state, storage_reader=StorageReader(folder))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    first = state["step"] + 1
    for step in range(first, first + STEPS):
        x = torch.randn(32, FEATURES, generator=torch.Generator().manual_seed(step)).to(device)
        loss = torch.nn.functional.mse_loss(model(x), x[:, :1] * 2 + x[:, 1:2])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % CHECKPOINT_EVERY == 0:
            if saving:
                saving.result()  # This raises if the last save has failed.
            writer = StorageWriter(folder)
            saving = dcp.async_save(state_at(step), storage_writer=writer, process_group=group)
    saving.result()
    if dist.get_rank() == 0:
        print(f"After steps {first} to {step}, the loss is {loss.item():.4f}.")


if __name__ == "__main__":
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    try:
        train(sys.argv[1], "cuda" if has_gpus else "cpu")
    finally:
        dist.destroy_process_group()
