"""`Context.stats`."""

import asyncio
import errno
import json
import time

from tests.support import MiB, blank

X = "manual://a/x"


async def test_stats_count_by_target_and_class_and_convert_to_json(ctx, device):
    done = ctx.read(X, blank(7), priority="urgent")
    device.finish()
    await done
    waiting = [ctx.read(X, blank(1)) for _ in range(3)]
    waiting.pop().cancel()
    stats = json.loads(json.dumps(ctx.stats(), allow_nan=False))
    urgent, normal, _ = stats["targets"]["a"].values()
    assert (urgent["requests"], urgent["bytes"], stats["bytes"]) == (1, 7, 7)
    assert 0 < urgent["latency_s"]["p50"] == urgent["latency_s"]["p99"] < time.monotonic()
    assert (normal["queue_depth"], normal["cancelled"], normal["latency_s"]["p50"]) == (2, 1, None)
    waiting.pop().cancel()
    device.finish(error=OSError(errno.EIO, "Input/output error"))
    await asyncio.gather(*waiting, return_exceptions=True)
    assert ctx.stats()["targets"]["a"]["normal"]["failed"] == 1


async def test_stats_count_the_reads_that_the_page_cache_answered_at_once(ctx, path):
    async with ctx.open(path) as handle:
        await handle.read(blank(10))
        await handle.read(blank(MiB))
    await ctx.read(path, blank(20))
    await ctx.read(f"nvme://{path}", blank(40))
    counts = {name: count for name, count in ctx.stats()["cache"].items() if count}
    assert counts == {"hits": 2, "hit_bytes": 30}
