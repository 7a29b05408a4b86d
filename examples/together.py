"""One context does three jobs at once, and the urgent one keeps its deadlines.

- It loads a model from `gpuio serve`, in the background.
- It trains on shuffled batches, and checkpoints as it goes.
- It answers a lookup every 2 ms, each with a deadline, from the server that sends the model.

The arrays are CuPy's where there is a GPU, and else NumPy's.

    python examples/together.py
"""

import asyncio
import contextlib
import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gpuio

ROWS, FEATURES, BATCH = 65536, 256, 256
EPOCHS, CHECKPOINT_EVERY, LEARNING_RATE = 2, 64, 0.05
LAYERS, LAYER_SHAPE = 16, (2048, 2048)  # The model has 256 MiB.
PERIOD_S, DEADLINE_S = 0.002, 0.05


def descend(weights: Any, x: Any, y: Any) -> Any:
    """Take one step of gradient descent. Return the loss as an array, to avoid a GPU wait."""
    errors = x @ weights - y
    weights -= LEARNING_RATE * (errors @ x) / BATCH
    return (errors**2).mean()


async def train(ctx: gpuio.Context, batches: Callable, weights: Any, checkpoint: Path) -> Any:
    """Train, saving checkpoints in the background. Return the last loss."""
    steps = itertools.count(1)
    for epoch in range(EPOCHS):
        async for x, y in batches(epoch=epoch):
            loss = descend(weights, x, y)
            if (step := next(steps)) % CHECKPOINT_EVERY == 0:
                state = {"weights": weights, "step": step}
                await ctx.save(checkpoint, state, priority="background").captured
    return loss


async def look_up(
    ctx: gpuio.Context, users: gpuio.Handle, rows: Any, until: asyncio.Future
) -> list[float]:
    """Return how long after it was due each answer came, or infinity if it missed its deadline."""

    async def answer(user: int, due: float) -> float:
        row, deadline = rows[user], due + DEADLINE_S
        try:
            # No kernel uses the row, so the read need not wait for the training kernels.
            await users.read(
                row, user * row.nbytes, priority="urgent", deadline=deadline, after="idle"
            )
        except gpuio.DeadlineError:
            return np.inf
        return ctx.time() - due

    answers, due = [], ctx.time()
    async with asyncio.TaskGroup() as group:
        while not until.done() and len(answers) < ROWS:
            if (due := due + PERIOD_S) > ctx.time():
                await asyncio.sleep(due - ctx.time())
            answers.append(group.create_task(answer(len(answers), due)))
    return [task.result() for task in answers]


async def main(folder: Path, server: str) -> None:
    # Leaving the context waits for the last checkpoint.
    async with gpuio.Context() as ctx, ctx.open(f"{server}/users") as users:
        arrays = await ctx.array(folder / "x.npy"), await ctx.array(folder / "y.npy")
        batches = functools.partial(gpuio.batches, arrays, BATCH, shuffle=True)
        weights, rows = ctx.empty(FEATURES, np.float32), ctx.empty((ROWS, FEATURES), np.float32)
        weights[:] = 0

        # Anything that blocks the event loop delays the lookups. So first do everything that is
        # slow only once: compiling kernels, setting up routes, and, for a large read, connecting
        # and pinning.
        async for x, y in batches(epoch=0):
            descend(weights, x, y)
            break
        checkpoint = folder / "last.safetensors"
        await ctx.save(checkpoint, {"weights": weights, "step": 0})
        await users.read(rows[0], rows[0].nbytes)
        await users.read(ctx.empty(rows.nbytes))

        loading = ctx.load(f"{server}/model.safetensors", priority="background")
        work = asyncio.gather(loading, train(ctx, batches, weights, checkpoint))
        latencies_s = await look_up(ctx, users, rows, until=work)
        model, loss = await work
    async with gpuio.Context() as ctx:
        step = (await ctx.load(checkpoint))["step"]

    if any((layer != number).any() for number, layer in enumerate(model["layers"])):
        raise SystemExit("The model came wrong.")
    if any(rows[user, 0] != user for user, seconds in enumerate(latencies_s) if seconds < np.inf):
        raise SystemExit("A user got the row of another.")
    on_time = [seconds for seconds in latencies_s if seconds <= DEADLINE_S]
    total = len(latencies_s)
    print(f"{len(on_time)} of {total} lookups kept their deadline of {DEADLINE_S * 1e3:g} ms.")
    print(f"Half took under {np.median(latencies_s) * 1e3:.1f} ms.")
    print(f"The loss is {float(loss):.6f}, and the last checkpoint is of step {step}.")
    print(f"All {len(model['layers'])} layers came from the server.")


def prepare(folder: Path) -> None:
    x = np.random.default_rng(0).standard_normal((ROWS, FEATURES), np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", x[:, 0] - 2 * x[:, 1])
    np.arange(ROWS, dtype=np.float32).repeat(FEATURES).tofile(folder / "users")
    layers = [np.full(LAYER_SHAPE, number, np.float32) for number in range(LAYERS)]
    with gpuio.Context() as ctx:
        ctx.save(folder / "model.safetensors", {"layers": layers})


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Run `gpuio serve` on the folder, and yield its URL."""
    command = [sys.executable, "-m", "gpuio", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        with serving(Path(scratch)) as url:
            gpuio.run(main(Path(scratch), url))
