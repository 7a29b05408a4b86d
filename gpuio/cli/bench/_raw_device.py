"""Row J1: a raw device, beside fio at its best settings. It is a loop device that the row makes."""

import contextlib
import itertools
import json
import os
import subprocess
from collections.abc import Iterator

import gpuio
from gpuio.cli.bench._disk import SHAPES, evict, plain_io
from gpuio.cli.bench._fixture import GiB, Rig, Trial, timed
from gpuio.cli.bench._report import Results
from gpuio.device._allocations import aligned

MAX_BYTES = GiB
FIO_SETTINGS = list(itertools.product(("io_uring", "libaio"), ("1m", "4m", "16m"), (8, 32)))
ON_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""As gpuio's buffer is. On small pages a request is split, and fio can be four times slower."""


async def sequential(rig: Rig, results: Results) -> None:
    buffer, image = aligned(min(rig.size, MAX_BYTES)), f"{rig.path}-image"
    plain_io(rig.path, buffer, False, *SHAPES[0])
    plain_io(image, buffer, True, *SHAPES[0])
    evict(image)
    with _loop_device(image) as device:
        async with gpuio.Context() as ctx:

            async def write() -> float:
                uri = f"nvme://{device}?write=true"
                seconds = await timed(lambda: ctx.write(uri, buffer, durable=True))
                rig.wipe(buffer)
                plain_io(device, buffer, False, *SHAPES[0])
                rig.verify_start(buffer)
                return float(buffer.size / seconds)

            read = rig.filling(buffer, lambda: ctx.read(f"nvme://{device}", buffer))
            for work, ours in (("read", read), ("write", write)):  # fio's writes undo the last's
                theirs = await rig.fastest([_fio(device, work, *how) for how in FIO_SETTINGS])
                rates = await rig.medians({"gpuio": ours, "fio": theirs})
                for name, rate in rates.items():
                    results.add(f"{work}: {name}", rate, "GB/s")
                results.add(f"{work}: gpuio / fio", rates["gpuio"] / rates["fio"], "%", at_least=90)
    os.unlink(image)


def _fio(device: str, work: str, engine: str, block: str, depth: int) -> Trial:
    command = ["fio", "--name=peer", f"--filename={device}", f"--rw={work}", "--direct=1"]
    command += [f"--ioengine={engine}", f"--bs={block}", f"--iodepth={depth}", "--end_fsync=1"]

    async def trial() -> float:
        done = subprocess.run(
            [*command, "--output-format=json"], capture_output=True, env=os.environ | ON_HUGE_PAGES
        )
        if done.returncode and engine == "io_uring":  # which may be refused
            return 0.0
        if done.returncode:
            raise ChildProcessError(f"fio failed: {os.fsdecode(done.stderr).strip()}")
        return float(json.loads(done.stdout)["jobs"][0][work]["bw_bytes"])

    return trial


@contextlib.contextmanager
def _loop_device(image: str) -> Iterator[str]:
    """It goes when its last user does, so not even a kill leaves it behind."""
    command = ["losetup", "--find", "--show", "--direct-io=on", image]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(done.stderr.strip())
    with open(device := done.stdout.strip(), "rb"):
        subprocess.run(["losetup", "--detach", device], check=True)
        yield device
