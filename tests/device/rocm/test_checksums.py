"""A run's checksums for AMD's GPUs, which have no kernel."""

import numpy as np
import pytest

import gpuio
from tests.checkpoints.test_step_checksums import assert_checksums_as_documented, flip
from tests.device.rocm.amd import AmdArray
from tests.support import blank, noise, same

pytestmark = pytest.mark.usefixtures("hip")


@pytest.mark.parametrize("capture", [True, False])
async def test_a_step_is_checksummed_and_verified_through_the_host(ctx, tmp_path, capture):
    contents = {"a": noise(70_001), "b": noise(3, seed=1)}
    run = ctx.checkpoints(tmp_path)
    state = {name: AmdArray(each, device) for device, (name, each) in enumerate(contents.items())}
    await run.save(1, {**state, "host": np.arange(5)}, capture=capture)
    assert_checksums_as_documented(run.source(1))

    into = {name: AmdArray(blank(each.size)) for name, each in contents.items()}
    await run.load(into=into, names=into)
    assert all(same(into[name].get(), each) for name, each in contents.items())
    flip(run.source(1), "a", 70_000)
    with pytest.raises(gpuio.FormatError, match="'a' does not match"):
        await run.load(into=into, names=into)
