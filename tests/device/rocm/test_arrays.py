"""On an AMD GPU, what needs one of gpuio's kernels is done by copies instead, or is refused."""

import sys

import numpy as np
import pytest

import gpuio
from tests.device.rocm import frameworks
from tests.device.rocm.amd import AmdArray
from tests.support import MiB, same

ROWS = np.arange(4096 * 32, dtype=np.float32).reshape(4096, 32)


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    return tmp_path / "rows.npy"


@pytest.fixture
def ctx(cupy):
    with gpuio.Context(device="rocm:1") as context:
        yield context


@pytest.mark.parametrize("key", [np.s_[5], np.s_[10:900:7, 3:9], [7, 4000, 7], np.s_[:]], ids=str)
def test_a_fetch_reads_into_its_result_and_caches_nothing(ctx, file, key):
    data = ctx.array(file)
    data.prefetch(0, 100)
    for _ in range(2):
        result = data[key]
        assert result.device == 1 and np.array_equal(result.get(), ROWS[key])
    data.sync()
    assert not ctx.stats()["memory"]["cache_bytes"]


def test_ids_and_values_may_be_on_the_gpu(ctx, file):
    ids = np.array([9, 2, 4000])
    with ctx.array(file, mode="r+") as data:
        data[AmdArray(ids, 1)] = AmdArray(-ROWS[ids], 1)
        assert np.array_equal(data[AmdArray(ids, 1)].get(), -ROWS[ids])
    assert np.array_equal(np.load(file)[ids], -ROWS[ids])


def test_the_other_byte_order_is_swapped_on_the_host(ctx, tmp_path):
    np.save(tmp_path / "x.npy", ROWS.astype(">f4"))
    assert np.array_equal(ctx.array(tmp_path / "x.npy")[3:50].get(), ROWS[3:50])


def test_a_kernel_view_is_refused_with_what_to_do(ctx, file):
    refusal = pytest.raises(gpuio.UnavailableError, match="on rocm:1: fetch the rows")
    with refusal, ctx.array(file).kernel_view():
        pass


def test_models_load_and_save(ctx, tmp_path):
    ctx.save(file := tmp_path / "x.safetensors", {"a": AmdArray(ROWS), "b": AmdArray(ROWS[5], 1)})
    loaded = ctx.load(file)
    assert loaded["a"].device == 1 and np.array_equal(loaded["a"].get(), ROWS)
    ctx.load(file, names=["b"], into={"b": (out := AmdArray(np.zeros(32, np.float32)))})
    assert np.array_equal(out.get(), ROWS[5])


def test_streams_and_batches_arrive(ctx, file, path, content):
    chunks = [chunk.data.get() for chunk in ctx.stream([path], chunk_bytes=MiB, depth=2)]
    assert same(np.concatenate(chunks), content)
    batches = [batch.get() for batch in gpuio.batches(ctx.array(file), 512, shuffle=True, epoch=0)]
    assert np.array_equal(np.sort(np.concatenate(batches), axis=0), ROWS)


@pytest.mark.parametrize("device", ["cuda:1", "rocm:1"])
def test_with_pytorch_alone_results_are_its_tensors(torch, file, device, monkeypatch):
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with gpuio.Context(device=device) as ctx:
        result = ctx.array(file)[[3, 1]]
    assert type(result) is frameworks.Tensor and result.device == 1
    assert np.array_equal(result.get(), ROWS[[3, 1]])
