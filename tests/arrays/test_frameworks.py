"""Results and keys of the real CuPy, PyTorch and JAX, wherever they are installed."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import gpuio
from tests import gpu
from tests.support import run_python

pytestmark = pytest.mark.frameworks

needs_gpu = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_torch_gives_keys_and_values_and_gets_results(table, device):
    torch = pytest.importorskip("torch")
    model = torch.from_numpy(table[0]).to(device)
    ids = torch.tensor([[9, -1], [2, 5]], device=device)
    with gpuio.open(table[1], mode="r+", framework="torch", device=device) as data:
        for key in (ids, ids, ids.T, ids.int(), model[:, 0] < 999, (3, 4), ids[0, 0], slice(0)):
            assert torch.equal(data[key], model[key])
        data[ids] = (-model[ids]).double().requires_grad_()
        assert torch.equal(data[ids], -model[ids])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_bfloat16_is_the_frameworks_own(tmp_path, monkeypatch, framework, device):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip(framework)
    weights = np.arange(24).reshape(8, 3).astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"w": weights}, path := tmp_path / "m.safetensors")
    with gpuio.open(path, name="w", framework=framework, device=device) as data:
        assert "bfloat16" in str(data[[7, 1]].dtype)
        assert data[[7, 1]].tolist() == [[21, 22, 23], [3, 4, 5]]


@pytest.mark.parametrize("device", DEVICES)
def test_jax_gives_keys_and_values_and_gets_results(table, monkeypatch, device):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    ids = jax.numpy.array([9, 2])
    with gpuio.open(table[1], mode="r+", framework="jax", device=device) as data:
        whole, rows = data[...], data[ids]
        assert isinstance(rows, jax.Array)
        data[ids] = rows + 1
        assert_array_equal(data[...][ids], table[0][[9, 2]] + 1)
        assert_array_equal(whole, table[0])


def test_a_data_loader_takes_it_as_a_dataset(table):
    pytest.importorskip("torch")
    program = """
        import sys, gpuio, torch
        data = gpuio.open(sys.argv[1], device="cpu")
        data[0]
        loader = torch.utils.data.DataLoader(data, 512, shuffle=True, num_workers=2)
        print(int(sum(batch[:, 1].double().sum() for batch in loader)))
    """
    total = table[0][:, 1].sum(dtype="f8")
    assert int(run_python(program, table[1], PYTHONWARNINGS="ignore")) == total


def test_cupy_is_the_default_on_a_gpu_and_its_current_stream_is_followed(table):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    model = cupy.asarray(table[0])
    with gpuio.open(table[1], mode="r+") as data, cupy.cuda.Stream(non_blocking=True):
        for _ in range(20):
            ids = cupy.random.permutation(1 << 22)[:500] % len(data)
            assert isinstance(rows := data[ids], cupy.ndarray)
            assert cupy.array_equal(rows, model[ids])
        data[:9] = model[:9].astype("f8") + 1
        assert cupy.array_equal(data[:9], model[:9] + 1)
