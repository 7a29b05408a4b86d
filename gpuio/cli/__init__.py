"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import gpuio
from gpuio.cli import bench, serve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuio", description="Asyncio-native IO for GPUs.")
    parser.add_argument("--version", action="version", version=f"gpuio {gpuio.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.configure(commands.add_parser("serve", help="export a folder to rdma:// clients"))
    bench.configure(commands.add_parser("bench", help="measure gpuio beside its peers"))
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.command(parsed))
    except (gpuio.Error, OSError, ValueError) as error:
        print(f"gpuio: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
