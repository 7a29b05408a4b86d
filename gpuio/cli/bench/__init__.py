"""`gpuio bench`: each row's work, beside the ceiling and the peers, with every byte verified."""

import argparse
import importlib.util
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpuio
from gpuio.cli import _arguments
from gpuio.cli.bench import (
    _arrays,
    _bulk_reads,
    _disk,
    _from_c,
    _kernels,
    _latency,
    _libfabric,
    _models,
    _pipelines,
    _raw_device,
    _regions,
    _remote,
    _small_reads,
)
from gpuio.cli.bench._fixture import MIN_SIZE, GiB, Rig, Settings, why_no_gpu
from gpuio.cli.bench._report import Report, Results
from gpuio.cli.bench._subprocesses import Measure
from gpuio.transports.remote import backends, ucx


class Row(NamedTuple):
    title: str
    measure: Measure
    needs_gpu: bool = True
    needs_ucx: bool = False
    peers: tuple[str, ...] = ()
    """Packages that must be installed."""
    programs: tuple[str, ...] = ()
    needs_loops: bool = False
    needs_libfabric: bool = False

    def obstacle(self, no_gpu: str | None) -> str | None:
        if self.needs_gpu and no_gpu:
            return f"needs a GPU: {no_gpu}"
        if lacking := [name for name in self.peers if not importlib.util.find_spec(name)]:
            return f"needs its peers: pip install {' '.join(lacking)}"
        if self.needs_libfabric and not backends.shim_path():
            return f"needs libfabric: {backends.HOW_TO_INSTALL}"
        if lacking := [name for name in self.programs if not shutil.which(name)]:
            return f"needs the program {lacking[0]}"
        if self.needs_loops and not os.access("/dev/loop-control", os.W_OK):
            return "needs the right to make a loop device"
        no_ucx = self.needs_ucx and ucx.why_missing()
        return f"needs UCX: {no_ucx}" if no_ucx else None


LOADERS = ("torch", "safetensors", "instanttensor", "fastsafetensors")
ROWS = {
    "A": Row("Warm file to GPU", _bulk_reads.warm_file),
    "A1": Row("A, from C", _from_c.warm_file, needs_gpu=False, programs=("cc",)),
    "B": Row("A, while the loop runs Python in 5 ms steps", _bulk_reads.busy_loop),
    "C": Row("A, on two cores", _bulk_reads.two_cores),
    "D": Row("Urgent 64 KiB reads beside A", _latency.beside_bulk),
    "E": Row("D, while kernels fill the GPU", _latency.beside_kernels),
    "F": Row('D, with engine="kvikio"', _latency.on_kvikio),
    "G": Row("Deadlines at 70% load", _latency.deadlines),
    "H": Row("64 tasks, warm 4 KiB reads to GPU", _small_reads.to_gpu),
    "I": Row("read_many, 65,536 warm pieces", _small_reads.scattered),
    "J": Row("Cold read and durable write on nvme://", _disk.direct, needs_gpu=False),
    "J1": Row(
        "A raw loop device",
        _raw_device.sequential,
        False,
        programs=("fio", "losetup"),
        needs_loops=True,
    ),
    "K": Row("64 tasks, warm 4 KiB reads to host", _small_reads.to_host, needs_gpu=False),
    "L": Row("1 GiB between a pinned region and the GPU", _regions.whole),
    "M": Row("4,096 scattered 32 KiB blocks of that region", _regions.scattered),
    "N": Row("Urgent 64 KiB reads of that region", _regions.urgent),
    "O": Row("Warm remote file, by TCP", _remote.warm_file, needs_gpu=False),
    "O1": Row(
        "A remote region and a warm remote file to host, by libfabric's tcp provider",
        _libfabric.warm_reads,
        needs_gpu=False,
        programs=("fi_pingpong",),
        needs_libfabric=True,
    ),
    "P": Row("Another process's GPU array, by UCX", _remote.exposed_array, needs_ucx=True),
    "Q": Row("Urgent remote 64 KiB reads beside O", _remote.urgent, needs_gpu=False),
    "R": Row("Remote read_many, 16,384 warm pieces", _remote.scattered, needs_gpu=False),
    "S": Row("65,536 random rows of a warm array, not cached", _arrays.warm_rows),
    "T": Row("S, all cached, with the indices on the GPU", _arrays.cached_rows),
    "U": Row("S, cold, on nvme://", _arrays.cold_rows, needs_gpu=False),
    "V": Row("A cold scan of an array, beside compute", _arrays.cold_scan, needs_gpu=False),
    "W": Row("A running kernel's fault on a warm 4 KiB page", _kernels.one_fault),
    "X": Row("W, from a full grid", _kernels.full_grid),
    "Y": Row("A kernel's second pass over pages that it has", _kernels.second_pass),
    "Z1": Row("A warm Llama-shaped safetensors file to PyTorch", _models.warm, peers=LOADERS),
    "Z2": Row("Z1, cold", _models.cold, peers=LOADERS),
    "Z3": Row("Saving that model", _models.saving, peers=LOADERS[:2]),
    "Z4": Row("A stream beside as much compute", _pipelines.beside_compute, needs_gpu=False),
    "Z5": Row("Three streams at once", _pipelines.three_streams, needs_gpu=False),
    "Z6": Row("Shuffled batches of warm 4 KiB rows", _pipelines.shuffled, peers=("torch",)),
}


def configure(parser: _arguments.Parser) -> None:
    on_the_host = ", ".join(key for key, row in ROWS.items() if not row.needs_gpu)
    parser.explain(
        f"Measure gpuio beside its peers. Without a GPU, {on_the_host} run.",
        {
            "gpuio bench --dir /data": "every row that can run",
            "gpuio bench A D --size 8GiB --json": "two of them, on a larger file",
        },
        "\n".join(["rows:", *(f"  {key:2}  {row.title}" for key, row in ROWS.items())]),
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all that can run")
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure (default: .)")
    parser.add_argument(
        "--size", type=_arguments.size(), help="of the file (default: 4GiB, or 1GiB without a GPU)"
    )
    parser.add_argument("--runs", type=int, default=5, help="behind each rate (default: 5)")
    parser.add_argument("--samples", type=int, default=2000, help="behind each percentile (2000)")
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    no_gpu = why_no_gpu()
    keys = _chosen_rows(arguments.rows, no_gpu)
    size = (GiB if no_gpu else 4 * GiB) if arguments.size is None else arguments.size
    if size < MIN_SIZE or min(arguments.runs, arguments.samples) < 1:
        raise ValueError(f"--size must be at least {MIN_SIZE >> 20}MiB; --runs and --samples, 1")
    if not Path(arguments.dir).is_dir():
        raise ValueError(f"--dir: {arguments.dir} is not a folder")

    size -= size % MIN_SIZE
    with tempfile.TemporaryDirectory(prefix="gpuio-bench-", dir=arguments.dir) as name:
        folder = Path(name).resolve()
        rig = Rig(Settings(folder, size, arguments.runs, arguments.samples, not no_gpu))
        report = Report(rig, no_gpu, len(keys) + 1, arguments.json)
        report.announce("Writing the file")
        rig.make_file()
        for key in keys:
            report.announce(f"Measuring {key}")
            results = Results(ROWS[key].title)
            rig.warm()
            gpuio.run(ROWS[key].measure(rig, results))
            report.add(key, results)
    report.finish()
    return 0


def _chosen_rows(given: list[str], no_gpu: str | None) -> list[str]:
    keys = [key for word in given for key in re.findall(r"[^,]\d*", word.upper())]
    for key in keys:
        if key not in ROWS:
            raise ValueError(f"unknown row {key!r}: the rows are {', '.join(ROWS)}")
        if obstacle := ROWS[key].obstacle(no_gpu):
            raise gpuio.UnavailableError(f"row {key} {obstacle}")
    return list(dict.fromkeys(keys)) or [k for k, r in ROWS.items() if not r.obstacle(no_gpu)]
