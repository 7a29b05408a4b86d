"""The C extensions, and libgpuio. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DEVICE = "gpuio/device/csrc"
HEADERS = ["gpuio/include/gpuio/detail/view.h", "gpuio/include/gpuio.h"]


def below(folder: str, pattern: str) -> list[str]:
    return sorted(glob(f"{folder}/**/{pattern}", recursive=True))


def extension(name: str, folder: str, *link_flags: str) -> Extension:
    return Extension(
        name,
        sources=below(folder, "*.c"),
        depends=sorted({*below(folder, "*.h"), *glob(f"{DEVICE}/*.h"), *HEADERS}),
        include_dirs=[DEVICE, "gpuio/include"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        extra_link_args=list(link_flags),
        libraries=["dl", "pthread"],
    )


def flags(option: str, *packages: str) -> list[str] | None:
    """Or None, if pkg-config does not know them all."""
    try:
        command = ["pkg-config", "--silence-errors", option, *packages]
        return shlex.split(subprocess.check_output(command, text=True))
    except (OSError, subprocess.CalledProcessError):
        return None


def back_end(folder: str, *packages: str) -> list[Extension]:
    """It is built only where its library is installed."""
    compile_flags, link_flags = flags("--cflags", *packages), flags("--libs", *packages)
    if compile_flags is None or link_flags is None:
        return []
    # SPDK's parts register themselves, so none may be dropped; and it is seldom where ld.so looks.
    folders = [f"-Wl,-rpath,{flag[2:]}" for flag in link_flags if flag.startswith("-L")]
    whole = [
        "-Wl,--whole-archive,--no-as-needed",
        *dict.fromkeys(link_flags),
        "-Wl,--no-whole-archive",
    ]
    made = extension(
        f"gpuio.{folder.replace('/', '.')}._binding", f"{folder}/csrc", *whole, *folders
    )
    made.extra_compile_args += compile_flags
    made.include_dirs.append("transports/engine/csrc")
    made.optional = True  # a version that does not suit must not keep gpuio from installing
    return [made]


class Build(build_ext):
    def get_ext_filename(self, name: str) -> str:
        if name.endswith("libgpuio"):  # which is a plain library
            return os.path.join(*name.split(".")) + ".so"
        return super().get_ext_filename(name)

    def run(self) -> None:
        if self.inplace:  # where the library's path says nothing of its environment
            Path("gpuio/capi/interpreter.txt").write_bytes(os.fsencode(sys.executable))
        super().run()


setup(
    ext_modules=[
        extension("gpuio.device._gpu", DEVICE),
        extension("gpuio.transports.engine._engine", "transports/engine/csrc"),
        extension("gpuio.capi.libgpuio", "gpuio/capi/csrc", "-Wl,-soname,libgpuio.so,-z,nodelete"),
        *back_end(
            "transports/nvme/spdk",
            "spdk_nvme",
            "spdk_env_dpdk",
            "spdk_sock_modules",
            "spdk_syslibs",
        ),
        *back_end("transports/remote/libfabric", "libfabric"),
    ],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
