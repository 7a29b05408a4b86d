"""gpuio against HIP's real headers and libraries, on a machine with no AMD GPU.

They are the system's, and those under the prefix GPUIO_TEST_ROCM.
"""

import ctypes.util
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import fakes
from tests.cli import commands
from tests.support import run_python

pytestmark = pytest.mark.rocm

PREFIX = os.environ.get("GPUIO_TEST_ROCM")


@pytest.fixture(params=["the system's", "the prefix's"])
def library(request):
    """Return a real HIP's name, and the environment in which gpuio finds it."""
    if os.path.exists("/dev/kfd"):
        pytest.skip("this machine may have an AMD GPU")
    if request.param == "the system's":
        return ctypes.util.find_library("amdhip64") or pytest.skip("needs libamdhip64"), {}
    if not PREFIX:
        pytest.skip("needs a ROCm in GPUIO_TEST_ROCM")
    # It may need a newer libstdc++ than the system's, which NumPy would load first.
    return f"{PREFIX}/lib/libamdhip64.so", {"LD_LIBRARY_PATH": f"{PREFIX}/lib"}


def test_names_signatures_and_constants_are_those_of_the_headers(tmp_path):
    folders = [Path(prefix, "include") for prefix in ("/usr", "/opt/rocm", PREFIX) if prefix]
    folders = [folder for folder in folders if (folder / "hip/hip_runtime_api.h").exists()]
    if not folders:
        pytest.skip("needs HIP's headers: install libamdhip64-dev")
    for folder in folders:
        flags = ["-std=c++17", "-D__HIP_PLATFORM_AMD__", f"-I{folder}", f"-I{fakes.INCLUDE}"]
        source = Path(__file__).with_name("abi.cpp")
        subprocess.run(["c++", *flags, "-o", tmp_path / "abi", source], check=True)
        subprocess.run([tmp_path / "abi"], check=True)


def test_hip_has_every_function_and_answers_that_there_is_no_device(library):
    program = """
        import ctypes, os, sys, gpuio
        with gpuio.Context(device="rocm:0") as ctx:
            try:
                ctx.empty(1)
            except gpuio.UnavailableError as error:
                print(error)
        ctypes.CDLL(sys.argv[1], os.RTLD_NOLOAD)
    """
    output = run_python(program, library[0], **library[1])
    assert output.startswith("no AMD GPU can be used: HIP reports hipErrorNoDevice: it needs")


def test_host_io_works_beside_hip_and_does_not_initialise_it(library, path):
    program = """
        import ctypes, os, sys, gpuio
        from gpuio.device import _gpu, AMD, _vendors
        ctypes.CDLL(sys.argv[1])
        _vendors.expect_amd()
        with gpuio.Context() as ctx:
            print(ctx.read(sys.argv[2], bytearray(100)), _gpu.has_hip(), flush=True)
        if not os.fork():  # The child can use HIP only if its parent did not initialise it.
            try:
                _gpu.device_count(AMD)
            except _gpu.DriverError as error:
                print(_gpu.error_name(-error.args[0]))
    """
    assert run_python(program, library[0], path, **library[1]).split() == [
        "100",
        "True",
        "hipErrorNoDevice",
    ]


def test_the_doctor_reports_that_there_is_no_device(library, tmp_path):
    status, output, _ = commands.run("doctor", "--json", cwd=tmp_path, environment=library[1])
    assert status == 0 and "hipErrorNoDevice" in json.loads(output)["rocm"]["why_unusable"]
