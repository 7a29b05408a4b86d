"""Tells whether the libfabric binding was built, without importing the `libfabric` package."""

from importlib.machinery import PathFinder
from pathlib import Path

HOW_TO_INSTALL = (
    "install libfabric with its headers (libfabric-dev, libfabric-devel, or your cluster's own) "
    "and pkg-config, and then install gpuio again from source"
)
NO_BINDING = f"gpuio was built without libfabric: {HOW_TO_INSTALL}"


def binding_path() -> str | None:
    """Return the path of the compiled binding, or None if it was not built."""
    spec = PathFinder.find_spec("_binding", [str(Path(__file__).with_name("libfabric"))])
    return spec.origin if spec else None
