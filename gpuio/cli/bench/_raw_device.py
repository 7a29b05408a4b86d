"""The benchmark of a raw block device, which is a loop device that it makes itself."""

import contextlib
import itertools
import json
import os
import subprocess
from collections.abc import Iterator

import gpuio
from gpuio.cli.bench._direct_io import DIRECT_IO_SETTINGS, direct_io, evict
from gpuio.cli.bench._fixture import BenchFixture, GiB, Trial, timed
from gpuio.cli.bench._report import RowResults
from gpuio.device import aligned_empty

MAX_DEVICE_BYTES = GiB
FIO_SETTINGS = list(itertools.product(("io_uring", "libaio"), ("1m", "4m", "16m"), (8, 32)))
HUGE_PAGE_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""This puts fio's buffers on huge pages, where gpuio's buffer is. On small pages the kernel splits
each request, and fio can be four times slower.
"""


async def sequential_read_and_write(fixture: BenchFixture, results: RowResults) -> None:
    """Read 1 GiB of a loop device to host memory and write it durably, beside fio.

    fio has the best of io_uring and libaio, of blocks of 1 to 16 MiB, and of two depths. Its
    buffers are on huge pages, as gpuio's are.
    """
    buffer, image = aligned_empty(min(fixture.size, MAX_DEVICE_BYTES)), f"{fixture.path}-image"
    direct_io(fixture.path, buffer, False, *DIRECT_IO_SETTINGS[0])
    direct_io(image, buffer, True, *DIRECT_IO_SETTINGS[0])
    evict(image)
    with _loop_device(image) as device:
        async with gpuio.Context() as ctx:

            async def write() -> float:
                uri = f"nvme://{device}?write=true"
                seconds = await timed(lambda: ctx.write(uri, buffer, durable=True))
                fixture.clear(buffer)
                direct_io(device, buffer, False, *DIRECT_IO_SETTINGS[0])
                fixture.verify_start(buffer)
                return float(buffer.size / seconds)

            read = fixture.read_trial(buffer, lambda: ctx.read(f"nvme://{device}", buffer))
            # The reads come first, because fio's writes destroy the pattern.
            for work, ours in (("read", read), ("write", write)):
                theirs = await fixture.fastest(
                    [_fio_trial(device, work, *settings) for settings in FIO_SETTINGS]
                )
                rates = await fixture.median_rates({"gpuio": ours, "fio": theirs})
                for name, rate in rates.items():
                    results.add(f"{work}: {name}", rate, "GB/s")
                results.add(f"{work}: gpuio / fio", rates["gpuio"] / rates["fio"], "%", at_least=90)


def _fio_trial(device: str, work: str, engine: str, block: str, depth: int) -> Trial:
    command = ["fio", "--name=peer", f"--filename={device}", f"--rw={work}", "--direct=1"]
    command += [f"--ioengine={engine}", f"--bs={block}", f"--iodepth={depth}", "--end_fsync=1"]

    async def trial() -> float:
        done = subprocess.run(
            [*command, "--output-format=json"],
            capture_output=True,
            env=os.environ | HUGE_PAGE_ENVIRONMENT,
        )
        if done.returncode and engine == "io_uring":  # The system may refuse io_uring.
            return 0.0
        if done.returncode:
            raise ChildProcessError(f"fio failed: {os.fsdecode(done.stderr).strip()}")
        return float(json.loads(done.stdout)["jobs"][0][work]["bw_bytes"])

    return trial


@contextlib.contextmanager
def _loop_device(image: str) -> Iterator[str]:
    """Yield the path of a new loop device for the image.

    It is detached at once while it is open. The kernel then removes it when its last user closes
    it, so not even a kill leaves it behind.
    """
    command = ["losetup", "--find", "--show", "--direct-io=on", image]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(done.stderr.strip())
    with open(device := done.stdout.strip(), "rb"):
        subprocess.run(["losetup", "--detach", device], check=True)
        yield device
