"""Trains a small language model on shuffled windows of token shards.

The run stops in the middle of its epoch, and goes on with a larger batch. It still sees each window
once. It needs `pip install torch`.

    python examples/token_shards.py
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch

import gpuio

VOCABULARY, CONTEXT, HELD_OUT = 64, 32, 100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_shards(folder: Path) -> None:
    """Write raw uint16 tokens. Each is one or two more than the last, so the best loss is ln 2."""
    random = np.random.default_rng(0)
    for number in range(20):
        steps = random.integers(1, 3, random.integers(2000, 8000))
        (steps.cumsum() % VOCABULARY).astype(np.uint16).tofile(folder / f"{number:03}.bin")


def loss_of(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    tokens = windows.long()
    logits = model(tokens[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main(folder: Path) -> None:
    write_shards(folder)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY)
    ).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)

    shards = sorted(folder.glob("*.bin"))
    with gpuio.open(shards, dtype="uint16", framework="torch", device=DEVICE) as tokens:
        # A window has one more token than the context, because the targets are shifted by one.
        windows = tokens.windows(CONTEXT + 1, CONTEXT)
        train, test = windows.rows(0, -HELD_OUT), windows.rows(-HELD_OUT, None)

        consumed = seen = 0  # A real run keeps `consumed` in its checkpoint.
        for batch_size, max_steps in [(16, 50), (64, None)]:
            epoch = gpuio.batches(train, batch_size, shuffle=True, epoch=0, consumed=consumed)
            for step, batch in enumerate(itertools.islice(epoch, max_steps), 1):
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                consumed, seen = epoch.consumed_after(step), seen + len(batch)
        print(f"Trained on {seen} of {len(train)} windows, from {len(shards)} shards.")
        print(f"The test loss is {loss_of(model, test[:]).item():.3f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
