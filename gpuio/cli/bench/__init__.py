"""`gpuio bench`: measures gpuio beside other libraries, and verifies every byte.

A *row* is one benchmark. `ROWS` maps the ids that users type (A to Z9, as in docs/performance.md)
to the functions that measure them. A row compares gpuio with *peers*, which are other libraries
that do the same work, or with a *ceiling*, which is what the hardware can do. A figure may have a
*bar*, which is the value that gpuio should reach. This package may import what `gpuio.cli` may.

The rows:

- _bulk_reads.py    a whole warm file to the GPU (A to C)
- _from_c.py        the same read from the C program from_c.c (A1)
- _latency.py       urgent reads and deadlines, beside bulk reads (D to G)
- _small_reads.py   many small reads (H, H1, I and K)
- _kv_cache.py      a paged KV cache, with a file for each block (I1 to I3)
- _small_files.py   thousands of new files (I4)
- _block_store.py   a block store (I5 to I9)
- _lmcache.py       LMCache's own benchmark of its adapters (I10)
- _disk.py          cold reads and durable writes of a file (J)
- _raw_device.py    the same for a block device (J1)
- _regions.py       a pinned region of shared memory (L to N)
- _remote.py        a server on loopback (O to R)
- _libfabric.py     the same through libfabric (O1)
- _objects.py       object storage, by HTTP (R1 to R4)
- _arrays.py        on-demand arrays (S to V)
- _chunked.py       zarr and HDF5 (V1 to V3)
- _tokens.py        token windows, over shards and in a DataLoader (V4 and V5)
- _kernels.py       kernels that fault on such an array (W to Y)
- _models.py        loading and saving a model (Z1 to Z3)
- _pipelines.py     streams and batches (Z4 to Z6)
- _many_tensors.py  loading tens of thousands of tensors (Z7 and Z8)
- _capture.py       a save, until its tensors may change again (Z9)
- _save_call.py     the call of a save of very many tensors (Z15)
- _transformers.py  transformers' from_pretrained (Z10)
- _torch_load.py    loading a file of torch.save (Z11)
- _checksums.py     what a training run's checksums cost (Z14)
- _distributed.py   distributed checkpoints (Z12 and Z13)

What they share:

- _fixture.py         the file, timing and verification
- _model_file.py      a safetensors file that holds the same bytes
- _many_files.py      many small files that hold the same bytes
- _trials.py          the trials that several rows run
- _load_generator.py  requests on a timetable, and their latencies
- _compute.py         kernels that stand in for an application's work
- _direct_io.py       IO past the page cache, and eviction from it
- _subprocesses.py    a row, or its other end, in another process
- _http_servers.py    nginx, and slow_store.c, a server that is as slow as S3
- _report.py          the figures, as text or JSON
- _aio_baseline.py, _cuda_baseline.py with cuda_baseline.c, _kvikio_baseline.py,
  _loader_baselines.py and _network_baselines.py run the peers and the ceilings
"""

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
    _block_store,
    _bulk_reads,
    _capture,
    _checksums,
    _chunked,
    _disk,
    _distributed,
    _from_c,
    _kernels,
    _kv_cache,
    _latency,
    _libfabric,
    _lmcache,
    _many_tensors,
    _models,
    _objects,
    _pipelines,
    _raw_device,
    _regions,
    _remote,
    _save_call,
    _small_files,
    _small_reads,
    _tokens,
    _torch_load,
    _transformers,
)
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings, GiB, why_no_gpu
from gpuio.cli.bench._report import BenchReport, RowResults
from gpuio.cli.bench._subprocesses import RowFunction
from gpuio.transports.remote import backends, ucx


class BenchRow(NamedTuple):
    title: str
    measure: RowFunction
    needs_gpu: bool = True
    needs_ucx: bool = False
    packages: tuple[str, ...] = ()
    """The Python packages of its peers, which must be installed."""
    programs: tuple[str, ...] = ()
    """The programs that must be in PATH."""
    needs_loop_device: bool = False
    needs_libfabric: bool = False

    def why_unavailable(self, no_gpu: str | None) -> str | None:
        """Return what this machine lacks for the row, or None if the row can run."""
        if self.needs_gpu and no_gpu:
            return f"needs a GPU: {no_gpu}"
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            return f"needs its peers: pip install {' '.join(missing)}"
        if self.needs_libfabric and not backends.binding_path():
            return f"needs libfabric: {backends.HOW_TO_INSTALL}"
        if missing := [name for name in self.programs if not shutil.which(name)]:
            return f"needs the program {missing[0]}"
        if self.needs_loop_device and not os.access("/dev/loop-control", os.W_OK):
            return "needs the right to make a loop device"
        no_ucx = self.needs_ucx and ucx.why_missing()
        return f"needs UCX: {no_ucx}" if no_ucx else None


LOADER_PACKAGES = ("torch", "safetensors", "instanttensor", "fastsafetensors")
ZARR_PACKAGES = ("tensorstore", "numcodecs", "google_crc32c")
NGINX = ("nginx", "openssl")
ROWS = {
    "A": BenchRow("Warm file to GPU", _bulk_reads.warm_file_to_gpu),
    "A1": BenchRow("A, from C", _from_c.warm_file_from_c, needs_gpu=False, programs=("cc",)),
    "B": BenchRow(
        "A, while the loop runs Python in 5 ms steps", _bulk_reads.warm_file_on_busy_loop
    ),
    "C": BenchRow("A, on two cores", _bulk_reads.warm_file_on_two_cores),
    "D": BenchRow("Urgent 64 KiB reads beside A", _latency.urgent_beside_bulk),
    "E": BenchRow("D, while kernels fill the GPU", _latency.urgent_beside_kernels),
    "F": BenchRow('D, with engine="kvikio"', _latency.urgent_on_kvikio),
    "G": BenchRow("Deadlines at 70% load", _latency.missed_deadlines),
    "H": BenchRow("64 tasks, warm 4 KiB reads to GPU", _small_reads.small_reads_to_gpu),
    "H1": BenchRow("64 tasks, warm 256 KiB reads to GPU", _small_reads.medium_reads_to_gpu),
    "I": BenchRow("read_many, 65,536 warm pieces", _small_reads.scattered_pieces),
    "I1": BenchRow(
        "A paged KV cache from 1,024 warm files, in one request",
        _kv_cache.read_in_one_request,
        programs=("cc",),
    ),
    "I2": BenchRow("I1, with a request for each file", _kv_cache.read_file_by_file),
    "I3": BenchRow(
        "That cache to new files, in one request", _kv_cache.write_in_one_request, programs=("cc",)
    ),
    "I4": BenchRow(
        "4,096 new files of 128 KiB, from the host", _small_files.write_new_files, needs_gpu=False
    ),
    "I5": BenchRow("A block store in pinned memory", _block_store.pinned_memory),
    "I6": BenchRow("A block store in a warm folder", _block_store.warm_folder),
    "I7": BenchRow("A block store in a cold folder", _block_store.cold_folder, needs_gpu=False),
    "I8": BenchRow("Restores of 16 blocks beside spills", _block_store.restores_beside_spills),
    "I9": BenchRow(
        "A match of 1,000 keys among a million", _block_store.match_and_restart, needs_gpu=False
    ),
    "I10": BenchRow(
        "lmcache bench l2, on a warm folder",
        _lmcache.bench_l2,
        needs_gpu=False,
        packages=("torch", "lmcache"),
    ),
    "J": BenchRow(
        "Cold read and durable write on nvme://", _disk.cold_read_and_durable_write, needs_gpu=False
    ),
    "J1": BenchRow(
        "A raw loop device",
        _raw_device.sequential_read_and_write,
        needs_gpu=False,
        programs=("fio", "losetup"),
        needs_loop_device=True,
    ),
    "K": BenchRow(
        "64 tasks, warm 4 KiB reads to host", _small_reads.small_reads_to_host, needs_gpu=False
    ),
    "L": BenchRow("1 GiB between a pinned region and the GPU", _regions.whole_region),
    "M": BenchRow("4,096 scattered 32 KiB blocks of that region", _regions.scattered_blocks),
    "N": BenchRow("Urgent 64 KiB reads of that region", _regions.urgent_region_reads),
    "O": BenchRow("Warm remote file, by TCP", _remote.warm_file_by_tcp, needs_gpu=False),
    "O1": BenchRow(
        "A remote region and a warm remote file to host, by libfabric's tcp provider",
        _libfabric.warm_reads_by_libfabric,
        needs_gpu=False,
        programs=("fi_pingpong",),
        needs_libfabric=True,
    ),
    "P": BenchRow(
        "Another process's GPU array, by UCX", _remote.exposed_array_by_ucx, needs_ucx=True
    ),
    "Q": BenchRow(
        "Urgent remote 64 KiB reads beside O", _remote.urgent_remote_reads, needs_gpu=False
    ),
    "Q1": BenchRow("O and Q, encrypted", _remote.encrypted_reads, needs_gpu=False),
    "R": BenchRow(
        "Remote read_many, 16,384 warm pieces", _remote.scattered_remote_pieces, needs_gpu=False
    ),
    "R1": BenchRow("Warm file from nginx to GPU, by http", _objects.nginx_by_http, programs=NGINX),
    "R2": BenchRow("R1, by https", _objects.nginx_by_https, programs=NGINX),
    "R3": BenchRow(
        "From a server like S3: 30 ms to the first byte, 90 MB/s for each connection",
        _objects.from_slow_store,
        packages=("torch",),
        programs=("cc",),
    ),
    "R4": BenchRow(
        "Urgent 64 KiB reads beside that", _objects.urgent_beside_slow_store, programs=("cc",)
    ),
    "S": BenchRow("65,536 random rows of a warm array, not cached", _arrays.warm_rows),
    "T": BenchRow("S, all cached, with the indices on the GPU", _arrays.cached_rows),
    "U": BenchRow("S, cold, on nvme://", _arrays.cold_rows, needs_gpu=False),
    "V": BenchRow("A cold scan of an array, beside compute", _arrays.cold_scan, needs_gpu=False),
    "V1": BenchRow(
        "A warm sharded zstd zarr", _chunked.whole_zarr, needs_gpu=False, packages=ZARR_PACKAGES
    ),
    "V2": BenchRow(
        "Random small boxes of that", _chunked.zarr_boxes, needs_gpu=False, packages=ZARR_PACKAGES
    ),
    "V3": BenchRow(
        "A warm gzip HDF5 data set", _chunked.whole_hdf5, needs_gpu=False, packages=("h5py",)
    ),
    "V4": BenchRow(
        "Shuffled token windows over 256 shards", _tokens.windows_over_shards, needs_gpu=False
    ),
    "V5": BenchRow(
        "An array in a DataLoader", _tokens.in_a_dataloader, needs_gpu=False, packages=("torch",)
    ),
    "W": BenchRow("A running kernel's fault on a warm 4 KiB page", _kernels.fault_latency),
    "X": BenchRow("W, from a full grid", _kernels.fault_rate),
    "Y": BenchRow("A kernel's second pass over pages that it has", _kernels.second_pass),
    "Z1": BenchRow(
        "A warm Llama-shaped safetensors file to PyTorch",
        _models.load_warm,
        packages=LOADER_PACKAGES,
    ),
    "Z2": BenchRow("Z1, cold", _models.load_cold, packages=LOADER_PACKAGES),
    "Z3": BenchRow("Saving that model", _models.save, packages=LOADER_PACKAGES[:2]),
    "Z4": BenchRow(
        "A stream beside as much compute", _pipelines.stream_beside_compute, needs_gpu=False
    ),
    "Z5": BenchRow("Three streams at once", _pipelines.three_streams, needs_gpu=False),
    "Z6": BenchRow(
        "Shuffled batches of warm 4 KiB rows", _pipelines.shuffled_batches, packages=("torch",)
    ),
    "Z7": BenchRow(
        "A warm mixture of experts, of 18,432 tensors, to PyTorch",
        _many_tensors.load_experts,
        packages=LOADER_PACKAGES,
    ),
    "Z8": BenchRow(
        "30,000 tiny tensors to NumPy",
        _many_tensors.load_tiny_tensors,
        needs_gpu=False,
        packages=("safetensors",),
    ),
    "Z9": BenchRow(
        "A save of 2 GB, until it is captured", _capture.save_until_captured, packages=("torch",)
    ),
    "Z10": BenchRow(
        "The model of Z1, by transformers' from_pretrained",
        _transformers.from_pretrained,
        packages=("torch", "transformers", "accelerate"),
    ),
    "Z11": BenchRow("A warm .pt file to GPU", _torch_load.load_warm, packages=("torch",)),
    "Z14": BenchRow(
        "A run's step, with and without checksums", _checksums.checksum_costs, packages=("torch",)
    ),
    "Z12": BenchRow("dcp.load of Z1's model, warm", _distributed.load, packages=("torch",)),
    "Z13": BenchRow("dcp.save and dcp.async_save of it", _distributed.save, packages=("torch",)),
    "Z15": BenchRow(
        "The call of a save of 18,432 tensors",
        _save_call.save_call,
        packages=("torch",),
    ),
}


def configure(parser: _arguments.CommandParser) -> None:
    host_rows = ", ".join(key for key, row in ROWS.items() if not row.needs_gpu)
    parser.set_help(
        f"Measure gpuio beside its peers. Without a GPU, {host_rows} run.",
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
    if size < MIN_FILE_BYTES or min(arguments.runs, arguments.samples) < 1:
        raise ValueError(
            f"--size must be at least {MIN_FILE_BYTES >> 20}MiB; --runs and --samples, 1"
        )
    if not Path(arguments.dir).is_dir():
        raise ValueError(f"--dir: {arguments.dir} is not a folder")

    size -= size % MIN_FILE_BYTES
    with tempfile.TemporaryDirectory(prefix="gpuio-bench-", dir=arguments.dir) as name:
        folder = Path(name).resolve()
        fixture = BenchFixture(
            BenchSettings(folder, size, arguments.runs, arguments.samples, not no_gpu)
        )
        report = BenchReport(fixture, no_gpu, len(keys) + 1, arguments.json)
        report.announce("Writing the file")
        fixture.make_file()
        for key in keys:
            report.announce(f"Measuring {key}")
            results = RowResults(ROWS[key].title)
            fixture.warm_page_cache()
            gpuio.run(ROWS[key].measure(fixture, results))
            report.add(key, results)
    report.finish()
    return 0


def _chosen_rows(given: list[str], no_gpu: str | None) -> list[str]:
    """Return the ids of the rows that were named, or else of all that can run.

    Ids may be separated by commas or run together, as in "AD" or "z1,z2".
    """
    keys = [key for word in given for key in re.findall(r"[^,]\d*", word.upper())]
    for key in keys:
        if key not in ROWS:
            raise ValueError(f"unknown row {key!r}: the rows are {', '.join(ROWS)}")
        if reason := ROWS[key].why_unavailable(no_gpu):
            raise gpuio.UnavailableError(f"row {key} {reason}")
    return list(dict.fromkeys(keys)) or [
        k for k, r in ROWS.items() if not r.why_unavailable(no_gpu)
    ]
