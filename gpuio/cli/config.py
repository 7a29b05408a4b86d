"""`gpuio config`: prints the flags for building a program with libgpuio."""

import argparse
import shlex
from pathlib import Path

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
            "gpuio config --library": "for Java, and others that load libgpuio.so by its path",
        },
    )
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags")
    parser.add_argument("--cmake-dir", action="store_true", help="the CMake package's folder")
    parser.add_argument("--library", action="store_true", help="the path of libgpuio.so")
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    if arguments.json:
        paths = {"cmake_dir": str(capi.CMAKE_FOLDER), "library": str(library())}
        _output.print_json({"cflags": cflags(), "libs": libs(), **paths})
    elif not (arguments.cmake_dir or arguments.library):
        flags = cflags() * arguments.cflags + libs() * arguments.libs
        print(shlex.join(flags or cflags() + libs()))
    elif arguments.cflags or arguments.libs or (arguments.cmake_dir and arguments.library):
        raise ValueError(f"{'--cmake-dir' if arguments.cmake_dir else '--library'} goes alone")
    else:
        print(capi.CMAKE_FOLDER if arguments.cmake_dir else library())
    return 0


def cflags() -> list[str]:
    return [f"-I{gpuio.get_include()}"]


def libs() -> list[str]:
    folder = library().parent
    # -Xlinker works with nvcc too, which does not accept -Wl.
    return [f"-L{folder}", "-Xlinker", f"-rpath={folder}", "-lgpuio"]


def library() -> Path:
    if not capi.LIBRARY.exists():
        raise gpuio.UnavailableError(f"{capi.LIBRARY} has not been built: install gpuio again")
    return capi.LIBRARY
