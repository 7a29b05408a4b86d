"""Builds and loads the stand-ins for the CUDA driver, cuFile, HIP and a libfabric network card.

Each is a C library in this folder. Its variables `standin_*` are the settings and the counters that
`FakeControls` exposes. gpus.h has the simulated GPUs that the two drivers share.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "gpuio/device/csrc"


class FakeControls:
    """A stand-in's settings and counters, as attributes. `reset` undoes every assignment."""

    def __init__(self, library):
        vars(self).update(library=library, initial={})

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, f"standin_{name}").value

    def __setattr__(self, name, value):
        self.initial.setdefault(name, getattr(self, name))
        ctypes.c_int.in_dll(self.library, f"standin_{name}").value = value

    def reset(self):
        for name, value in self.initial.items():
            setattr(self, name, value)


def load():
    """Load the stand-ins for libcuda and cuFile. Every later dlopen of their sonames finds them."""
    with tempfile.TemporaryDirectory() as folder:
        return [
            FakeControls(ctypes.CDLL(str(x), mode=ctypes.RTLD_GLOBAL)) for x in build(Path(folder))
        ]


def load_card():
    """Load the stand-in network card. It needs the stand-in driver, and libfabric's headers."""
    flags = subprocess.check_output(["pkg-config", "--cflags", "libfabric"], text=True)
    with tempfile.TemporaryDirectory() as folder:
        library = _build(Path(folder, "libcard.so"), HERE / "libcard.c", *shlex.split(flags))
        return FakeControls(ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL))


def load_hip(major):
    with tempfile.TemporaryDirectory() as folder:
        return FakeControls(ctypes.CDLL(str(build_hip(Path(folder), major))))


def build_hip(folder, major):
    """Build the stand-in for HIP. Its symbols bind locally, as libcuda's has the same variables."""
    flags = f"-DMAJOR={major}", "-Wl,-Bsymbolic"
    return _build(folder / f"libamdhip64.so.{major}", HERE / "libamdhip64.c", *flags)


def build(folder, sonames=("libcuda.so.1", "libcufile.so.0")):
    return [_build(folder / name, HERE / f"{name.partition('.')[0]}.c") for name in sonames]


def _build(library, source, *more_flags):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-shared", "-fPIC", "-O1", "-g", "-Wall", "-pthread", f"-Wl,-soname,{library.name}"]
    command = [*compiler, *flags, *more_flags, f"-I{INCLUDE}", "-o", library, source]
    # The compiler must not inherit a sanitizer's preloaded library.
    subprocess.run(command, check=True, env={**os.environ, "LD_PRELOAD": ""})
    return library
