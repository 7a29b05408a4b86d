"""Small results that share an allocation, and what applications do with them.

Without a GPU, PyTorch's tensors on the host are made to share in the same way.
"""

import copy
import gc
import io
import pickle
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuio
from gpuio.checkpoints import _allocator, _reservations, _slab_plan
from gpuio.device import _dlpack, _gpu, _slab, flush_reclaimer, release_after_all_streams
from gpuio.formats import safetensors
from tests import gpu
from tests.checkpoints.files import assert_same, random_array
from tests.support import KiB, MiB

DEVICE = "cuda:0" if gpu.IS_REAL else "cpu"
needs_a_gpu = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def slabs(monkeypatch):
    """Weak references to the slabs that loads make. Even a few small tensors share one."""
    made = []

    def make(*args):
        made.append(weakref.ref(slab := _slab.Slab(*args)))
        return slab

    monkeypatch.setattr(_allocator, "Slab", make)
    monkeypatch.setattr(_slab_plan, "MIN_SHARING_TENSORS", 2)
    if not gpu.IS_REAL:
        monkeypatch.setattr(_slab_plan, "HOST", None)
    return made


def experts(count=12):
    tensors = {}
    for n in range(count):
        tensors[f"{n}.weight"] = np.full((33, 100), n, np.float32)
        tensors[f"{n}.scale"] = np.full(3, -n, np.float32)
    return tensors


def load(folder, tensors, framework="torch"):
    with gpuio.Context(device=DEVICE) as ctx:
        ctx.save(path := folder / "x.safetensors", tensors)
        return ctx.load(path, framework=framework)


def on_host(tensor):
    return tensor.cpu().numpy()


def test_each_tensor_is_aligned_and_has_a_storage_of_its_own(torch, tmp_path, slabs, monkeypatch):
    monkeypatch.setattr(_slab_plan, "MAX_SLAB_BYTES", 64 * KiB)
    tensors = experts() | {"empty": np.ones((0, 2)), "scalar": np.array(2.0)}
    assert_same(found := load(tmp_path, tensors), tensors, on_host)
    assert 4 < len(slabs) < 10
    for tensor in found.values():
        assert tensor.data_ptr() % (512 if gpu.IS_REAL else 64) == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and tensor._base is None
        assert tensor.is_contiguous() and tensor.device == torch.device(DEVICE)


@pytest.mark.parametrize("knows_the_dtypes", [True, False])
def test_every_dtype_shares(torch, tmp_path, slabs, monkeypatch, knows_the_dtypes):
    if not knows_the_dtypes:
        monkeypatch.setattr(_slab, "_dlpack_code", lambda _: (_dlpack.INTEGER_CODE, False))
    names = safetensors.DTYPES.values()
    tensors = {name: random_array((5, 3), getattr(ml_dtypes, name, name)) for name in names}
    for name, tensor in load(tmp_path, tensors).items():
        assert tensor.dtype == getattr(torch, name) and tensor.shape == (5, 3)
        assert on_host(tensor.view(torch.uint8)).tobytes() == tensors[name].tobytes()
    assert len(slabs) == len(tensors)


def test_saving_or_copying_a_tensor_takes_only_its_bytes(torch, tmp_path, slabs):
    library, found = pytest.importorskip("safetensors.torch"), load(tmp_path, tensors := experts())
    one = found["5.weight"]
    torch.save(one, file := io.BytesIO())
    for data in (file.getvalue(), pickle.dumps(one), library.save({"w": one})):
        assert one.nbytes < len(data) < one.nbytes + 4 * KiB
    assert torch.equal(pickle.loads(pickle.dumps(one)), one)
    assert torch.equal(copy.deepcopy(one), one)

    torch.save(found, path := tmp_path / "all.pt")
    assert_same(torch.load(path), tensors, on_host)
    library.save_file(found, path := tmp_path / "all.safetensors")
    assert_same(library.load_file(path), tensors, on_host)
    assert_same(load(tmp_path, found), tensors, on_host)


def test_a_tensor_cannot_grow_into_its_neighbour(torch, tmp_path, slabs):
    found = load(tmp_path, experts())
    with pytest.raises(RuntimeError, match="not resizable"):
        found["0.weight"].resize_(66, 100)
    assert found["1.weight"].resize_(5).tolist() == [1] * 5
    assert found["2.weight"].clone().resize_(66, 100).shape == (66, 100)


def test_a_module_takes_the_tensors_and_trains(torch, tmp_path, slabs):
    def model(device):
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4, device=device) for _ in range(3)))

    found, taker = load(tmp_path, model("cpu").state_dict()), model("meta")
    taker.load_state_dict(found, assign=True)
    assert taker[0].weight.data_ptr() == found["0.weight"].data_ptr()
    loss = taker(torch.ones(4, device=DEVICE)).sum()
    with torch.no_grad():  # Tensors of one slab do not share a version, as views would.
        found["0.bias"].add_(1)
    loss.backward()
    torch.optim.SGD(taker.parameters(), 0.1).step()


@pytest.mark.usefixtures("no_collector")
def test_a_slab_lives_as_long_as_any_of_its_tensors(torch, tmp_path, slabs):
    found = load(tmp_path, experts())
    scale, row = found["3.scale"], found["4.weight"][7]
    del found
    assert [slab() is not None for slab in slabs] == [True, True] and (row == 4).all()
    del row
    assert [slab() is not None for slab in slabs] == [False, True] and (scale == -3).all()
    del scale
    assert slabs[1]() is None


def test_a_capsule_that_nobody_takes_lets_its_owner_go():
    alive = weakref.ref(owner := np.zeros(6, np.int8))
    capsule = _gpu.make_capsule(owner, np.array([1, 0, 0, 8, 2, 3]).tobytes(), owner.ctypes.data)
    tensor = _dlpack.DLTensor.from_address(_dlpack.capsule_pointer(capsule, b"dltensor"))
    assert (tensor.data, tensor.shape[:2], tensor.strides[:2]) == (
        owner.ctypes.data,
        [2, 3],
        [3, 1],
    )
    del owner
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize("nbytes", [192, 384 * KiB, 700 * KiB + 4, 3 * MiB, 8 * MiB])
def test_slabs_waste_less_than_a_hundredth(nbytes):
    padded = nbytes + -nbytes % _slab.SLAB_ALIGNMENT
    size = padded * _slab_plan._tensors_for_a_slab(np.arange(1, 200_000) * padded, 0)
    assert 32 * MiB <= size <= 64 * MiB and -size % (2 * MiB) < size / 100


@needs_a_gpu
def test_only_thousands_of_tensors_share(torch, tmp_path):
    for count, is_own in [(1023, True), (1024, False)]:
        found = load(tmp_path, {f"t{n}": np.ones(2) for n in range(count)})
        assert found["t5"].untyped_storage().resizable() == is_own


@needs_a_gpu
def test_torch_counts_a_slab_until_it_is_dropped(torch, tmp_path, slabs):
    flush_reclaimer()
    before = torch.cuda.memory_allocated()
    found = load(tmp_path, tensors := experts(100))
    total = sum(array.nbytes for array in tensors.values())
    assert total <= torch.cuda.memory_allocated() - before < 1.1 * total
    del found
    flush_reclaimer()
    assert torch.cuda.memory_allocated() == before


@needs_a_gpu
def test_a_slab_is_not_reused_while_another_stream_reads_it(torch, tmp_path, slabs):
    found, stream = load(tmp_path, experts()), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        copied = found["5.weight"].clone()
    found["5.weight"].record_stream(stream)
    before = torch.cuda.memory_allocated()
    del found
    assert torch.cuda.memory_allocated() == before
    others = [torch.zeros(12 * 13312, dtype=torch.uint8, device=DEVICE) for _ in range(20)]
    stream.synchronize()
    assert (copied == 5).all() and others


def test_cupy_s_arrays_share(tmp_path, slabs):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    tensors = experts() | {"b": np.ones(5, ml_dtypes.bfloat16)}
    found = load(tmp_path, tensors, "cupy")
    assert_same(found, tensors, cupy.asnumpy)
    assert len({array.data.mem.ptr for array in found.values()}) == len(slabs) == 3
    assert all(array.data.ptr % 512 == 0 for array in found.values())


@pytest.mark.skipif(gpu.IS_REAL, reason="it extends the stand-in for CuPy")
def test_slabs_on_a_gpu_are_filled_with_whole_and_sliced_tensors(on_gpu, tmp_path, monkeypatch):
    class Pointer(tuple):
        def __add__(self, offset):
            return self[0] + offset, *self[1:]

    pointer = property(lambda array: Pointer((array.base, None, array, array.device)))
    monkeypatch.setattr(gpu.GpuArray, "data", pointer, raising=False)
    monkeypatch.setattr(_slab_plan, "MAX_SLAB_BYTES", 64 * KiB)
    tensors = {f"t{n}": np.arange(n, n + 12 + n % 2 * 300).reshape(4, -1) for n in range(1100)}
    slices = {f"t{n}": np.s_[1:, ::2] for n in range(0, 1100, 7)}
    with on_gpu.context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", tensors)
        found = ctx.load(path, slices=slices)
    assert 20 < len({id(array.root) for array in found.values()}) < 60
    assert all((array.base - array.root.base) % 512 == 0 for array in found.values())
    for slab in {id(array.root): array.root for array in found.values()}.values():
        content = slab.get()
        for name, array in found.items():
            if array.root is slab:
                expected = tensors[name][slices.get(name, ...)].tobytes()
                assert content[array.base - slab.base :][: len(expected)].tobytes() == expected


@pytest.mark.skipif(gpu.IS_REAL, reason="it makes up an event")
@pytest.mark.parametrize("is_idle", [True, False])
def test_memory_is_released_at_once_only_if_every_stream_is_done(monkeypatch, is_idle):
    done, released = threading.Event(), threading.Event()
    monkeypatch.setattr(_gpu, "record_context_event", lambda _: 1)
    monkeypatch.setattr(_gpu, "poll_event", lambda *_: is_idle or done.is_set())
    release_after_all_streams(0, 10 if is_idle else _slab.IDLE_GPU_WAIT_S)(released.set)
    assert released.wait(0 if is_idle else 0.02) == is_idle
    done.set()
    assert released.wait(10)


@pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")
@pytest.mark.parametrize("tensor_bytes", [7 * MiB, 11 * MiB])
def test_larger_tensors_waste_little_memory_and_are_pytorch_s_own(tmp_path, tensor_bytes):
    torch = pytest.importorskip("torch")
    saved = {str(n): np.full(tensor_bytes, n, np.uint8) for n in range(20)}
    save_file(saved, path := tmp_path / "x.safetensors")
    # The results belong to the current stream, and so must the block that is reserved for them.
    with gpuio.Context(device="cuda:0") as ctx, torch.cuda.stream(torch.cuda.Stream()):
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        found = ctx.load(path, framework="torch")
        assert torch.cuda.memory_reserved() - before <= 20 * tensor_bytes + 2 * MiB
        assert all((tensor == int(name)).all() for name, tensor in found.items())
        assert found["3"].resize_(tensor_bytes + 1)[:-1].eq(3).all()


def test_no_block_is_reserved_with_an_allocator_that_has_no_statistics(
    blocking, tmp_path, torch, monkeypatch
):
    def refuse(device):
        asked.append(device)
        raise RuntimeError("this allocator has no statistics")

    asked = []
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    monkeypatch.setattr(_reservations, "_is_large", lambda _: True)
    monkeypatch.setattr(_reservations, "MIN_BLOCK_BYTES", 1)
    monkeypatch.setattr(_reservations, "_SETTINGS", ())
    save_file({"w": np.ones(3)}, path := tmp_path / "x.safetensors")
    assert blocking.load(path, framework="torch", device=DEVICE)["w"].sum() == 3 and asked
