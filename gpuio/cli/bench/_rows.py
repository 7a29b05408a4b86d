"""The table of rows: the name and the title of each, and what it needs of the machine."""

import difflib
import fnmatch
import importlib.util
import os
import shutil
from typing import NamedTuple

import gpuio
from gpuio.cli.bench import (
    _arrays,
    _batches,
    _block_store,
    _bulk_reads,
    _capture,
    _checksums,
    _chunked,
    _deadlines,
    _disk,
    _distributed,
    _from_c,
    _kernels,
    _kv_cache,
    _libfabric,
    _lmcache,
    _many_tensors,
    _model_load,
    _model_save,
    _nginx_reads,
    _raw_device,
    _regions,
    _remote,
    _save_call,
    _scattered_read,
    _slow_store_reads,
    _small_files,
    _small_reads,
    _streams,
    _tokens,
    _torch_load,
    _transformers,
    _urgent_reads,
)
from gpuio.cli.bench._row_process import RowFunction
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
    cores: int | None = None
    """How many cores the row's process may use, if not all."""

    def needs(self) -> str:
        """List what the row needs of a machine, for the manual."""
        special = {
            "a GPU": self.needs_gpu,
            "UCXX": self.needs_ucx,
            "libfabric": self.needs_libfabric,
            "the right to make a loop device": self.needs_loop_device,
        }
        named = [f"`{name}`" for name in (*self.packages, *self.programs)]
        *others, last = [*(what for what, needed in special.items() if needed), *named] or [""]
        return f"{', '.join(others)} and {last}" if others else last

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
JOBS = {
    "Read a file": {
        "file-read": BenchRow("A warm file to the GPU", _bulk_reads.warm_file_to_gpu),
        "file-read-from-c": BenchRow(
            "A warm file, read from a C program",
            _from_c.warm_file_from_c,
            needs_gpu=False,
            programs=("cc",),
        ),
        "file-read-busy-loop": BenchRow(
            "A warm file to the GPU, while the event loop is busy",
            _bulk_reads.warm_file_on_busy_loop,
        ),
        "file-read-two-cores": BenchRow(
            "A warm file to the GPU, on two cores", _bulk_reads.warm_file_on_two_cores, cores=2
        ),
        "disk": BenchRow(
            "A cold read and a durable write, on nvme://",
            _disk.cold_read_and_durable_write,
            needs_gpu=False,
        ),
        "raw-device": BenchRow(
            "A read and a durable write of a raw loop device",
            _raw_device.sequential_read_and_write,
            needs_gpu=False,
            programs=("fio", "losetup"),
            needs_loop_device=True,
        ),
    },
    "Keep urgent reads fast": {
        "urgent-read": BenchRow(
            "Urgent reads beside a bulk read of a warm file", _urgent_reads.urgent_beside_bulk
        ),
        "urgent-read-busy-gpu": BenchRow(
            "Urgent reads beside a bulk read, while kernels fill the GPU",
            _urgent_reads.urgent_beside_kernels,
        ),
        "urgent-read-kvikio": BenchRow(
            "Urgent reads beside a bulk read, on the KvikIO engine", _urgent_reads.urgent_on_kvikio
        ),
        "deadlines": BenchRow(
            "The deadlines that small and large reads miss at 70% load", _deadlines.missed_deadlines
        ),
    },
    "Read and write many small pieces": {
        "small-reads": BenchRow(
            "Warm 4 KiB reads to the GPU, from 64 tasks", _small_reads.small_reads_to_gpu
        ),
        "small-reads-host": BenchRow(
            "Warm 4 KiB reads to host memory, from 64 tasks",
            _small_reads.small_reads_to_host,
            needs_gpu=False,
        ),
        "medium-reads": BenchRow(
            "Warm 256 KiB reads to the GPU, from 64 tasks", _small_reads.medium_reads_to_gpu
        ),
        "scattered-read": BenchRow(
            "65,536 pieces of a warm file, in one read_many", _scattered_read.scattered_pieces
        ),
        "small-file-writes": BenchRow(
            "4,096 new files of 128 KiB, from host memory",
            _small_files.write_new_files,
            needs_gpu=False,
        ),
    },
    "Load a model": {
        "model-load": BenchRow(
            "A warm Llama-shaped safetensors file to PyTorch",
            _model_load.load_warm,
            packages=LOADER_PACKAGES,
        ),
        "model-load-cold": BenchRow(
            "A cold Llama-shaped safetensors file to PyTorch",
            _model_load.load_cold,
            packages=LOADER_PACKAGES,
        ),
        "model-load-experts": BenchRow(
            "A warm mixture of experts, of 18,432 tensors, to PyTorch",
            _many_tensors.load_experts,
            packages=LOADER_PACKAGES,
        ),
        "model-load-tiny": BenchRow(
            "30,000 tiny tensors to NumPy",
            _many_tensors.load_tiny_tensors,
            needs_gpu=False,
            packages=("safetensors",),
        ),
        "model-load-pt": BenchRow(
            "A warm .pt file to the GPU", _torch_load.load_warm, packages=("torch",)
        ),
        "from-pretrained": BenchRow(
            "A warm Llama to the GPU, by transformers' from_pretrained",
            _transformers.from_pretrained,
            packages=("torch", "transformers", "accelerate"),
        ),
    },
    "Checkpoint a run": {
        "model-save": BenchRow(
            "A save of a Llama-shaped model, until it is durable",
            _model_save.save,
            packages=LOADER_PACKAGES[:2],
        ),
        "checkpoint-capture": BenchRow(
            "A save of 2 GB, until the tensors may change again",
            _capture.save_until_captured,
            packages=("torch",),
        ),
        "checkpoint-call": BenchRow(
            "The call that starts a save of 18,432 tensors",
            _save_call.save_call,
            packages=("torch",),
        ),
        "checkpoint-checksums": BenchRow(
            "A checkpoint's load and capture, with and without checksums",
            _checksums.checksum_costs,
            packages=("torch",),
        ),
        "dcp-load": BenchRow(
            "A warm distributed checkpoint, by dcp.load", _distributed.load, packages=("torch",)
        ),
        "dcp-save": BenchRow(
            "A distributed checkpoint, by dcp.save and dcp.async_save",
            _distributed.save,
            packages=("torch",),
        ),
    },
    "Offload a KV cache": {
        "kv-read": BenchRow(
            "A paged KV cache from 1,024 warm files, in one request",
            _kv_cache.read_in_one_request,
            programs=("cc",),
        ),
        "kv-read-per-file": BenchRow(
            "A paged KV cache from 1,024 warm files, a request for each",
            _kv_cache.read_file_by_file,
        ),
        "kv-write": BenchRow(
            "A paged KV cache to 1,024 new files, in one request",
            _kv_cache.write_in_one_request,
            programs=("cc",),
        ),
        "blocks-memory": BenchRow("A block store in pinned memory", _block_store.pinned_memory),
        "blocks-warm": BenchRow("A block store in a warm folder", _block_store.warm_folder),
        "blocks-cold": BenchRow(
            "A block store in a cold folder", _block_store.cold_folder, needs_gpu=False
        ),
        "blocks-latency": BenchRow(
            "Restores of 16 blocks from a block store, beside spills",
            _block_store.restores_beside_spills,
        ),
        "blocks-match": BenchRow(
            "A match of 1,000 keys among a million in a block store",
            _block_store.match_and_restart,
            needs_gpu=False,
        ),
        "lmcache": BenchRow(
            "LMCache's own benchmark of its adapters, on a warm folder",
            _lmcache.bench_l2,
            needs_gpu=False,
            packages=("torch", "lmcache"),
        ),
    },
    "Feed training": {
        "array-lookup": BenchRow(
            "65,536 random rows of a warm array, none in gpuio's cache", _arrays.warm_rows
        ),
        "array-lookup-cached": BenchRow(
            "65,536 random rows of an array, all in gpuio's cache", _arrays.cached_rows
        ),
        "array-lookup-cold": BenchRow(
            "Random rows of a cold array, on nvme://", _arrays.cold_rows, needs_gpu=False
        ),
        "array-scan": BenchRow(
            "A scan of a cold array, beside as much compute", _arrays.cold_scan, needs_gpu=False
        ),
        "array-dataloader": BenchRow(
            "An array in PyTorch's DataLoader",
            _tokens.in_a_dataloader,
            needs_gpu=False,
            packages=("torch",),
        ),
        "token-windows": BenchRow(
            "Shuffled windows of tokens, over 256 shards",
            _tokens.windows_over_shards,
            needs_gpu=False,
        ),
        "shuffled-batches": BenchRow(
            "Shuffled batches of warm 4 KiB rows", _batches.shuffled_batches, packages=("torch",)
        ),
        "stream": BenchRow(
            "A stream of a warm file, beside as much compute",
            _streams.stream_beside_compute,
            needs_gpu=False,
        ),
        "three-streams": BenchRow(
            "Three streams of a warm file at once", _streams.three_streams, needs_gpu=False
        ),
    },
    "Read scientific arrays": {
        "zarr-read": BenchRow(
            "A whole warm zarr array, sharded and compressed with zstd",
            _chunked.whole_zarr,
            needs_gpu=False,
            packages=ZARR_PACKAGES,
        ),
        "zarr-boxes": BenchRow(
            "Random small boxes of a warm zarr array",
            _chunked.zarr_boxes,
            needs_gpu=False,
            packages=ZARR_PACKAGES,
        ),
        "hdf5-read": BenchRow(
            "A whole warm HDF5 data set, compressed with gzip",
            _chunked.whole_hdf5,
            needs_gpu=False,
            packages=("h5py",),
        ),
    },
    "Read from a kernel": {
        "kernel-fault-latency": BenchRow(
            "A running kernel's fault on a warm 4 KiB page", _kernels.fault_latency
        ),
        "kernel-fault-rate": BenchRow(
            "Faults on warm 4 KiB pages, from a grid that fills the GPU", _kernels.fault_rate
        ),
        "kernel-second-pass": BenchRow(
            "A kernel's second pass over pages that are on the GPU", _kernels.second_pass
        ),
    },
    "Use object storage": {
        "http-read": BenchRow(
            "A warm file from nginx to the GPU, by HTTP", _nginx_reads.nginx_by_http, programs=NGINX
        ),
        "https-read": BenchRow(
            "A warm file from nginx to the GPU, by HTTPS",
            _nginx_reads.nginx_by_https,
            programs=NGINX,
        ),
        "object-read": BenchRow(
            "An object and a model, from a server that is as slow as S3",
            _slow_store_reads.from_slow_store,
            packages=("torch",),
            programs=("cc",),
        ),
        "object-urgent-read": BenchRow(
            "Urgent reads beside bulk, from a server as slow as S3",
            _slow_store_reads.urgent_beside_slow_store,
            programs=("cc",),
        ),
    },
    "Serve between machines": {
        "remote-read": BenchRow(
            "A server's warm file, by TCP", _remote.warm_file_by_tcp, needs_gpu=False
        ),
        "remote-urgent-read": BenchRow(
            "Urgent reads beside a bulk read of a server's warm file",
            _remote.urgent_remote_reads,
            needs_gpu=False,
        ),
        "remote-tls": BenchRow(
            "Bulk and urgent reads of a server's warm file, through TLS",
            _remote.encrypted_reads,
            needs_gpu=False,
        ),
        "remote-scattered-read": BenchRow(
            "16,384 pieces of a server's warm file, in one read_many",
            _remote.scattered_remote_pieces,
            needs_gpu=False,
        ),
        "remote-gpu-array": BenchRow(
            "Another process's GPU array, by UCX", _remote.exposed_array_by_ucx, needs_ucx=True
        ),
        "remote-libfabric": BenchRow(
            "A server's region and warm file to host memory, by libfabric",
            _libfabric.warm_reads_by_libfabric,
            needs_gpu=False,
            programs=("fi_pingpong",),
            needs_libfabric=True,
        ),
    },
    "Share memory": {
        "region-copy": BenchRow("1 GiB between a pinned region and the GPU", _regions.whole_region),
        "region-scatter": BenchRow(
            "4,096 scattered blocks between a pinned region and the GPU", _regions.scattered_blocks
        ),
        "region-urgent-read": BenchRow(
            "Urgent reads of a pinned region, beside a bulk read", _regions.urgent_region_reads
        ),
    },
}
"""The rows by their names, under the job of the user that they measure."""
ROWS = {name: row for rows in JOBS.values() for name, row in rows.items()}


def choose(patterns: list[str], no_gpu: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the rows to run, in the order given, and the reason for each row that is left out.

    A pattern is a row's name, or has wildcards, as "model-*" does. No patterns mean every row.
    Rows that cannot run on this machine are left out, unless a pattern has no others.
    """
    reasons: dict[str, str | None] = {}
    for pattern in patterns or ["*"]:
        names = fnmatch.filter(ROWS, pattern)
        if not names:
            raise ValueError(f"unknown row {pattern!r}: {_suggestion(pattern)}")
        reasons |= {name: ROWS[name].why_unavailable(no_gpu) for name in names}
        if all(reasons[name] for name in names):
            raise gpuio.UnavailableError(f"the row {names[0]} {reasons[names[0]]}")
    left_out = {name: reason for name, reason in reasons.items() if reason}
    return [name for name in reasons if name not in left_out], left_out


def _suggestion(unknown: str) -> str:
    word = unknown.lower()
    containing = [name for name in ROWS if word in name and len(word) > 1]
    nearest = containing[:3] or difflib.get_close_matches(word, ROWS)
    listing = "gpuio bench --help lists the rows"
    return f"did you mean {' or '.join(nearest)}? ({listing})" if nearest else listing
