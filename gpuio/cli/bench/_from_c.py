"""Row A1: row A's read from a C program, taking turns with the same from Python."""

import os
import subprocess
import sys
from pathlib import Path

import gpuio
from gpuio.cli import config
from gpuio.cli.bench._bulk_reads import in_stride, reading
from gpuio.cli.bench._fixture import Rig
from gpuio.cli.bench._report import Results


async def warm_file(rig: Rig, results: Results) -> None:
    program, source = rig.settings.folder / "from_c", Path(__file__).with_name("from_c.c")
    command = [
        "cc",
        "-O2",
        str(source),
        "-o",
        str(program),
        *config.cflags(),
        *config.libs(),
        "-ldl",
    ]
    if subprocess.run(command).returncode:
        raise ChildProcessError("the C program does not compile: see above")
    with subprocess.Popen(
        [program, rig.path, str(rig.size), "gpu" if rig.settings.gpu else "host"],
        env={**os.environ, "GPUIO_PYTHON": sys.executable},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:

        async def from_c() -> float:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            if not (seconds := process.stdout.readline()):
                raise ChildProcessError("the C program failed: see above")
            return rig.size / float(seconds)

        async with gpuio.Context() as ctx:
            rates = await rig.medians({"C": from_c, "Python": in_stride(reading(rig, ctx))})
    results.add("from C", rates["C"], "GB/s")
    results.add("from Python", rates["Python"], "GB/s")
    results.add("C / Python", rates["C"] / rates["Python"], "%", at_least=95)
