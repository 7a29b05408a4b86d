"""Every call that takes a buffer, as a function of a context, a folder and 64 bytes of uint8."""

import numpy as np

REGION = "mem://localhost/exposed"


def _file(folder):
    np.save(folder / "x.npy", np.arange(64, dtype=np.uint8))
    return folder / "x.npy"


async def _read_by_handle(ctx, folder, buffer):
    async with ctx.open(_file(folder)) as handle:
        await handle.read(buffer)


async def _load(ctx, folder, buffer):
    await ctx.save(folder / "x.safetensors", {"x": np.arange(64, dtype=np.uint8)})
    await ctx.load(folder / "x.safetensors", into={"x": buffer})


async def _fetch(ctx, folder, buffer):
    async with ctx.array(_file(folder), device="cpu") as data:
        await data.fetch(slice(None), out=buffer)


async def _store(ctx, folder, buffer):
    async with ctx.array(_file(folder), mode="r+", device="cpu") as data:
        await data.store(slice(None), buffer)


async def _store_converted(ctx, folder, buffer):
    np.save(folder / "x.npy", np.zeros(64, np.float32))
    async with ctx.array(folder / "x.npy", mode="r+", device="cpu") as data:
        await data.store(slice(None), buffer)


async def _fetch_by_key(ctx, folder, buffer):
    np.save(folder / "x.npy", np.zeros(256, np.float32))
    async with ctx.array(folder / "x.npy", device="cpu") as data:
        await data.fetch(buffer)


async def _expose(ctx, folder, buffer):
    ctx.expose(REGION, buffer)


WRITING_CALLS = {
    "read": lambda ctx, folder, buffer: ctx.read(_file(folder), buffer),
    "handle": _read_by_handle,
    "read_many": lambda ctx, folder, buffer: ctx.read_many(_file(folder), [buffer], [0]),
    "read_rows": lambda ctx, folder, buffer: ctx.read_many(_file(folder), buffer, [0], rows=[63]),
    "load": _load,
    "fetch": _fetch,
}
"""These calls write to the buffer."""
READING_CALLS = {
    "write": lambda ctx, folder, buffer: ctx.write(folder / "out", buffer),
    "write_many": lambda ctx, folder, buffer: ctx.write_many(_file(folder), [buffer], [0]),
    "save": lambda ctx, folder, buffer: ctx.save(folder / "x.safetensors", {"x": buffer}),
    "store": _store,
    "store_converted": _store_converted,
    "key": _fetch_by_key,
    "expose": _expose,
}
"""These calls only read it."""
CALLS = WRITING_CALLS | READING_CALLS
