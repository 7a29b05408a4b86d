"""`gpuio config`: prints the flags for building a program with libgpuio."""

import argparse
import shlex

import gpuio
from gpuio import capi
from gpuio.cli import _arguments, _output


def configure(parser: _arguments.CommandParser) -> None:
    parser.set_help(
        "Print what a C, C++ or CUDA program needs to build with gpuio.h. "
        "With no option, that is --cflags and --libs.",
        {
            "gpuio config": "for: cc main.c $(gpuio config)",
            "gpuio config --cmake-dir": "for: cmake -Dgpuio_DIR=...",
        },
    )
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags")
    parser.add_argument("--cmake-dir", action="store_true", help="the CMake package's folder")
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    if arguments.json:
        _output.print_json(
            {"cflags": cflags(), "libs": libs(), "cmake_dir": str(capi.CMAKE_FOLDER)}
        )
    elif not arguments.cmake_dir:
        flags = cflags() * arguments.cflags + libs() * arguments.libs
        print(shlex.join(flags or cflags() + libs()))
    elif arguments.cflags or arguments.libs:
        raise ValueError("--cmake-dir goes alone")
    else:
        print(capi.CMAKE_FOLDER)
    return 0


def cflags() -> list[str]:
    return [f"-I{gpuio.get_include()}"]


def libs() -> list[str]:
    if not capi.LIBRARY.exists():
        raise gpuio.UnavailableError(f"{capi.LIBRARY} has not been built: install gpuio again")
    folder = capi.LIBRARY.parent
    # -Xlinker works with nvcc too, which does not accept -Wl.
    return [f"-L{folder}", "-Xlinker", f"-rpath={folder}", "-lgpuio"]
