"""`gpuio bench`: measures gpuio beside other libraries, and verifies every byte.

A *row* is one benchmark. `ROWS`, in _rows.py, maps the names that users type, such as
`model-load`, to the functions that measure them.
A row compares gpuio with *peers*, which are other libraries
that do the same work, or with a *ceiling*, which is what the hardware can do. A figure may have a
*bar*, which is the value that gpuio should reach. This package may import what `gpuio.cli` may.

The rows:

- _bulk_reads.py    a whole warm file to the GPU
- _from_c.py        the same read from the C program from_c.c
- _latency.py       urgent reads and deadlines, beside bulk reads
- _small_reads.py   many small reads
- _kv_cache.py      a paged KV cache, with a file for each block
- _small_files.py   thousands of new files
- _block_store.py   a block store
- _lmcache.py       LMCache's own benchmark of its adapters
- _disk.py          cold reads and durable writes of a file
- _raw_device.py    the same for a block device
- _regions.py       a pinned region of shared memory
- _remote.py        a server on loopback
- _libfabric.py     the same through libfabric
- _objects.py       object storage, by HTTP
- _arrays.py        on-demand arrays
- _chunked.py       zarr and HDF5
- _tokens.py        token windows, over shards and in a DataLoader
- _kernels.py       kernels that fault on such an array
- _models.py        loading and saving a model
- _pipelines.py     streams and batches
- _many_tensors.py  loading tens of thousands of tensors
- _capture.py       a save, until its tensors may change again
- _save_call.py     the call of a save of very many tensors
- _transformers.py  transformers' from_pretrained
- _torch_load.py    loading a file of torch.save
- _checksums.py     what a training run's checksums cost
- _distributed.py   distributed checkpoints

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
import tempfile
from pathlib import Path

import gpuio
from gpuio.cli import _arguments
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings, GiB, why_no_gpu
from gpuio.cli.bench._report import BenchReport, RowResults
from gpuio.cli.bench._rows import ROWS, choose


def configure(parser: _arguments.CommandParser) -> None:
    host_rows = ", ".join(key for key, row in ROWS.items() if not row.needs_gpu)
    parser.set_help(
        f"Measure gpuio beside its peers. Without a GPU, {host_rows} run.",
        {
            "gpuio bench --dir /data": "every row that can run",
            "gpuio bench file-read urgent-read --size 8GiB --json": "two of them, on a larger file",
        },
        "\n".join(["rows:", *(f"  {key:22}  {row.title}" for key, row in ROWS.items())]),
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
    keys, _ = choose(arguments.rows, no_gpu)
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
