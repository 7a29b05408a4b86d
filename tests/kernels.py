"""Compiles and launches kernels: with CuPy on a GPU, and otherwise for fakes/warps.hpp."""

import ctypes
import functools
import itertools
import os
import re
import shlex
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

import gpuio
from tests import fakes, gpu

_seeds = itertools.count()


@functools.cache
def compiled(source):
    """Return launch(name, blocks, threads, *arguments, stream=None), which does not wait."""
    return _compile_with_cupy(source) if gpu.IS_REAL else _compile_for_standin(source)


def _compile_with_cupy(source):
    import cupy

    module = cupy.RawModule(code=source, options=(f"-I{gpuio.get_include()}",))

    def launch(name, blocks, threads, *arguments, stream=None):
        arguments = [np.uint64(x.base) if isinstance(x, gpu.GpuArray) else x for x in arguments]
        external = stream and types.SimpleNamespace(
            __cuda_stream__=lambda: (0, stream.handle.value)
        )
        chosen = cupy.cuda.Stream.from_external(external) if stream else cupy.cuda.Stream.null
        with gpu.on_device(0), chosen:  # CuPy makes a context current only once per thread.
            module.get_function(name)((blocks,), (threads,), tuple(arguments))

    return launch


def _compile_for_standin(source):
    names = re.findall(r"__global__ void (\w+)", source)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cpp")).write_text(
            source + "".join(f"\nSTANDIN_KERNEL({name})" for name in names)
        )
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-std=c++17", "-shared", "-fPIC", "-O1", "-g", "-pthread", "-fno-strict-aliasing"),
            *("-Wall", "-Wno-unknown-pragmas", "-Werror", f"-I{gpuio.get_include()}"),
            *("-include", fakes.HERE / "warps.hpp", path, "-lstdc++", "-o", f"{path}.so"),
        ]
        subprocess.run(command, check=True, env={**os.environ, "LD_PRELOAD": ""})
        library = ctypes.CDLL(f"{path}.so")

    def launch(name, blocks, threads, *arguments, stream=None):
        values = list(map(_standin_argument, arguments))
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        prepare = getattr(library, f"standin_prepare_{name}")
        prepare.restype = ctypes.c_void_p
        prepared = ctypes.c_void_p(prepare(blocks, threads, next(_seeds), pointers))
        with gpu.on_device(0):
            gpu.call("cuLaunchHostFunc", stream and stream.handle, library.standin_run, prepared)

    return launch


def _standin_argument(argument):
    if isinstance(argument, gpu.GpuArray):
        return np.array(_host_address(argument.base), np.uint64)
    if isinstance(argument, int):
        return np.array(argument, np.int64)
    assert argument.size == 1  # CuPy passes an array by value only if it has one element.
    view = np.array(argument)
    view["state"] = _host_address(int(view["state"]))
    return view


def _host_address(address):
    """Return where the stand-in driver keeps the GPU memory at this address."""
    function = gpu.driver.standin_device_bytes
    function.restype = ctypes.c_void_p
    return function(ctypes.c_void_p(address), ctypes.c_size_t(1))
