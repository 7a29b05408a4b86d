"""One context does three jobs at once, and the urgent one keeps its deadlines.

- It loads a model from `gpuio serve`, in the background.
- It trains on shuffled batches, and checkpoints as it goes.
- It answers a lookup every 2 ms, each with a deadline, from the server that sends the model.

The arrays are CuPy's where there is a GPU, and else NumPy's.

    python examples/together.py
"""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpuio

ROWS, FEATURES, BATCH = 65536, 256, 256
EPOCHS, CHECKPOINT_EVERY, LEARNING_RATE = 2, 64, 0.05
LAYERS, LAYER_SHAPE = 16, (2048, 2048)  # a model of 256 MiB
PERIOD_S, DEADLINE_S = 0.002, 0.05


async def train(ctx: gpuio.Context, folder: Path) -> float:
    """A linear model, by gradient descent. Gives the last loss."""
    arrays = await ctx.array(folder / "x.npy"), await ctx.array(folder / "y.npy")
    weights, steps = ctx.empty(FEATURES, np.float32), itertools.count(1)
    weights[:] = 0
    for epoch in range(EPOCHS):
        async for x, y in gpuio.batches(arrays, BATCH, shuffle=True, epoch=epoch):
            errors = x @ weights - y
            weights -= LEARNING_RATE * (errors @ x) / BATCH
            if (step := next(steps)) % CHECKPOINT_EVERY == 0:
                state = {"weights": weights, "step": step}
                await ctx.save(folder / "last.safetensors", state, priority="background").captured
    return float((errors**2).mean())


async def look_up(ctx: gpuio.Context, users: gpuio.Handle, until: asyncio.Future) -> list[float]:
    """Gives how long after it was due each answer came: infinity, if it missed its deadline."""
    rows = ctx.empty((ROWS, FEATURES), np.float32)  # once: an allocation can wait for the load

    async def answer(user: int, due: float) -> float:
        row = rows[user]
        try:
            await users.read(row, user * row.nbytes, priority="urgent", deadline=due + DEADLINE_S)
        except gpuio.DeadlineError:
            return np.inf
        if row[0] != user:
            raise SystemExit(f"User {user} got the row of {row[0]}.")
        return ctx.time() - due

    answers, due = [], ctx.time()
    async with asyncio.TaskGroup() as group:
        while not until.done():
            if (due := due + PERIOD_S) > ctx.time():
                await asyncio.sleep(due - ctx.time())
            answers.append(group.create_task(answer(len(answers) % ROWS, due)))
    return [task.result() for task in answers]


async def main(folder: Path, server: str) -> None:
    # Leaving the context waits for the last checkpoint.
    async with gpuio.Context() as ctx, ctx.open(f"{server}/users") as users:
        await users.read(ctx.empty(FEATURES))  # the first read sets up its route
        loading = ctx.load(f"{server}/model.safetensors", priority="background")
        work = asyncio.gather(loading, train(ctx, folder))
        waits_s = await look_up(ctx, users, until=work)
        model, loss = await work
    async with gpuio.Context() as ctx:
        step = (await ctx.load(folder / "last.safetensors"))["step"]

    if any((layer != number).any() for number, layer in enumerate(model["layers"])):
        raise SystemExit("The model came wrong.")
    kept = [seconds for seconds in waits_s if seconds <= DEADLINE_S]
    print(f"{len(kept)} of {len(waits_s)} lookups kept their deadline of {DEADLINE_S * 1e3:g} ms.")
    print(f"Half took under {np.median(waits_s) * 1e3:.1f} ms.")
    print(f"The loss is {loss:.6f}, and the last checkpoint is of step {step}.")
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
    """Gives the URL that the server prints."""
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
