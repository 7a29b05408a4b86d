"""A training run's checkpoints in each store."""

import numpy as np
import pytest

import gpuio
from tests.support import MiB, noise

pytestmark = pytest.mark.objects


async def test_a_run_keeps_its_last_steps_and_verifies_them(bucket):
    bucket.put("run/notes.txt", b"mine")
    state = {"w": noise(20 * MiB), "b": np.arange(3)}  # The header's part is sent last.
    async with gpuio.Context(device="cpu", **bucket.options) as ctx:
        assert await ctx.checkpoints(bucket.uri("none")).latest() is None
        run = ctx.checkpoints(bucket.uri("run"), keep=2)
        savings = [run.save(step, {"step": step}) for step in (8, 9)] + [run.save(10, state)]
        for saving in savings:
            await saving
        kept = ["notes.txt", "step-10.safetensors", "step-9.safetensors"]
        assert (await ctx.list(bucket.uri("run")), await run.latest()) == (kept, 10)
        assert np.array_equal((await run.load())["w"], state["w"])

        content = bucket.get("run/step-10.safetensors")
        bucket.put("run/step-10.safetensors", content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(gpuio.FormatError, match="'w' does not match its checksum"):
            await run.load(slices={"w": np.s_[:10]})
        await run.remove(10)
        assert await run.load() == {"step": 9}


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
async def test_a_save_aborts_the_uploads_that_a_killed_run_has_left(bucket):
    uploads = bucket.server.front.uploads
    for number, key in enumerate(["run/step-7.safetensors", "run/video.mp4"]):
        uploads[f"{bucket.name}{number}"] = bucket.name, key, {}, {}
    async with gpuio.Context(**bucket.options) as ctx:
        await ctx.checkpoints(bucket.uri("run")).save(7, {"step": 7})
    assert [key for name, key, *_ in uploads.values() if name == bucket.name] == ["run/video.mp4"]
