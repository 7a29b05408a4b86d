"""Builds libraries that intercept a program's calls of the C library."""

import os
import subprocess
from pathlib import Path


def preloading(name, folder, *flags):
    """Build the C file of that name beside this one. Return the environment that preloads it."""
    source, library = Path(__file__).with_name(f"{name}.c"), folder / f"{name}.so"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}
