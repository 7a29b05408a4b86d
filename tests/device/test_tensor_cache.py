"""Tensors whose layouts are remembered, and which then change."""

import random
import types
import weakref

import pytest

from gpuio.device import _tensor_state
from gpuio.transports import iovec
from tests import gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

DEVICES = ["cpu", "cuda"] if gpu.IS_REAL and torch.cuda.is_available() else ["cpu"]


def plan(tensor):
    """Return what a plan of the tensor's last row says, or its error."""
    try:
        (transfer,), _ = iovec.plan_vectored(True, tensor, ([0], [len(tensor) - 1]), "idle")
    except ValueError as error:
        return str(error)
    permutations = getattr(transfer, "permutations", None)
    return transfer.device, transfer.table.tolist(), permutations, transfer.keep[0]._cdata


class NeverRemembered(torch.Tensor):
    """The adapters read every subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def plan_anew(tensor):
    tensor.__class__ = NeverRemembered
    try:
        return plan(tensor)
    finally:
        tensor.__class__ = torch.Tensor


class Questions(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), keywords=None):
        self.count += function.__name__ != "__len__"
        return function(*args, **keywords or {})


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_is_asked_nothing_about_tensors_that_have_not_changed(device):
    if not _tensor_state.is_known_release(torch.__version__):
        pytest.skip("this PyTorch's tensors are read anew each time")
    layers = [torch.zeros(4, 2, 3, 2, 5, device=device) for _ in range(8)]
    for is_first in (True, False):
        with Questions() as questions:
            iovec.plan_vectored(False, layers, ([[0]] * 8, [1]), "idle")
            iovec.plan_contiguous(False, layers[0], 0, "idle")
        assert bool(questions.count) is is_first
        layers[0] += 1
    assert [layer._version for layer in layers[:2]] == [6, 2]


def regrow(tensor, nbytes):
    """Free the storage and allocate it again, which usually gives it the same address."""
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(nbytes)


def replace_storage(tensor):
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    tensor.data = torch.empty(0, dtype=dtype, device=device)
    tensor.data = torch.empty(shape, dtype=dtype, device=device)


def new(tensor, *shape):
    return torch.empty(shape, dtype=torch.float32, device=tensor.device)


def might_crash_pytorch(tensor):
    """Whether it lies outside its storage, or that is shared memory, which cannot be resized."""
    last = sum(
        (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    end = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return end > tensor.untyped_storage().nbytes() or (tensor.is_cpu and tensor.is_shared())


CHANGES = [
    lambda t: None,
    lambda t: t.transpose_(-1, -2),
    lambda t: t.unsqueeze_(1),
    lambda t: t.squeeze_(1),
    lambda t: t.resize_(4, 2, 2, 2, 2),
    lambda t: t.resize_(2, 4, 2, 2, 2),
    lambda t: t.resize_(2, 2, 2, 2, 2, 2),
    lambda t: t.resize_(4, 2, 2, 2, 2, 1),
    lambda t: t.as_strided_(t.shape, t.stride(), t.storage_offset() + 1),
    lambda t: t.set_(new(t, 128).untyped_storage(), 0, (4, 4), (8, 1)),
    lambda t: t.untyped_storage().resize_(t.untyped_storage().nbytes() + 512),
    lambda t: regrow(t, 0),
    lambda t: regrow(t, 200),
    lambda t: regrow(t, 256),
    replace_storage,
    lambda t: setattr(t, "data", t.view(torch.int16)),
    lambda t: setattr(t, "data", t._neg_view()),
    lambda t: setattr(t, "data", t.view(torch.complex64).conj()),
    lambda t: setattr(t, "data", new(t, 4, 4, 4)),
    lambda t: setattr(t, "data", torch.empty(4, 4, 4, device=DEVICES[-1] if t.is_cpu else "cpu")),
    lambda t: torch.utils.swap_tensors(t, new(t, 4, 4, 4)),
    lambda t: t.share_memory_(),
]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("device", DEVICES)
def test_a_remembered_tensor_is_planned_as_a_new_one_after_any_changes(device):
    choose, outcomes = random.Random(0).choice, set()
    for _ in range(1500):
        tensor = torch.empty(4, 2, 2, 2, 2, device=device)
        for _ in range(4):
            plan(tensor)
            if might_crash_pytorch(tensor):
                break
            try:
                choose(CHANGES)(tensor)
            except (RuntimeError, IndexError):
                break
            outcome = plan(tensor)
            assert outcome == plan_anew(tensor)
            outcomes.add(type(outcome))
    assert outcomes == {str, tuple}


def test_a_tensor_that_shares_its_bytes_until_a_write_gets_its_own_first():
    tensor = torch.zeros(4, 8)
    plan(tensor)
    clone = tensor._lazy_clone()
    address = plan(tensor)[1][1][0]
    assert address == tensor[3].data_ptr() != clone[3].data_ptr()


@pytest.mark.parametrize("device", DEVICES)
def test_a_plan_keeps_the_remembered_storage_and_the_cache_does_not(device):
    tensor = torch.zeros(4, 8, device=device)
    plan(tensor)
    transfers, _ = iovec.plan_contiguous(False, tensor, 0, "idle")
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage().data_ptr() == transfers[0].address
    del transfers
    assert storage() is None


def test_more_tensors_than_the_cache_holds_keep_their_own_layouts():
    layers = [torch.empty(2, 1 + i % 7) for i in range(3000)]
    for _ in range(2):
        (transfer,), _ = iovec.plan_vectored(False, layers, ([[0]] * 3000, [1]), None)
        assert transfer.table[1].tolist() == [layer[1].data_ptr() for layer in layers]


def test_no_tensor_is_remembered_if_a_change_does_not_show(monkeypatch):
    assert _tensor_state.find_state(64, 96) is None
    monkeypatch.setattr(torch.Tensor, "as_strided_", lambda tensor, *_: tensor)
    assert _tensor_state.find_state(224, 96) is None


@pytest.mark.parametrize(
    "version", ["2.9.1", "2.13.1+cpu", "2.13.0a0+git1234567", "2.13.0.dev20260101+cu130", "3.0.0"]
)
def test_the_memory_of_an_unknown_pytorch_is_never_read(monkeypatch, version):
    reads = []
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(_tensor_state.ctypes, "string_at", lambda *place: reads.append(place))
    assert _tensor_state.find_state(224, 96) is None and not reads


def test_an_object_that_only_stands_for_a_storage_is_not_read_as_one():
    plan(torch.zeros(4, 8))
    tensor = torch.zeros(4, 8)
    storage = tensor.untyped_storage()
    stand_in = types.SimpleNamespace(data_ptr=storage.data_ptr, nbytes=storage.nbytes, _cdata=0)
    tensor.untyped_storage = object
    with pytest.raises(AttributeError):
        plan(tensor)
    tensor.untyped_storage = lambda: stand_in
    assert plan(tensor)[1][1] == [tensor[3].data_ptr()]


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_tensor_at_the_address_of_a_freed_one_has_its_own_layout(device):
    shared, choose, addresses = torch.empty(64, device=device), random.Random(0).choice, set()
    for _ in range(300):
        base = choose([shared, torch.empty(64, device=device)])
        tensor = base.as_strided((choose([2, 3]), choose([4, 8])), (8, 1), choose([0, 8]))
        addresses.add(tensor._cdata)
        assert plan(tensor) == plan_anew(tensor)
        del base, tensor
    assert len(addresses) < 300
