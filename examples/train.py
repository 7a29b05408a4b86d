"""A plain PyTorch training loop, fed by `gpuio.batches`, that checkpoints in the background.

It trains once to the end. It then resumes from a checkpoint in the middle of an epoch, and must
reach the very same loss. It needs `pip install torch`.

    python examples/train.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import gpuio

ROWS, FEATURES, BATCH = 8192, 64, 128
EPOCHS, CHECKPOINT_EVERY = 3, 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(ctx: gpuio.Context, folder: Path, resume_from: Path | None = None) -> float:
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)
    ).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step, saving = 0, None
    if resume_from:
        state = ctx.load(resume_from, framework="torch")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]

    arrays = tuple(ctx.array(folder / name, framework="torch") for name in ("x.npy", "y.npy"))
    first_epoch, start = divmod(step, len(gpuio.batches(arrays, BATCH)))
    for epoch in range(first_epoch, EPOCHS):
        for x, y in gpuio.batches(arrays, BATCH, shuffle=True, epoch=epoch, start=start):
            loss = torch.nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            if saving:
                # The next step changes the weights, so the save must have copied them by now.
                saving.captured.result()
            optimizer.step()
            if (step := step + 1) % CHECKPOINT_EVERY == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "step": step,
                }
                path = folder / f"step-{step}.safetensors"
                saving = ctx.save(path, state, priority="background", wait=False)
        start = 0
    return loss.item()


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, FEATURES), np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3])

    with gpuio.Context(device=DEVICE) as ctx:  # Leaving the context waits for the last checkpoint.
        loss = train(ctx, folder)
    with gpuio.Context(device=DEVICE) as ctx:
        resumed = train(ctx, folder, folder / f"step-{2 * CHECKPOINT_EVERY}.safetensors")
    if resumed != loss:
        raise SystemExit(f"The loss was {loss}, but after resuming it is {resumed}.")
    print(f"The last loss is {loss:.6f}, with and without the restart.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
