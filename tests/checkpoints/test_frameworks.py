"""The real CuPy, PyTorch and JAX, wherever they are installed."""

import asyncio
import errno

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.checkpoints import _fill
from gpuio.formats import safetensors
from tests import gpu
from tests.checkpoints.files import assert_same, entry_of, random_array, weights, write_safetensors
from tests.support import KiB, MiB, run_python

pytestmark = pytest.mark.frameworks

DEVICES = [
    "cpu",
    pytest.param("cuda:0", marks=pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("capture_bytes", ["16KiB", None])
def test_every_dtype_of_torch_goes_both_ways_with_the_library(
    torch, tmp_path, device, capture_bytes
):
    library, tensors = pytest.importorskip("safetensors.torch"), {}
    for name in (*safetensors.DTYPES.values(), "float4_e2m1fn_x2"):
        dtype = getattr(torch, name)
        data = torch.from_numpy(
            random_array((40, 24 * dtype.itemsize), "?" if name == "bool" else "u1")
        )
        whole = tensors[name] = data.to(device).view(dtype)
        tensors[f"{name} transposed"], tensors[f"{name} empty"] = whole.T, whole[:0]
        if "float4" not in name:
            tensors[f"{name} scalar"], tensors[f"{name} column"] = whole[1, 1], whole[:, 2:3]

    def as_bytes(tensor):
        sized = tensor.view(
            {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        )
        return tensor.dtype, tensor.shape, sized.tolist()

    path = tmp_path / "x.safetensors"
    with gpuio.Context(device=device, capture_bytes=capture_bytes) as ctx:
        ctx.save(path, tensors)
        theirs = library.load_file(path)
        library.save_file(theirs, other := tmp_path / "y.safetensors")
        ours = ctx.load(other, framework="torch")
    for name, tensor in tensors.items():
        assert as_bytes(ours[name]) == as_bytes(theirs[name]) == as_bytes(tensor), name
        assert ours[name].device == torch.device(device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_is_filled_with_casts_views_and_ties(torch, tmp_path, monkeypatch, device):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 16 * KiB)
    save_file(tensors := weights(4), path := tmp_path / "x.safetensors")
    fused = torch.nn.Parameter(torch.zeros(64, 600, device=device))
    with torch.inference_mode():
        frozen = torch.zeros(64, 300, dtype=torch.bfloat16, device=device)
    outs = fused[:, :300], fused[:, 300:], torch.zeros(300, 64, device=device).T, frozen
    into = dict(zip(tensors, outs, strict=True)) | {"tied": frozen}
    with gpuio.Context() as ctx:
        ctx.load(path, into=into, cast=True)
        ctx.save(path, {"lazy": torch.tensor([1j], device=device).conj(), "p": fused})
    for array, out in zip(tensors.values(), outs, strict=True):
        assert torch.equal(out.cpu(), torch.from_numpy(array).to(out.dtype))
    assert load_file(path)["lazy"] == -1j


@pytest.mark.parametrize("device", DEVICES)
def test_an_optimizer_and_a_generator_take_their_state_back(torch, tmp_path, device):
    model = torch.nn.Linear(3, 2, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3, device=device)).sum().backward()
    optimizer.step()
    state = {"optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
    with gpuio.Context(device=device) as ctx:
        ctx.save(path := tmp_path / "x.safetensors", state)
        found = ctx.load(path, framework="torch")
    assert repr(found) == repr(state)
    optimizer.load_state_dict(found["optimizer"])
    torch.set_rng_state(found["random"])


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_a_result_waits_for_the_work_on_the_memory_that_it_reuses(tmp_path, framework):
    cupy, xp = gpu.framework_on_a_real_gpu("cupy"), gpu.framework_on_a_real_gpu(framework)
    np.save(path := tmp_path / "x.npy", np.ones(64 * MiB, np.uint8))
    stream = xp.cuda.Stream()
    with gpuio.Context() as ctx, stream if xp is cupy else xp.cuda.stream(stream):
        ctx.load(path, framework=framework)
        old = xp.zeros(64 * MiB, dtype=xp.uint8, **({} if xp is cupy else {"device": "cuda"}))
        for _ in range(2000):
            old *= 0
        del old
        found = ctx.load(path, framework=framework)
        assert int(found.min()) == 1


def test_cupy_has_exotic_dtypes_and_strides(tmp_path, monkeypatch):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 16 * KiB)
    arrays = {
        name: random_array((90, 70), getattr(ml_dtypes, name))
        for name in ("bfloat16", "float8_e4m3fn")
    }
    with gpuio.Context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", arrays)
        found = ctx.load(path)
        assert all(isinstance(found[name], cupy.ndarray) for name in arrays)
        assert [array.dtype.name for array in found.values()] == ["bfloat16", "uint8"]
        rows = ctx.array(path, name="float8_e4m3fn")
        assert next(iter(gpuio.batches(rows, 90))).get().tobytes() == rows[:].get().tobytes()
        ctx.save(path, {name: array.T for name, array in found.items()})
        for name, array in ctx.load(path, device="cpu").items():
            assert array.tobytes() == arrays[name].T.tobytes()
        ctx.save(path, tensors := weights(2))
        into = {name: cupy.zeros((300, 64)).T for name in tensors}
        ctx.load(path, into=into, cast=True)
    assert_same(into, {name: array.astype(float) for name, array in tensors.items()}, cupy.asnumpy)


@pytest.mark.parametrize("device", DEVICES)
def test_jax_loads_saves_streams_and_batches(tmp_path, device):
    pytest.importorskip("jax")
    arrays = {
        "f": np.arange(600, dtype=np.float32).reshape(200, 3),
        "b": np.arange(9).astype(ml_dtypes.bfloat16),
    }
    program = """
        import sys, jax, gpuio
        folder, device = sys.argv[1:]
        with gpuio.Context(device=device) as ctx:
            tensors = ctx.load(f"{folder}/x", framework="jax")
            ctx.save(f"{folder}/y", tensors)
            rows = ctx.array(f"{folder}/x", name="f", framework="jax")
            chunks = [chunk.data for chunk in ctx.stream(f"{folder}/x", framework="jax")]
            batches = list(gpuio.batches(rows, 7))
        assert (jax.numpy.concatenate(batches) == tensors["f"]).all()
        assert bytes(chunks[0].tolist()) == open(f"{folder}/x", "rb").read()
        arrays = *tensors.values(), *chunks, *batches
        print(*{array.device.platform for array in arrays}, tensors["b"].dtype)
    """
    with gpuio.Context(device="cpu") as ctx:
        ctx.save(tmp_path / "x", arrays)
        quiet = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_CPP_MIN_LOG_LEVEL": "3"}
        quiet |= {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
        said = run_python(program, tmp_path, device, **quiet)
        assert said == f"{'cpu' if device == 'cpu' else 'gpu'} bfloat16"
        for name, array in ctx.load(tmp_path / "y").items():
            assert_array_equal(array, arrays[name], strict=True)


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_chunks_that_are_dropped_on_a_busy_side_stream_keep_their_bytes(tmp_path, framework):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    gpu.framework_on_a_real_gpu(framework)
    (content := np.arange(32, dtype=np.uint8).repeat(MiB)).tofile(path := tmp_path / "x")
    side_stream, copies, busy = cupy.cuda.Stream(non_blocking=True), [], cupy.ones(64 * MiB)
    with gpuio.Context() as ctx:
        for chunk in ctx.stream(path, chunk_bytes=MiB, framework=framework):
            with side_stream:
                for _ in range(20):
                    busy *= 1
                copies.append(cupy.asarray(chunk.data).copy())
    side_stream.synchronize()
    assert_array_equal(cupy.concatenate(copies).get(), content)


def test_a_batch_can_change_in_place_while_autograd_holds_the_one_before(torch, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones((4000, 2), np.float32))
    weight = torch.ones(2, requires_grad=True)
    with gpuio.open(path, framework="torch", device="cpu") as data:
        sum((x.div_(2) * weight).sum() for x in gpuio.batches(data, 4)).backward()
    assert weight.grad.tolist() == [2000, 2000]


def test_jax_gets_no_integer_that_it_would_cut_down(tmp_path):
    pytest.importorskip("jax")
    np.savez(path := tmp_path / "x.npz", small=np.arange(3), large=np.array([2**40]))
    program = """
        import sys, gpuio
        with gpuio.Context(device="cpu") as ctx:
            print(ctx.load(sys.argv[1], names=["small"], framework="jax")["small"])
            try:
                ctx.load(sys.argv[1], framework="jax")
            except OverflowError as error:
                print(error)
    """
    said = run_python(program, path, JAX_PLATFORMS="cpu")
    assert said.startswith("[0 1 2]") and said.endswith("set jax_enable_x64")


@pytest.mark.parametrize("device", DEVICES)
def test_jax_gets_no_infinity_for_a_finite_number_and_keeps_fp4(tmp_path, device):
    pytest.importorskip("jax")
    arrays = {"fits": [np.inf, np.nan, 1e-300, 3e38], "real": [-1e300], "imag": [np.inf + 1e300j]}
    np.savez(tmp_path / "x.npz", **arrays)
    entry = {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}
    write_safetensors(tmp_path / "fp4", {"w": entry}, b"abcd")
    program = """
        import sys, gpuio
        folder, device = sys.argv[1:]
        with gpuio.Context(device=device) as ctx:
            ctx.save(f"{folder}/again", ctx.load(f"{folder}/fp4", framework="jax"))
            for name in ("fits", "real", "imag"):
                try:
                    print(ctx.load(f"{folder}/x.npz", names=[name], framework="jax")[name].dtype)
                except OverflowError as error:
                    print(str(error).split()[-1])
    """
    quiet = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_CPP_MIN_LOG_LEVEL": "3"}
    quiet |= {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    said = run_python(program, tmp_path, device, **quiet)
    assert said.split() == ["float32", "jax_enable_x64", "jax_enable_x64"]
    assert entry_of(tmp_path / "again", "w") == ("F4", [2, 4], b"abcd")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("code", "shape"), [("F4", [8, 3]), ("F6_E2M3", [2, 8])])
def test_torch_saves_a_packed_tensor_as_it_was_stored(torch, tmp_path, device, code, shape):
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, 12]}
    path = write_safetensors(tmp_path / "x", {"w": entry}, data := bytes(range(12)))
    with gpuio.Context(device=device) as ctx:
        ctx.save(tmp_path / "y", ctx.load(path, framework="torch"))
    assert entry_of(tmp_path / "y", "w") == (code, shape, data)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_module_gets_its_version_back(torch, tmp_path, is_nested):
    def model(**options):
        return torch.nn.Sequential(torch.ao.quantization.MinMaxObserver(**options))

    saved, fresh = model(eps=2**-12).state_dict(), model()
    with gpuio.Context(device="cpu") as ctx:
        ctx.save(path := tmp_path / "x.safetensors", {"model": saved} if is_nested else saved)
        found = ctx.load(path, framework="torch")
    fresh.load_state_dict(found["model"] if is_nested else found)
    assert fresh[0].eps == 2**-12


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_load_in_place_makes_autograd_refuse_the_old_graph(torch, tmp_path, device, dtype):
    save_file({"w": np.ones(3, dtype)}, path := tmp_path / "x.safetensors")
    weight = torch.nn.Parameter(torch.zeros(3, device=device))
    alias = weight.data.requires_grad_()  # It has the same memory, but its own version.
    losses = (weight * weight).sum(), (alias * alias).sum()
    into = {"w": weight.detach(), "tied": alias}
    with gpuio.Context() as ctx:
        with pytest.raises(KeyError):
            ctx.load(path, into=into | {"new": torch.zeros(1)}, cast=True)
        losses[0].backward(retain_graph=True)

        loading = ctx.load(path, into=into, cast=True, wait=False)
        loading.ready("w").result()
        new_loss = (weight * weight).sum()
    new_loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("fails", [False, True])
async def test_autograd_refuses_a_graph_from_before_or_during_a_load(torch, sim, fails):
    weight = torch.nn.Parameter(torch.zeros(MiB))
    async with gpuio.Context() as ctx:
        await ctx.save("/data/x", {"w": np.ones(MiB, np.float32)})
        sim.target("/data", bandwidth=MiB)
        if fails:
            sim.fail("/data/x", errno.EIO, at=4 * MiB)
        before = (weight * weight).sum()
        loading = ctx.load("/data/x", into={"w": weight})
        await asyncio.sleep(1)
        assert not loading.done()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            before.backward()
        during = (weight * weight).sum()
        await asyncio.gather(loading, return_exceptions=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        during.backward()


EDGE_VALUES = [
    0,
    -0.0,
    0.1,
    -1.5,
    2.5,
    200,
    449,
    465,
    -7e4,
    1e30,
    1 + 2**-8 + 2**-40,
    np.inf,
    np.nan,
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", ["float64", "float32", "bfloat16", "float8_e5m2", "int64"])
def test_a_cast_into_a_tensor_is_torch_s_own(torch, tmp_path, device, stored):
    source = torch.tensor(EDGE_VALUES, dtype=torch.float64).to(getattr(torch, stored))
    dtypes = {name: getattr(torch, name) for name in safetensors.DTYPES.values()}
    into = {
        name: torch.empty(len(source), dtype=its, device=device) for name, its in dtypes.items()
    }
    into["scalar"] = torch.empty((), dtype=torch.float8_e4m3fn, device=device)
    tensors = dict.fromkeys(dtypes, source) | {"scalar": source[7]}
    with gpuio.Context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", tensors)
        ctx.load(path, into=into, cast=True)
    for name, found in into.items():
        expected = torch.empty_like(found).copy_(tensors[name].to(device))
        assert torch.equal(*(t.view(-1).view(torch.uint8) for t in (found, expected))), name


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", "f4", "c8"])
def test_a_cast_into_a_cupy_array_is_cupy_s_own(tmp_path, dtype):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    values = np.array(EDGE_VALUES)
    save_file({"w": values, "scalar": np.array(465.0)}, path := tmp_path / "x.safetensors")
    into = {"w": cupy.zeros(2 * len(values), dtype)[::2], "scalar": cupy.zeros((), dtype)}
    with gpuio.Context() as ctx:
        ctx.load(path, into=into, cast=True)
    assert_array_equal(into["w"].get(), cupy.asarray(values).astype(dtype).get())
    assert_array_equal(into["scalar"].get(), cupy.asarray(465.0).astype(dtype).get())


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_ties_its_head_refuses_an_untied_checkpoint(torch, tmp_path, device):
    def model():
        layers = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
        return torch.nn.Sequential(*layers).to(device)

    untied, tied = model(), model().bfloat16()
    tied[1].weight = tied[0].weight
    with gpuio.Context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", untied.state_dict())
        with pytest.raises(ValueError, match="share their memory"):
            ctx.load(path, into=tied.state_dict(), cast=True)
        untied[1].weight = untied[0].weight
        ctx.save(path, untied.state_dict())
        ctx.load(path, into=tied.state_dict(), cast=True)
    assert torch.equal(tied[1].weight, untied[0].weight.bfloat16())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["plain", "strided", "conjugate", "negative", "fp4"])
def test_a_view_of_a_freed_storage_is_refused_by_name(torch, tmp_path, device, kind):
    flat = torch.ones(16, dtype=torch.complex64, device=device)
    view = {
        "plain": flat[8:],
        "strided": flat.view(4, 4)[1:].T,
        "conjugate": flat[8:].conj(),
        "negative": flat[8:].conj().imag,
        "fp4": flat.view(torch.float4_e2m1fn_x2)[8:],
    }[kind]
    with gpuio.Context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", {"layer": {"w": view}})
        flat.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"'layer\.w': .*storage"):
            ctx.save(path, {"layer": {"w": view}})
        with pytest.raises(ValueError, match=r"'layer\.w': .*(storage|lazy view)"):
            ctx.load(path, into={"layer": {"w": view}})
