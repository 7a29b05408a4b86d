"""When HIP is loaded and initialised, and the errors when it cannot be."""

import ctypes.util
import os
import subprocess
import sys

import pytest

from tests import fakes
from tests.support import ROOT, run_python

TRY_ROCM = """
    import gpuio
    with gpuio.Context(device="rocm") as ctx:
        try:
            ctx.empty(1)
        except gpuio.UnavailableError as error:
            print(error)
"""


@pytest.mark.rocm
@pytest.mark.parametrize("major", [5, 7])
@pytest.mark.timeout(300)
def test_the_other_versions_pass_too(major):
    files = [f"tests/device/rocm/test_{name}.py" for name in ("transfers", "streams", "memory")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not ucx", *files]
    environment = {**os.environ, "GPUIO_TEST_HIP": str(major)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_an_installed_hip_is_not_loaded_until_it_is_needed(tmp_path, path):
    fakes.build_hip(tmp_path, 7)
    program = """
        import sys, numpy, gpuio
        from tests import gpu
        gpuio.device._vendors.expect_amd()
        with gpuio.Context() as ctx:
            pinned = ctx.empty(9, device="pinned")
            for buffer in (bytearray(9), gpu.GpuArray(numpy.zeros(9)), pinned):
                ctx.read(sys.argv[1], buffer)
        print("amdhip" in open("/proc/self/maps").read())
    """
    assert run_python(program, path, LD_LIBRARY_PATH=str(tmp_path)) == "False"


def test_host_io_does_not_initialise_hip_and_amd_s_buffers_need_no_cuda(path):
    program = """
        import ctypes, sys, gpuio
        from tests import fakes
        hip = fakes.load_hip(6)
        gpuio.device._vendors.expect_amd()
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(9))
            print(hip.initialised)
            hip.library.hipMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(9))
            print(ctx.read(sys.argv[1], gpuio.device.wrap_address(address.value, (9,), True)))
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(program, path).split() == ["0", "9", "False"]


def test_a_buffer_is_found_though_amd_s_device_files_are_missing(path):
    program = """
        import sys, numpy, gpuio
        from tests.device.rocm.amd import AmdArray
        with gpuio.Context() as ctx:
            print(ctx.read(sys.argv[1], AmdArray(numpy.zeros(1))))
    """
    assert run_python(program, path) == "8"


def test_a_forked_child_does_host_io_and_gets_a_clear_error_for_a_gpu_buffer(path):
    program = """
        import ctypes, os, sys, gpuio
        from tests import fakes
        hip = fakes.load_hip(6)
        hip.library.hipMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(9))
        buffer = gpuio.device.wrap_address(address.value, (9,), True)
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], buffer)
            if not os.fork():
                try:
                    ctx.read(sys.argv[1], buffer)
                except gpuio.UnavailableError as error:
                    print(ctx.read(sys.argv[1], bytearray(5)), error, flush=True)
                os._exit(0)
            os.wait()
            print(ctx.read(sys.argv[1], buffer))
    """
    child, parent = run_python(program, path, PYTHONWARNINGS="ignore").splitlines()
    assert child.startswith("5 ") and "start it with spawn" in child and parent == "9"


def test_without_hip_the_error_says_what_to_install():
    if ctypes.util.find_library("amdhip64") or os.path.exists("/opt/rocm"):
        pytest.skip("HIP is installed")
    assert "no HIP runtime (libamdhip64.so): install ROCm" in run_python(TRY_ROCM, ROCM_PATH="")


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ("no_devices = 1", "hipErrorNoDevice: it needs an AMD GPU"),
        ("version = 40500000", "ABI of HIP 4.5: install ROCm with HIP 5 to 7"),
        ("version = 80000000", "ABI of HIP 8.0"),
    ],
)
def test_a_hip_that_cannot_be_used_says_why(setting, why):
    assert why in run_python(
        f"\n    from tests import fakes; fakes.load_hip(6).{setting}{TRY_ROCM}"
    )


def test_rocm_path_names_the_hip_to_load(tmp_path):
    (tmp_path / "lib").mkdir()
    fakes.build_hip(tmp_path / "lib", 5)
    assert "on rocm:0 needs a ROCm build of cupy" in run_python(TRY_ROCM, ROCM_PATH=str(tmp_path))


def test_a_broken_hip_is_not_replaced_by_another(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so.7").write_text("cut short")
    fakes.build_hip(tmp_path / "lib", 6)
    assert f"HIP cannot be loaded ({tmp_path}/lib/" in run_python(TRY_ROCM, ROCM_PATH=str(tmp_path))
