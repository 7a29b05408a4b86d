"""Mistakes that a type checker must find. It reports any `type: ignore` that it does not need."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

import gpuio


async def in_an_async_context(ctx: gpuio.Context, buffer: bytearray) -> None:
    ctx.reed("x", buffer)  # type: ignore[attr-defined]
    ctx.read("x", buffer, size=1)  # type: ignore[call-arg]
    ctx.read("x", buffer, timeout="1s")  # type: ignore[arg-type]
    ctx.open("x", "a")  # type: ignore[arg-type]
    print(ctx.stat("x").size)  # type: ignore[attr-defined]
    print(ctx.stats()["request"])  # type: ignore[typeddict-item]
    await in_a_blocking_context(ctx, buffer)  # type: ignore[arg-type]


async def in_a_blocking_context(ctx: gpuio.BlockingContext, buffer: bytearray) -> None:
    await ctx.read("x", buffer)  # type: ignore[misc]
    ctx.read("x", buffer, size=1)  # type: ignore[call-overload]
    ctx.read("x", buffer, timeout="1s")  # type: ignore[call-overload]
    await ctx.aclose()  # type: ignore[attr-defined]
    await in_an_async_context(ctx, buffer)  # type: ignore[arg-type]


gpuio.Context(thread=2)  # type: ignore[call-overload]
