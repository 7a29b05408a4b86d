"""`gpuio bench`: measures gpuio beside other libraries, and verifies every byte.

A *row* is one benchmark. It compares gpuio with *peers*, which are other libraries that do the same
work, or with a *ceiling*, which is what the hardware can do. A figure may have a *bar*, which is
the value that gpuio should reach. The docstring of a row's function gives its method, and the
manual shows it. This package may import what `gpuio.cli` may.

A run:

- _rows.py         the table of rows: their names, titles and needs
- _row_process.py  measures a row in a process of its own
- _report.py       what a row reports
- _recorder.py     prints the figures, and writes the report

The rows:

- _bulk_reads.py        a whole warm file to the GPU
- _from_c.py            the same read from the C program from_c.c
- _disk.py              cold reads and durable writes of a file
- _raw_device.py        the same for a block device
- _urgent_reads.py      urgent reads beside bulk reads
- _deadlines.py         missed deadlines under a steady load
- _small_reads.py       many small reads, each a request
- _scattered_read.py    many small pieces in one request
- _small_files.py       thousands of new files
- _model_load.py        loading a model
- _many_tensors.py      loading tens of thousands of tensors
- _torch_load.py        loading a file of torch.save
- _transformers.py      transformers' from_pretrained
- _model_save.py        saving a model
- _capture.py           a save, until its tensors may change again
- _save_call.py         the call of a save of very many tensors
- _checksums.py         what a training run's checksums cost
- _distributed.py       distributed checkpoints
- _kv_cache.py          a paged KV cache, with a file for each block
- _block_store.py       a block store
- _lmcache.py           LMCache's own benchmark of its adapters
- _arrays.py            on-demand arrays
- _tokens.py            token windows, over shards and in a DataLoader
- _batches.py           shuffled batches
- _streams.py           streams
- _chunked.py           zarr and HDF5
- _kernels.py           kernels that fault on an array
- _nginx_reads.py       reads by HTTP and HTTPS
- _slow_store_reads.py  reads from a server that is as slow as S3
- _remote.py            a gpuio server on loopback
- _libfabric.py         the same through libfabric
- _regions.py           a pinned region of shared memory

What they share:

- _fixture.py         the file, timing and verification
- _model_file.py      a safetensors file that holds the same bytes
- _llama.py           the shapes of the usual model
- _many_files.py      many small files that hold the same bytes
- _trials.py          the trials that several rows run
- _load_generator.py  requests on a timetable, and their latencies
- _compute.py         kernels that stand in for an application's work
- _direct_io.py       IO past the page cache, and eviction from it
- _peer_process.py    the other end of a row's connection
- _http_servers.py    nginx, and slow_store.c, the server that is as slow as S3
- _aio_baseline.py, _cuda_baseline.py with cuda_baseline.c, _kvikio_baseline.py,
  _loader_baselines.py and _network_baselines.py run the peers and the ceilings
"""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuio.cli import _arguments
from gpuio.cli.bench import _row_process
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings, GiB, why_no_gpu
from gpuio.cli.bench._recorder import BenchRecorder
from gpuio.cli.bench._rows import JOBS, ROWS, choose

MAX_TIMEOUT_S = 1_000_000


def configure(parser: _arguments.CommandParser) -> None:
    listing = []
    for job, rows in JOBS.items():
        listing += [f"{job}:"]
        listing += [
            f"{' ' if row.needs_gpu else '+'} {name:22}{row.title}" for name, row in rows.items()
        ]
        listing += [""]
    parser.set_help(
        "Measure gpuio beside its peers. A row is one benchmark, and those that are marked + below "
        "need no GPU. If a row fails, the others still run, and the exit status is 1. A figure "
        "that misses its bar does not change the status.",
        {
            "gpuio bench --dir /data": "every row that can run",
            "gpuio bench model-load 'kv-*'": "some of them",
            "gpuio bench --output run.json --resume": "those that run.json still lacks",
        },
        "\n".join(listing),
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help="a name or a pattern (default: all that can run)"
    )
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure (default: .)")
    parser.add_argument(
        "--size", type=_arguments.size(), help="of the file (default: 4GiB, or 1GiB without a GPU)"
    )
    parser.add_argument("--runs", type=int, default=5, help="behind each rate (default: 5)")
    parser.add_argument("--samples", type=int, default=2000, help="behind each percentile (2000)")
    parser.add_argument(
        "--timeout", type=float, default=900, metavar="SECONDS", help="for each row (default: 900)"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write the report as JSON, after each figure"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip the rows that --output has finished, and try those that failed last",
    )
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    no_gpu = why_no_gpu()
    names, skipped = choose(arguments.rows, no_gpu)
    size = (GiB if no_gpu else 4 * GiB) if arguments.size is None else arguments.size
    _check(arguments, size)

    with (
        _exit_on_signals(),
        tempfile.TemporaryDirectory(prefix="gpuio-bench-", dir=arguments.dir) as folder,
    ):
        size -= size % MIN_FILE_BYTES
        fixture = BenchFixture(
            BenchSettings(
                Path(folder).resolve(), size, arguments.runs, arguments.samples, not no_gpu
            )
        )
        recorder = BenchRecorder(fixture, no_gpu, arguments.json, arguments.output)
        if arguments.resume and arguments.output.exists():
            recorder.resume()
        names = [name for name in names if not recorder.is_finished(name)]
        # A row that hangs would otherwise use up every run that has a time limit.
        names.sort(key=recorder.was_begun)
        recorder.begin(skipped)
        try:
            _measure_rows(names, fixture, recorder, arguments.timeout)
        finally:
            recorder.end()
    if failed := [name for name in names if not recorder.is_finished(name)]:
        print(f"gpuio: of {len(names)} rows, these failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _check(arguments: argparse.Namespace, size: int) -> None:
    if size < MIN_FILE_BYTES:
        raise ValueError(f"--size must be at least {MIN_FILE_BYTES >> 20}MiB")
    if min(arguments.runs, arguments.samples) < 1:
        raise ValueError("--runs and --samples must be at least 1")
    if not 0 < arguments.timeout <= MAX_TIMEOUT_S:
        raise ValueError(f"--timeout must be more than 0, and at most {MAX_TIMEOUT_S:,} seconds")
    if not Path(arguments.dir).is_dir():
        raise ValueError(f"--dir: {arguments.dir} is not a folder")
    output = arguments.output
    if arguments.resume and not output:
        raise ValueError("--resume needs --output")
    if output and not output.parent.is_dir():
        raise ValueError(f"--output: {output.parent} is not a folder")
    if output and output.exists() and not arguments.resume:
        raise ValueError(f"--output: {output} exists: add --resume to continue it, or remove it")


def _measure_rows(
    names: list[str], fixture: BenchFixture, recorder: BenchRecorder, timeout_s: float
) -> None:
    if names:
        recorder.announce("Writing the file ...")
        fixture.make_file()
    for number, name in enumerate(names, 1):
        recorder.announce(f"[{number}/{len(names)}] Measuring {name} ...")
        row = ROWS[name]
        updates = _row_process.measure(
            row.title, row.measure, fixture.settings, timeout_s, row.cores
        )
        with contextlib.closing(updates):
            for results in updates:
                recorder.update(name, results)
        if not recorder.is_finished(name):
            recorder.print_failure(name)
        _remove_leftovers(fixture)


def _remove_leftovers(fixture: BenchFixture) -> None:
    """Remove all but the fixture's file, so that a failed row leaves the next one a free disk."""
    for path in list(fixture.settings.folder.iterdir()):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path != Path(fixture.path):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Let a time limit or a lost terminal end the run as Ctrl-C does, with its files removed."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
