"""?numa= on a small node that has no CPU, so that no page lands there by chance."""

import errno
import mmap
import re
from pathlib import Path

import pytest

from tests.support import MiB, noise, run_python, same

KV = "mem://localhost/kv"
NODE = Path("/sys/devices/system/node/node1")

# This makes the OOM killer, if it runs, choose the child program and not pytest.
PRELUDE = f"""
        import asyncio, errno, pathlib, re, gpuio
        pathlib.Path("/proc/self/oom_score_adj").write_text("1000")
        KV, meminfo = {KV!r}, pathlib.Path("{NODE}/meminfo")
        free = int(re.search(r"MemFree: +(\\d+)", meminfo.read_text())[1]) << 10
"""


@pytest.fixture(autouse=True)
def _no_oom_kill(shm):
    def kills():
        return re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[1]

    assert not (NODE / "cpulist").read_text().strip()
    before = kills()
    yield
    assert kills() == before


def pages_by_node(view):
    # Touch each page, since numa_maps counts only those that are mapped in.
    view[:: mmap.PAGESIZE].sum()
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    (line,) = (line for line in lines if int(line.split()[0], 16) == view.ctypes.data)
    return {int(node): int(count) for node, count in re.findall(r" N(\d+)=(\d+)", line)}


@pytest.mark.parametrize(("option", "node"), [("", 0), ("?numa=0", 0), ("?numa=1", 1)])
async def test_every_page_of_a_written_region_is_on_its_node(ctx, option, node):
    await (request := ctx.write(KV + option, content := noise(16 * MiB + 1)))
    view = await ctx.map(KV)
    assert pages_by_node(view) == {node: 16 * MiB // mmap.PAGESIZE + 1}
    assert same(view, content) and request.route.reason is None


async def test_every_page_of_a_mapped_region_is_on_its_node(ctx):
    view = await ctx.map(f"{KV}?numa=1&fallback=false", 64 * MiB, create=True)
    assert pages_by_node(view) == {1: 64 * MiB // mmap.PAGESIZE}


async def test_a_region_larger_than_its_node_fails_and_leaves_nothing(ctx, shm):
    with pytest.raises(OSError, match=r"needs 300 MiB, but NUMA node 1 has [\d.]+ MiB") as caught:
        await ctx.map(f"{KV}?numa=1", 300 * MiB, create=True)
    assert caught.value.errno == errno.ENOMEM and not list(shm.iterdir())


def test_the_largest_region_that_a_node_is_said_to_have_room_for_fits():
    program = """
        with gpuio.Context(blocking=True) as ctx:
            for nbytes in range(free + (4 << 20), 0, -(1 << 20)):
                try:
                    ctx.map(f"{KV}?numa=1", nbytes, create=True)
                    break
                except OSError as error:
                    assert error.errno == errno.ENOMEM
        print(nbytes / free)
    """
    assert float(run_python(PRELUDE + program)) > 0.75


def test_of_two_regions_made_at_once_that_do_not_both_fit_one_fails():
    program = """
        async def main():
            async with gpuio.Context() as ctx:
                maps = [ctx.map(f"{KV}{n}?numa=1", free * 2 // 3, create=True) for n in (1, 2)]
                results = await asyncio.gather(*maps, return_exceptions=True)
            print(*sorted(getattr(result, "errno", 0) for result in results))
        asyncio.run(main())
    """
    assert run_python(PRELUDE + program) == f"0 {errno.ENOMEM}"


async def test_a_node_that_does_not_exist_is_an_error(ctx):
    with pytest.raises(ValueError, match="no NUMA node 2 with memory, only 0, 1"):
        await ctx.write(f"{KV}?numa=2", b"1")
    assert await ctx.list("mem://localhost/") == []
