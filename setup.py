"""The two C extensions. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

DEVICE = "gpuio/device/csrc"
VIEW = "gpuio/include/gpuio/detail/view.h"


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted({*glob(f"{folder}/*.h"), *glob(f"{DEVICE}/*.h"), VIEW}),
        include_dirs=[DEVICE, "gpuio/include"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        libraries=["dl", "pthread"],
    )


setup(
    ext_modules=[
        extension("gpuio.device._cuda", DEVICE),
        extension("gpuio.transports.native._engine", "transports/native/csrc"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
