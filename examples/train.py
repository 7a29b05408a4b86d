"""A plain PyTorch training loop, fed by `gpuio.batches`, that checkpoints in the background.

One run trains to the end. Another stops in the middle of an epoch, resumes from its latest
checkpoint, and must reach the very same loss. It needs `pip install torch`.

    python examples/train.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import gpuio

ROWS, FEATURES, BATCH = 8192, 64, 128
EPOCHS, CHECKPOINT_EVERY, STOP_AT = 3, 50, 120
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(ctx: gpuio.BlockingContext, folder: Path, name: str, stop_at: int | None = None) -> float:
    """Train from the run's latest checkpoint, or from the start if it has none."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)
    ).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    run, step, saving = ctx.checkpoints(folder / name, keep=2), 0, None
    if run.latest() is not None:
        step = run.load(into={"model": model, "optimizer": optimizer, "step": 0})["step"]
        print(f"Resumed from step {step}.")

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
                saving = run.save(step, state, priority="background", wait=False)
            if step == stop_at:
                return loss.item()
        start = 0
    return loss.item()


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, FEATURES), np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3])

    with gpuio.Context(device=DEVICE) as ctx:  # Leaving the context waits for the last checkpoint.
        loss = train(ctx, folder, "whole")
        train(ctx, folder, "restarted", stop_at=STOP_AT)
    with gpuio.Context(device=DEVICE) as ctx:
        resumed = train(ctx, folder, "restarted")
    if resumed != loss:
        raise SystemExit(f"The loss was {loss}, but after resuming it is {resumed}.")
    print(f"The last loss is {loss:.6f}, with and without the restart.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
