"""`ctx.write(exclusive=True)` makes a file only under a name that is free."""

import asyncio
import os

import pytest

import gpuio
from tests.support import until


@pytest.mark.parametrize("is_remote", [False, True])
async def test_just_one_of_several_writers_succeeds(tmp_path, remote, is_remote):
    (tmp_path / "new").mkdir()
    source = f"{remote if is_remote else tmp_path}/new/x"
    async with gpuio.Context() as ctx:
        writes = [ctx.write(source, bytes([number]), exclusive=True) for number in range(8)]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        assert [type(each) for each in outcomes].count(FileExistsError) == 7
        with pytest.raises(FileExistsError):
            await ctx.write(source, b"later", exclusive=True)
        with pytest.raises(ValueError, match="not a patch"):
            ctx.write(source, b"patch", 0, exclusive=True)
    assert (tmp_path / "new/x").read_bytes() == bytes([outcomes.index(1)])
    # A server drops a refused file after its reply, and on some file systems that file has a name.
    await until(lambda: os.listdir(tmp_path / "new") == ["x"])


async def test_the_simulator_lets_just_one_succeed(sim):
    sim.put("/data/other", b"")
    async with gpuio.Context() as ctx:
        writes = [ctx.write("/data/x", b"x", exclusive=True) for _ in range(3)]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert [type(each) for each in outcomes].count(FileExistsError) == 2
