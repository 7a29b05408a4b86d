"""Saves as shards and an index, on each store."""

import errno

import pytest

import gpuio
from tests.checkpoints.test_sharded_save import check_saves_replace_each_other, state_of


@pytest.mark.objects
async def test_nested_state_is_saved_and_replaced(bucket, proxy):
    async with gpuio.Context(device="cpu", **bucket.behind(proxy)) as ctx:
        await ctx.save(f"{(folder := bucket.uri('model'))}/model.safetensors", state_of(9))
        await check_saves_replace_each_other(ctx, folder)


async def test_a_web_server_is_refused_before_any_request(ctx, proxy):
    with pytest.raises(OSError, match="does not support") as raised:
        await ctx.save(f"{proxy.url}/model", state_of(1), max_shard_bytes=1)
    assert raised.value.errno == errno.ENOTSUP and not proxy.seen
