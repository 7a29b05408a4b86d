"""Builds and runs C and C++ programs on this checkout's libgpuio."""

import os
import subprocess

from gpuio.cli import config

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def build(source, folder, *flags):
    compiler = {".c": ["cc", "-std=c99"], ".cpp": ["c++", "-std=c++11"]}[source.suffix]
    program = folder / source.stem
    command = [*compiler, *STRICT, "-g", source, "-o", program, *config.cflags(), *config.libs()]
    subprocess.run([*command, "-pthread", "-ldl", *flags], check=True)
    return program


def run(program, *arguments, status=0, **environment):
    """Run a program outside the checkout, with only the given variables. Return its output."""
    done = subprocess.run(
        [program, *map(os.fspath, arguments)],
        env=environment,
        cwd=program.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="surrogateescape",
        timeout=100,
    )
    assert done.returncode == status, done.stdout
    return done.stdout.strip()
