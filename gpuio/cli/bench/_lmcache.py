"""LMCache's own benchmark, `lmcache bench l2`, on gpuio's adapter and on its two file adapters."""

import contextlib
import importlib
import io
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from gpuio.cli.bench._fixture import BenchFixture, KiB, MiB, WrongBytesError
from gpuio.cli.bench._report import RowResults

WORKS = {"256 KiB": (32, 256 * KiB), "8 MiB": (8, 8 * MiB)}
"""How many objects a task has, and their size. The first is the benchmark's default."""
MAX_ROUNDS = 16
OPERATIONS = ("Store", "Load")

AdapterSpec = Callable[[str], dict[str, Any]]
"""A function that returns LMCache's configuration of an adapter on a folder."""


async def bench_l2(fixture: BenchFixture, results: RowResults) -> None:
    """Run `lmcache bench l2` on gpuio's adapter, and on LMCache's `fs` and `fs_native`.

    A task stores 32 objects of 256 KiB, or 8 of 8 MiB, from host memory to a new folder. Another
    loads them back from the page cache, and the bytes are verified. A rate is the median of the
    runs' median rounds, and the adapters take turns. `fs_native` has the best of three settings of
    its threads. Before each run, as much memory as it needs is touched and freed. The peers have no
    checksums, no index and no capacity.
    """
    quiet = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "ERROR"}
    with mock.patch.dict(os.environ, quiet, LMCACHE_DISABLE_BANNER="1"):
        results.notes.append(f"LMCache {importlib.import_module('lmcache').__version__}")
        for work, (count, nbytes) in WORKS.items():
            if count * nbytes > fixture.size:
                results.notes.append(f"--size is too small for objects of {work}.")
                continue
            rates = _median_rates(fixture, count, nbytes)
            for operation in OPERATIONS:
                name = f"{operation.lower()}, {work}"
                ours = rates["gpuio"][operation]
                native = max(
                    rates[each][operation] for each in rates if each.startswith("fs_native")
                )
                plain = rates["fs"][operation]
                for adapter, rate in {"gpuio": ours, "fs_native": native, "fs": plain}.items():
                    results.add(f"{name}: {adapter}", rate, "GB/s")
                results.add(f"{name}: gpuio / best", ours / max(native, plain), "x", at_least=1.2)


def _adapters(capacity: int) -> dict[str, AdapterSpec]:
    def native(**options: int) -> AdapterSpec:
        return lambda folder: {"type": "fs_native", "base_path": folder, **options}

    cores = len(os.sched_getaffinity(0))
    return {
        "gpuio": lambda folder: {
            "type": "plugin",
            "module_path": "gpuio.integrations.lmcache",
            "class_name": "GpuioL2Adapter",
            "adapter_params": {"tiers": {folder: capacity}},
        },
        "fs": lambda folder: {"type": "fs", "base_path": folder},
        "fs_native": native(),
        "fs_native, a thread for each core": native(num_workers=cores, num_read_workers=cores),
        "fs_native, no read threads": native(num_workers=cores, num_read_workers=0),
    }


def _median_rates(fixture: BenchFixture, count: int, nbytes: int) -> dict[str, dict[str, float]]:
    """Return each adapter's rate for each operation. The adapters take turns."""
    rounds = min(max(fixture.size // (count * nbytes) - 1, 1), MAX_ROUNDS)
    adapters = _adapters(capacity=2 * (rounds + 1) * count * nbytes)
    runs = [
        {name: _run(fixture, spec, count, nbytes, rounds) for name, spec in adapters.items()}
        for _ in range(fixture.settings.runs)
    ]
    return {
        name: {each: statistics.median(run[name][each] for run in runs) for each in OPERATIONS}
        for name in adapters
    }


def _run(
    fixture: BenchFixture, spec: AdapterSpec, count: int, nbytes: int, rounds: int
) -> dict[str, float]:
    """Run the command once on a new folder, and return the rates of its median rounds."""
    # A virtual machine returns free memory to its host, and the first write to such a page is about
    # twenty times slower. Without this, an adapter's rate would depend on what ran before it.
    np.ones(3 * (rounds + 1) * count * nbytes, np.uint8)
    with tempfile.TemporaryDirectory(dir=fixture.settings.folder) as folder:
        output = Path(folder, "report.json")
        words = [
            *("bench", "l2", "--l2-adapter", json.dumps(spec(f"{folder}/kv"))),
            *(f"--num-keys={count}", f"--data-size-kb={nbytes // KiB}", f"--rounds={rounds}"),
            *("--lookup-max-hit-rate=1", "--no-skip-verify", "--l1-align-bytes=4096"),
            *("--format=json", f"--output={output}"),
        ]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                importlib.import_module("lmcache.cli.main").main(words)
        except SystemExit as error:
            raise WrongBytesError(f"lmcache bench l2 failed on {words[3]}") from error
        metrics = json.loads(output.read_text())["metrics"]
    sections = {each["operation"]: each for each in metrics.values() if "operation" in each}
    if any(each["total_success"] != rounds * count for each in sections.values()):
        raise WrongBytesError(f"lmcache bench l2 lost objects on {words[3]}")
    return {each: count * nbytes * 1e3 / sections[each]["duration_p50_ms"] for each in OPERATIONS}
