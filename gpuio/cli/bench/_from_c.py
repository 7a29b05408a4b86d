"""The benchmark of the C API."""

import os
import subprocess
import sys
from pathlib import Path

import gpuio
from gpuio.cli import config
from gpuio.cli.bench._fixture import BenchFixture
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import whole_file_trial, with_warm_up


async def warm_file_from_c(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file from a C program and from Python, in turns.

    The C program calls `libgpuio`, and times the read itself.
    """
    program, source = fixture.settings.folder / "from_c", Path(__file__).with_name("from_c.c")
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
        [program, fixture.path, str(fixture.size), "gpu" if fixture.settings.gpu else "host"],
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
            return fixture.size / float(seconds)

        async with gpuio.Context() as ctx:
            rates = await fixture.median_rates(
                {"C": from_c, "Python": with_warm_up(whole_file_trial(fixture, ctx))}
            )
    results.add("from C", rates["C"], "GB/s")
    results.add("from Python", rates["Python"], "GB/s")
    results.add("C / Python", rates["C"] / rates["Python"], "%", at_least=95)
