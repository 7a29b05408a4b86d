"""The command line. Nothing imports this package, and it may import any other part of gpuio.

Each command is a module with two functions: `configure` adds its arguments to a parser, and `run`
takes the parsed arguments and returns the exit status. `COMMANDS` lists them.

- doctor/        tells which route bytes take, and why
- check/         writes a pattern, reads it back and verifies it
- bench/         the benchmarks
- serve.py       runs a server
- config.py      prints the flags for building a C program
- _arguments.py  the parser, and the types of arguments
- _device.py     chooses the GPU that a command uses
- _output.py     prints sizes, routes, progress and JSON
"""

import io
import os
import signal
import sys
from collections.abc import Sequence

import gpuio
from gpuio._runtime import std_fds
from gpuio.cli import bench, check, config, doctor, serve
from gpuio.cli._arguments import CommandParser
from gpuio.cli._output import printable

COMMANDS = {
    "doctor": (doctor, "tell which path bytes take here, and how to get a faster one"),
    "check": (check, "write a pattern, read it back and verify it"),
    "serve": (serve, "export a folder to rdma:// clients"),
    "bench": (bench, "measure gpuio beside its peers"),
    "config": (config, "print the flags for building a C or C++ program"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `python -m gpuio` is the same as `gpuio`.

    Options cannot be abbreviated. A size is written as `4GiB`, in powers of 1024, or as `4GB`, in
    powers of 1000. Only a terminal gets colour and progress bars.

    | Exit status | Meaning |
    |---|---|
    | 0 | The command is done. For `doctor`, that is so even if it has found problems |
    | 1 | A requirement is unmet, a check found a mismatch, or an error was printed as one line |
    | 2 | The arguments could not be parsed |
    | 128 + N | Signal N stopped the command |
    """
    std_fds.plug()
    # Python sets these to None if the process started with their descriptors closed.
    sys.stdout = sys.stdout or io.StringIO()
    sys.stderr = sys.stderr or io.StringIO()
    parsed = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = parsed.command(parsed)
        sys.stdout.flush()
        return status
    except (gpuio.Error, OSError, ValueError, MemoryError) as error:
        if isinstance(error, BrokenPipeError) and not error.filename:
            # The reader has left, as under `| head`. Keep Python's last flush from failing too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        print(f"gpuio: {printable(_error_message(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> CommandParser:
    parser = CommandParser(prog="gpuio")
    parser.set_help(
        "Asyncio-native IO for GPUs.",
        {
            "gpuio doctor /data": "which path do its bytes take?",
            "gpuio check -f /data": "do they arrive, and how fast?",
            "gpuio serve --help": "a command's own help",
        },
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    for name, (module, purpose) in COMMANDS.items():
        command = commands.add_parser(name, help=purpose)
        command.set_defaults(command=module.run)
        module.configure(command)
    return parser


def _error_message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or "out of memory"
