"""The reading ahead that the adapters for transformers and vLLM share."""

import errno
import random
import weakref

import pytest

import gpuio

torch = pytest.importorskip("torch")
from safetensors.torch import save_file  # noqa: E402

from gpuio.integrations._tensor_reader import HOST, TensorReader  # noqa: E402

pytestmark = pytest.mark.frameworks

DEVICE = torch.device("cuda:0") if torch.cuda.is_available() else HOST
TENSOR_BYTES = 4096


@pytest.fixture
def tensors():
    return {f"t{number:02}": torch.full((TENSOR_BYTES // 4,), number) * 1.0 for number in range(40)}


@pytest.fixture
def reader(tmp_path, tensors):
    files = [str(tmp_path / f"{number}.safetensors") for number in range(3)]
    for number, file in enumerate(files):
        save_file(dict(list(tensors.items())[number::3]), file)
    with gpuio.Context() as ctx, ctx.trace() as trace:
        reader = TensorReader(ctx, files)
        reader.bytes_read = lambda: sum(
            each.nbytes for each in trace.requests if each.verb == "load"
        )
        yield reader
        reader.close()


def test_no_more_than_the_limit_is_held_besides_the_tensor_in_use(reader, tensors, monkeypatch):
    loads, load = [], gpuio.Context.load

    def noting(ctx, file, names, **options):
        loading = load(ctx, file, names=names, **options)
        loads.extend(map(weakref.ref, loading.result().values()))
        return loading

    monkeypatch.setattr(gpuio.Context, "load", noting)
    reader.schedule(dict.fromkeys(tensors, DEVICE), 8 * TENSOR_BYTES)
    held = []
    for name, expected in tensors.items():
        assert torch.equal(reader.take(name), expected.to(DEVICE))
        reader._ctx.stat(".")  # The context's thread has then let go of the latest request.
        held.append(sum(each() is not None for each in loads))
    assert (max(held), held[-1], len(loads)) == (8, 0, 40)


@pytest.mark.parametrize("limit", [1, 3 * TENSOR_BYTES, 1 << 30])
def test_tensors_may_be_taken_in_any_order_and_each_is_read_once(reader, tensors, limit):
    reader.schedule(dict.fromkeys(list(tensors)[:30], DEVICE), limit)
    for name in random.Random(0).sample(list(tensors), 40):
        assert torch.equal(reader.take(name).cpu(), tensors[name])
    reader.check_unchanged()
    assert reader.bytes_read() <= 40 * TENSOR_BYTES


def test_a_new_schedule_drops_what_it_lacks(reader, tensors):
    reader.schedule(dict.fromkeys(tensors, DEVICE), 8 * TENSOR_BYTES)
    wanted = list(tensors)[30:]
    reader.schedule(dict.fromkeys(wanted, DEVICE), 8 * TENSOR_BYTES)
    assert all(torch.equal(reader.take(name).cpu(), tensors[name]) for name in wanted)
    assert reader.bytes_read() <= 18 * TENSOR_BYTES


def test_a_file_that_is_replaced_between_two_batches_is_an_error(reader, tensors, tmp_path):
    reader.take("t00")
    reader._ctx.save(tmp_path / "0.safetensors", {name: -t for name, t in tensors.items()})
    reader.take("t03")
    with pytest.raises(OSError, match=r"0\.safetensors") as caught:
        reader.check_unchanged()
    assert caught.value.errno == errno.ESTALE
