"""The benchmark of many small pieces of a file in one request."""

import functools
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench._fixture import BenchFixture, KiB
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import read_many_trial

SCATTERED_PIECES = 65536
PIECE_RATE_BARS = {4 * KiB: 5, 512: 11}
"""For each size of a piece, the millions of pieces per second that gpuio should reach."""


async def scattered_pieces(fixture: BenchFixture, results: RowResults) -> None:
    """Read 65,536 random pieces into shuffled rows with one `read_many`.

    The pieces have 4 KiB, and then 512 B. The peer is `cupy.asarray(memmap[ids])`.

    The limit is the CPUs' copying, which begins once the table of pieces is built.
    """
    async with gpuio.Context() as ctx, ctx.open(fixture.path) as handle:
        for nbytes, bar in PIECE_RATE_BARS.items():
            table = np.memmap(fixture.path, np.uint8, "r").reshape(-1, nbytes)
            blocks = fixture.xp.empty((SCATTERED_PIECES, nbytes), np.uint8)
            trials = {
                "name": read_many_trial(
                    fixture, blocks, functools.partial(ctx.read_many, fixture.path)
                ),
                "handle": read_many_trial(fixture, blocks, handle.read_many),
                "peer": read_many_trial(
                    fixture, blocks, functools.partial(_from_memmap, fixture, table)
                ),
            }
            rates = await fixture.median_rates(trials)
            results.add(f"{nbytes} B, by name", rates["name"], "M/s", at_least=bar)
            results.add(f"{nbytes} B, on a handle", rates["handle"], "M/s")
            results.add(f"{nbytes} B, cupy.asarray(memmap[ids])", rates["peer"], "M/s")


def _from_memmap(fixture: BenchFixture, table: Any, blocks: Any, offsets: Any, rows: Any) -> None:
    blocks[fixture.xp.asarray(rows)] = fixture.xp.asarray(table[offsets // table.shape[1]])
    fixture.synchronize()
