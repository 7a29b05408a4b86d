"""Finds the packages, and builds the C extensions and libgpuio. pyproject.toml has the rest."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

DEVICE = "gpuio/device/csrc"
ENGINE = "transports/engine/csrc"
# Every extension is rebuilt if one of these changes, or a header of its own or of DEVICE.
HEADERS = ["gpuio/include/gpuio/detail/view.h", "gpuio/include/gpuio.h"]


def packages() -> list[str]:
    """Return every package. Two folders install under other names, which pyproject.toml gives."""
    return [
        *find_packages(include=["gpuio*"], exclude=["gpuio.transports*", "*.pytest_gpuio"]),
        *(f"gpuio.{name}" for name in find_packages(include=["transports*"])),
        "pytest_gpuio",
    ]


def files_under(folder: str, pattern: str) -> list[str]:
    return sorted(glob(f"{folder}/**/{pattern}", recursive=True))


def extension(name: str, folder: str, *link_flags: str) -> Extension:
    """Return an extension of every C file under a folder, for Python's stable ABI."""
    return Extension(
        name,
        sources=files_under(folder, "*.c"),
        depends=sorted({*files_under(folder, "*.h"), *glob(f"{DEVICE}/*.h"), *HEADERS}),
        include_dirs=[DEVICE, "gpuio/include"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        extra_link_args=list(link_flags),
        libraries=["dl", "pthread"],
    )


def pkg_config(option: str, *packages: str) -> list[str] | None:
    """Return the flags that pkg-config prints, or None unless it knows every package."""
    try:
        program = os.environ.get("PKG_CONFIG", "pkg-config")
        command = [program, "--silence-errors", option, *packages]
        return shlex.split(subprocess.check_output(command, text=True))
    except (OSError, subprocess.CalledProcessError):
        return None


def optional_binding(folder: str, *packages: str) -> list[Extension]:
    """Return the extension that binds a library, or no extension if that is not installed."""
    compile_flags, link_flags = pkg_config("--cflags", *packages), pkg_config("--libs", *packages)
    if compile_flags is None or link_flags is None:
        return []
    # SPDK is seldom installed where ld.so looks.
    rpaths = [f"-Wl,-rpath,{flag[2:]}" for flag in link_flags if flag.startswith("-L")]
    # SPDK's libraries register themselves as they load, so the linker may drop none of them.
    whole = [
        "-Wl,--whole-archive,--no-as-needed",
        *dict.fromkeys(link_flags),
        "-Wl,--no-whole-archive",
    ]
    binding = extension(
        f"gpuio.{folder.replace('/', '.')}._binding", f"{folder}/csrc", *whole, *rpaths
    )
    binding.extra_compile_args += compile_flags
    binding.include_dirs.append(ENGINE)
    binding.depends += glob(f"{ENGINE}/*.h")
    binding.optional = True  # An unsuitable version must not keep gpuio from installing.
    return [binding]


def missing(what: str, on_debian: str, on_red_hat: str) -> PlatformError:
    return PlatformError(
        f"building gpuio from source needs {what}. Install {on_debian} (Debian, Ubuntu) or "
        f"{on_red_hat} (Red Hat, Fedora), or install gpuio's wheel, which needs no compiler."
    )


class Build(build_ext):
    def get_ext_filename(self, name: str) -> str:
        if name.endswith("libgpuio"):  # It is a plain library, and takes no ABI tag.
            return os.path.join(*name.split(".")) + ".so"
        return super().get_ext_filename(name)

    def run(self) -> None:
        # libgpuio finds its Python from its own path. In a source tree that path leads to none.
        if self.inplace:
            Path("gpuio/capi/interpreter.txt").write_bytes(os.fsencode(sys.executable))
        super().run()

    def build_extensions(self) -> None:
        self.check_system_packages()
        self.parallel = self.parallel or len(os.sched_getaffinity(0))
        super().build_extensions()

    def check_system_packages(self) -> None:
        """Name the package that is missing, which the compiler's own error would not."""
        python = "python{}.{}".format(*sys.version_info)
        if not shutil.which(compiler := self.compiler.compiler_so[0]):
            raise missing(f"a C compiler, and there is no {compiler}", "gcc", "gcc")
        if not self.has_header("errno.h"):
            raise missing("the C library's headers", "libc6-dev", "glibc-devel")
        if not self.has_header("Python.h"):
            raise missing("Python's headers", f"{python}-dev", f"{python}-devel")

    def has_header(self, name: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "check.c")
            source.write_text(f"#include <{name}>\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except CompileError:
                return False
        return True


setup(
    packages=packages(),
    ext_modules=[
        extension("gpuio._runtime._gil_probe", "gpuio/_runtime/csrc"),
        extension("gpuio._core._records", "gpuio/_core/csrc"),
        extension("gpuio.blocks._tables", "gpuio/blocks/csrc"),
        extension("gpuio.chunked._native", "gpuio/chunked/csrc"),
        extension("gpuio.device._gpu", DEVICE),
        extension("gpuio.formats._scanner", "gpuio/formats/csrc"),
        extension("gpuio.transports._iovec", "transports/csrc"),
        extension("gpuio.transports.engine._engine", ENGINE),
        extension("gpuio.transports.objects._http", "transports/objects/csrc"),
        extension("gpuio.capi.libgpuio", "gpuio/capi/csrc", "-Wl,-soname,libgpuio.so,-z,nodelete"),
        *optional_binding(
            "transports/nvme/spdk",
            "spdk_nvme",
            "spdk_env_dpdk",
            "spdk_sock_modules",
            "spdk_syslibs",
        ),
        *optional_binding("transports/remote/libfabric", "libfabric"),
    ],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
