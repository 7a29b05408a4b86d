"""NVIDIA's compilers take the header, which needs no GPU; and the example's kernel is right."""

import ctypes
import re
import runpy
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio.cli.bench import _kernels
from tests import gpu, kernels
from tests.arrays.kernels.conftest import SMALL, SOURCE, Kernels, faults_of
from tests.support import ROOT, run_python

pytestmark = pytest.mark.frameworks

EXAMPLE = runpy.run_path(ROOT / "examples/graph_search.py")
GUIDE = (ROOT / "docs/guides/read-from-a-kernel.md").read_text()
MANUAL = re.findall(r"```cpp.*?\n(.*?)```", GUIDE, re.S)
SOURCES = {"tests": SOURCE, "example": EXAMPLE["KERNEL"], "bench": _kernels.SOURCE}
SOURCES["manual"] = "\n".join(MANUAL)
INCLUDE = f"-I{gpuio.get_include()}"

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def nvcc(folder, source, *flags):
    (folder / "a.cu").write_text(source)
    command = ["nvcc", INCLUDE, "-Werror=all-warnings", *flags, "a.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@needs_nvcc
@pytest.mark.parametrize("name", sorted(ptx.name for ptx in ROOT.glob("gpuio/device/*.ptx")))
def test_our_own_kernels_assemble_in_the_version_that_they_declare(tmp_path, name):
    command = ["nvcc", "-arch=sm_90", "-cubin", ROOT / "gpuio/device" / name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_nvcc
def test_nvcc_leaves_room_for_a_block_of_1024_threads(tmp_path):
    done = nvcc(tmp_path, SOURCE, "-arch=sm_90", "-cubin", "--resource-usage")
    assert done.returncode == 0, done.stderr
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", done.stderr, re.S))
    assert all(int(used[name]) <= 64 for name in ("gather_4", "scatter_4", "read_ranges")), used


@needs_nvcc
def test_an_assignment_that_would_store_nothing_does_not_compile(tmp_path):
    source = """
        #include <gpuio/device.cuh>
        __global__ void set(gpuio::array<float4> data) { data[0] = data[1]; }
    """
    assert 'no operator "="' in nvcc(tmp_path, source, "-arch=sm_80", "-cubin").stderr


@needs_nvcc
def test_a_launcher_that_nvcc_builds_takes_the_view_by_its_address(tmp_path, blocking, words):
    launcher = """
        extern "C" void launch(const gpuio::array<unsigned> *data, const Id *ids, unsigned *out) {
            gather<<<1, 32>>>(*data, ids, out);
        }
    """
    kernel = """
        #include <gpuio/device.cuh>
        typedef long long Id;
        __global__ void gather(gpuio::array<unsigned> data, const Id *ids, unsigned *out) {
            out[threadIdx.x] = data[ids[threadIdx.x]];
        }
    """
    how = ["-arch=native", "-shared", "-Xcompiler=-fPIC"] if gpu.IS_REAL else ["-arch=sm_80", "-c"]
    done = nvcc(tmp_path, kernel + launcher, *how, "-o", "a.so")
    assert done.returncode == 0, done.stderr
    if gpu.IS_REAL:
        ids, out = gpu.GpuArray(np.arange(32) * 5000), gpu.GpuArray(np.zeros(32, np.uint32))
        with blocking.array(words[1]).kernel_view() as view:
            addresses = map(ctypes.c_void_p, (view.ctypes.data, ids.base, out.base))
            ctypes.CDLL(tmp_path / "a.so").launch(*addresses)
        assert_array_equal(out.get(), words[0][: 32 * 5000 : 5000])


@pytest.mark.parametrize("name", SOURCES)
def test_nvrtc_compiles_it_with_no_other_header_and_no_warning(name):
    """It runs in a new process, because NVRTC would take the stand-in for a whole driver."""
    program = """
        import ctypes, sys
        from cuda import pathfinder

        try:
            nvrtc = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        except pathfinder.DynamicLibNotFoundError:
            sys.exit(print("needs NVRTC"))
        source, include = (text.encode() for text in sys.argv[1:])
        for standard in (b"--std=c++11", b"--std=c++17"):
            program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
            nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"a.cu", 0, None, None)
            options = (ctypes.c_char_p * 3)(include, standard, b"-arch=sm_80")
            status = nvrtc.nvrtcCompileProgram(program, 3, options)
            nvrtc.nvrtcGetProgramLog(program, log)
            print(status, log.value.decode())
    """
    pytest.importorskip("cuda.pathfinder")
    if (said := run_python(program, SOURCES[name], INCLUDE)) == "needs NVRTC":
        pytest.skip(said)
    assert said.split() == ["0", "0"], said


def test_the_example_s_kernel_finds_what_its_host_search_does(blocking, tmp_path):
    starts = EXAMPLE["make_graph"](path := tmp_path / "edges.npy", 1500)
    expected = EXAMPLE["search_on_the_host"](path, starts)
    run = Kernels(kernels.compiled(EXAMPLE["KERNEL"]))
    levels = gpu.GpuArray(np.append(0, np.full(1499, -1)).astype(np.int32))
    with blocking.array(path).kernel_view(cache_bytes=SMALL) as view:
        for level in range(expected.max() + 1):
            run("expand", view, starts, 1500, level, levels, grid=(6, 64))
    assert_array_equal(levels.get(), expected)
    assert expected.max() > 1 and faults_of(blocking) > path.stat().st_size // 4096


def test_the_example_runs_on_a_gpu():
    gpu.framework_on_a_real_gpu("cupy")
    program = "import runpy; runpy.run_path('examples/graph_search.py', run_name='__main__')"
    assert "The host finds the same level" in run_python(program)
