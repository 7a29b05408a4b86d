"""The planners, against a model in plain Python, and with arrays that change between calls."""

import contextlib
import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from gpuio.device import _gpu, _torch, memories_of, memory_of
from gpuio.transports import RowTransfer, Transfer, _vectored, iovec
from tests import gpu
from tests.support import blank, noise, run_python, same

needs_gpu = pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")


def pieces_of(write, buffers, *where):
    transfers, _ = iovec.plan_vectored(write, buffers, where, "idle")
    for transfer in transfers:
        pieces = list(transfer.pieces(0, transfer.nbytes))
        assert transfer.end_offset() == max(offset + size for offset, _, size in pieces)
    return [piece for each in transfers for piece in each.pieces(0, each.nbytes)]


def overlap(ranges):
    ranges = sorted(ranges)
    return any(b[0] < a[0] + a[1] for a, b in itertools.pairwise(ranges))


@pytest.fixture(params=[0, iovec.MAX_PIECES_IN_CALL])
def limit(request, monkeypatch):
    """The most pieces whose table the call finishes."""
    monkeypatch.setattr(_vectored, "MAX_PIECES_IN_CALL", request.param)
    monkeypatch.setattr(_vectored, "MAX_LIST_PIECES_IN_CALL", request.param)
    return request.param


@pytest.fixture
def no_sort(monkeypatch):
    monkeypatch.setattr(_vectored, "_overlap", None)
    monkeypatch.setattr(_vectored, "_overlap_at_size", None)


def test_random_plans_agree_with_a_model(limit):
    rng, memory, outcomes = np.random.default_rng(0), blank(4096), set()
    for _ in range(3000):
        write, count, size, pitch = rng.random() < 0.5, *rng.integers(1, [6, 7, 30]).tolist()
        layers = []
        for _ in range(rng.integers(1, 4)):
            row_bytes = size if rng.random() < 0.8 else int(rng.integers(0, 7))
            stride = int(rng.choice([pitch, pitch, -pitch, row_bytes]))
            start = 500 + int(rng.integers(0, rng.choice([30, 3000])))
            layers.append(as_strided(memory[start:], (8, row_bytes), (stride, 1)))
        rows = rng.choice(8, count, replace=rng.random() < 0.2)
        offsets = rng.integers(0, 40, (count, len(layers))).T * int(rng.choice([1, size, pitch]))
        if rng.random() < 0.4:  # The offsets are sums, or all but one are.
            offsets = rng.integers(0, 4, (len(layers), 1)).cumsum(0) * size + offsets[0]
            offsets[-1, -1] += rng.random() < 0.2
        windows = (count, 12) if rng.random() < 0.5 else ()

        cells = [(j, i) for j in range(len(layers)) for i in range(count) if layers[j].size]
        if windows:
            cells.sort(key=lambda cell: cell[::-1])
        in_file = offsets + (np.arange(count) << 12) if windows else offsets
        expected = [
            (in_file[j, i], layers[j][rows[i]].ctypes.data, layers[j].shape[1]) for j, i in cells
        ]
        outcomes.add((write, clash := overlap((piece[not write], piece[2]) for piece in expected)))
        if clash:
            with pytest.raises(ValueError, match="named twice"):
                pieces_of(write, layers, offsets, rows, *windows)
        else:
            assert pieces_of(write, layers, offsets, rows, *windows) == expected
    assert len(outcomes) == 4


@pytest.mark.parametrize("pitch", [24, 25, 4096, 3 << 40])
@pytest.mark.parametrize("nudge", [-1, 1])
@pytest.mark.parametrize("last_slot", [999, 400_000])
def test_one_piece_among_evenly_spaced_ones_may_stray(pitch, nudge, last_slot):
    offsets = np.append(np.random.default_rng(0).permutation(999), last_slot) * pitch + 7
    with pytest.raises(ValueError, match="named twice"):
        pieces_of(True, blank(1000, 24), np.append(offsets[1:], offsets[7]), None)
    offsets[offsets == 501 * pitch + 7] += nudge * (pitch - 24)
    assert len(pieces_of(True, blank(1000, 24), offsets, None)) == 1000
    offsets[offsets == 501 * pitch + 7 + nudge * (pitch - 24)] += nudge
    with pytest.raises(ValueError, match="named twice"):
        pieces_of(True, blank(1000, 24), offsets, None)


@pytest.mark.parametrize("write", [False, True])
def test_the_usual_shapes_need_no_sort(no_sort, write):
    rng = np.random.default_rng(0)
    rows, blocks = rng.permutation(500)[:100], rng.permutation(300)[:100]
    in_block = np.broadcast_to(np.arange(8)[:, None] * 24, (8, 100))
    apart, interleaved = [blank(500, 24) for _ in range(8)], list(blank(500, 8, 24).swapaxes(0, 1))
    for layers in (apart, apart[::-1], interleaved, interleaved[::-1]):
        pieces_of(write, layers, in_block + blocks * 8 * 24, rows)
        pieces_of(write, layers, in_block, rows, 100, 40)
    pieces_of(write, apart[0], blocks * 1000 + 17, rows)


@pytest.mark.parametrize("offset", [-1, -(2**63), 2**63 - 1, iovec.MAX_OFFSET - 7])
@pytest.mark.parametrize("windows", [(), (2, 40)])
def test_an_offset_is_checked_with_and_without_windows(offset, windows, limit):
    for offsets in ([[0, offset]] * 2, [[0, 0], [offset, offset]], [[0, 0], [0, offset]]):
        with pytest.raises(ValueError, match=f"{offset} is (negative|too large)"):
            pieces_of(False, [blank(2, 8), blank(2, 8)], offsets, None, *windows)


def test_a_piece_may_end_where_its_window_does_and_no_later(limit):
    layers, offsets = [blank(2, 8), blank(2, 8)], np.array([[0, 40], [16, 56]])
    assert [each[0] for each in pieces_of(True, layers, offsets, None, 2, 6)] == [0, 16, 104, 120]
    with pytest.raises(ValueError, match="57 is too large for 2 sources"):
        pieces_of(True, layers, offsets + 1, None, 2, 6)


@pytest.mark.parametrize("write", [False, True])
def test_the_call_writes_no_table_for_many_offsets_that_are_sums(monkeypatch, no_sort, write):
    monkeypatch.setattr(_vectored, "empty", lambda *shape: np.full(shape, -1))
    count, layers = 1 << 16, [blank(1 << 16, 2) for _ in range(4)]
    offsets = np.arange(4)[:, None] * 2 + np.random.default_rng(0).permutation(count) * 8
    (transfer,), _ = iovec.plan_vectored(write, layers, (offsets, None), None)
    assert (transfer._unfinished[0] == -1).all()
    expected, offsets[:] = offsets.flatten(), 0
    assert same(transfer.table[0], expected) and transfer.end_offset() == 8 * count


@pytest.mark.parametrize(
    "values",
    [
        [1, 0],
        [[1, 2], [3, 4]],
        [[], []],
        [1, np.int32(2)],
        [[1, 2], (3, 4)],
        [2**62],
        [0, True],
        range(2),
        np.array([[1, 2], [3, 4]], ">i8"),
        np.array([[1, 2], [3, 4]], np.uint8).T,
        np.arange(9)[::-5],
        np.ndarray(2, np.int64, bytes(range(17)), 1),
    ],
)
def test_offsets_are_converted_as_numpy_would(values):
    expected = np.array(values, np.int64)
    layers = [blank(2, 1) for _ in expected] if expected.ndim > 1 else blank(2, 1)
    assert [each[0] for each in pieces_of(False, layers, values, None)] == list(expected.flat)


@pytest.mark.parametrize(
    "values", [[1, 2.0], [[1], 2], [[1], [2, 3]], [1, [2]], [0, 2**64], np.array(1)]
)
def test_a_list_of_other_things_is_refused(values):
    with pytest.raises((TypeError, ValueError)):
        pieces_of(False, blank(2, 1), values, None)


def test_a_list_of_buffers_has_a_base_for_each():
    buffers = [blank(3), gpu.GpuArray(blank(4)), blank(0), blank(5)]
    pieces = pieces_of(True, buffers, [1, 2, 3, 4], None, 4, 7)
    assert [(offset, size) for offset, _, size in pieces] == [(1, 3), (388, 5), (130, 4)]


async def test_the_arguments_may_change_after_the_call(ctx, path, content, limit):
    layers, offsets, rows = [blank(3, 8)], np.array([[8, 80]]), np.array([2, 0])
    kept, request = layers[0], ctx.read_many(path, layers, offsets, rows=rows)
    layers[0], offsets[:], rows[:] = None, -1, 1 << 40
    await request
    assert same(kept[2], content[8:16]) and same(kept[0], content[80:88])


async def test_a_long_table_is_finished_off_the_loop(ctx, path, content, monkeypatch):
    monkeypatch.setattr(_vectored, "MAX_HEAP_INTEGERS", 0)
    threads, finish = [], RowTransfer.finish_table

    def note_thread(transfer):
        threads.append(threading.current_thread())
        finish(transfer)

    monkeypatch.setattr(RowTransfer, "finish_table", note_thread)
    out = blank(count := 2 * iovec.MAX_PIECES_IN_CALL, 2)
    await ctx.read_many(path, out, np.arange(count) * 2)
    assert same(out.ravel(), content[: 2 * count])
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("are_sums", [False, True])
async def test_a_list_s_table_is_finished_after_the_call(ctx, tmp_path, are_sums):
    paths, rows = [tmp_path / str(number) for number in range(130)], np.arange(130)[::-1]
    layers, out = list(noise(64 * 130 * 2).reshape(64, 130, 2)), list(blank(64, 130, 2))
    offsets = np.repeat(np.arange(64)[:, None] * 2, 130, axis=1)
    offsets[-1, -1] += not are_sums
    for call, arrays in ((ctx.write_many, layers), (ctx.read_many, out)):
        request = call(paths, arrays, given := offsets.copy(), rows=rows)
        assert not request._operation.transfers[0].has_table
        given[:] = -1
        await request
    assert same(np.array(out), np.array(layers))
    assert paths[1].read_bytes() == np.array(layers)[:, 128].tobytes()


def test_a_contiguous_plan_makes_what_the_constructor_makes():
    (made,), _ = iovec.plan_contiguous(True, array := blank(9), np.int64(5), None)
    model = Transfer(True, -1, array, 9, 5, array.ctypes.data)
    for name in Transfer.__slots__:
        ours, theirs = getattr(made, name, "unset"), getattr(model, name, "unset")
        assert ours is theirs or (type(ours) is type(theirs) and ours == theirs), name


def test_plans_leak_no_references():
    array, held, strided = blank(4, 8), bytearray(8), blank(4, 8)[:, ::2]
    on_gpu = gpu.GpuArray(array)

    def plan_all(times):
        buffers = array, held, on_gpu, array[1:], b"x", strided, None
        for buffer, offset, _ in itertools.product(buffers, (1 << 40, -1, "x"), range(times)):
            memories_of([buffer], True)
            with contextlib.suppress(ValueError, TypeError):
                iovec.plan_contiguous(False, buffer, offset, None)
            with contextlib.suppress(ValueError, TypeError):
                iovec.plan_vectored(False, [buffer], ([[offset]], [0]), None)

    def counts():
        gc.collect()
        return list(map(sys.getrefcount, (array, held, on_gpu))), sys.getallocatedblocks()

    plan_all(100)
    references, blocks = counts()
    plan_all(300)
    assert counts()[0] == references and counts()[1] - blocks < 200


def test_many_memories_at_once_flag_what_is_not_plain():
    declaring = gpu.GpuArray(blank(8))
    declaring.stream = 1
    plain = [blank(3), gpu.GpuArray(blank(5)), gpu.pinned(blank(7))]
    table, keep = memories_of([*plain, blank(8)[::2], b"read-only", None, declaring], True)
    assert table[:, :3].T.tolist() == [list(memory_of(each, True)[:4]) for each in plain]
    assert table[1, 3:].tolist() == [-1] * 4 and keep[3:] == [None] * 4 and keep[1] is plain[1]


# The same layers, again and again


def plan_row(layers, row=1):
    """Return the address and the size of one row of the last layer."""
    return max(pieces_of(False, layers, np.arange(len(layers))[:, None], [row]))[1:]


def test_changes_to_numpy_s_arrays_are_noticed():
    layers = [blank(4, 8), array := blank(4, 8)]
    assert plan_row(layers) == (array.ctypes.data + 8, 8)
    array.resize((2, 16), refcheck=False)
    assert plan_row(layers) == (array.ctypes.data + 16, 16)
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        plan_row(layers)
    owner = blank(4, 8)
    layers[1] = owner[:]
    assert plan_row(layers) == (owner.ctypes.data + 8, 8)
    owner.resize(8, refcheck=False)
    with pytest.raises(ValueError, match="has only 8"):
        plan_row(layers)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_changes_to_tensors_are_noticed(where):
    torch = pytest.importorskip("torch")

    def new(*shape):
        return torch.zeros(shape, dtype=torch.uint8, device=where)

    layers = [new(4, 8), tensor := new(4, 8)]
    for change in (
        lambda: None,
        lambda: setattr(tensor, "data", new(4, 16)),
        lambda: tensor.set_(new(64).untyped_storage(), 3, (4, 5)),
        lambda: tensor.resize_(4, 1 << 20),
        lambda: tensor.untyped_storage().resize_(16 << 20),
        lambda: tensor.resize_(4, 8),
        lambda: setattr(tensor, "data", tensor.cpu()),
        lambda: setattr(tensor, "data", tensor.to(where)),
    ):
        change()
        version = tensor._version
        for _ in range(3):
            assert plan_row(layers) == (tensor[1].data_ptr(), tensor.shape[1])
            (transfer,), _ = iovec.plan_vectored(True, [tensor], ([[0]], [0]), None)
            assert transfer.device == tensor.get_device()
        assert tensor._version == version + 3

    for nbytes, why in ((0, "has been freed"), (16, "has only 16")):
        tensor.untyped_storage().resize_(nbytes)
        with pytest.raises(ValueError, match=why):
            plan_row(layers)
    kept = weakref.ref(layers[0]), weakref.ref(layers[0].untyped_storage())
    layers.clear()
    assert [each() for each in kept] == [None, None]


def test_changes_to_cupy_s_arrays_are_noticed():
    cupy = gpu.framework_on_a_real_gpu("cupy")
    layers = [cupy.zeros((4, 8), cupy.uint8), array := cupy.zeros((4, 8), cupy.uint8)]
    for _ in range(3):
        assert plan_row(layers) == (array.data.ptr + 8, 8)
    array.shape = 2, 16
    assert plan_row(layers) == (array.data.ptr + 16, 16)
    array.data.mem.free()
    with pytest.raises(ValueError, match="has been freed"):
        plan_row(layers)
    kept = weakref.ref(layers[0])
    layers.clear()
    assert kept() is None


def test_a_gpu_array_s_location_is_remembered_while_it_lives(cuda):
    program = """
        import sys, types, weakref
        from gpuio.transports import iovec
        from tests import gpu
        from tests.support import blank

        class PooledMemory(types.SimpleNamespace): ...
        class UnownedMemory(types.SimpleNamespace): ...

        class ndarray:
            __module__ = "cupy"
            shape, strides, itemsize, nbytes, _c_contiguous = (4, 8), (8, 1), 1, 32, True
            device = types.SimpleNamespace(id=0)

            def __len__(self):
                return 4

            def __init__(self, kind):
                self.data = types.SimpleNamespace(ptr=held.base, mem=kind(ptr=held.base, size=32))

        def is_accepted(array):
            try:
                return iovec.plan_vectored(False, array, ([0], [1]), None)[0][0].device == 1
            except ValueError:
                return False

        held = gpu.GpuArray(blank(32), device=1)
        own, foreign = ndarray(PooledMemory), ndarray(UnownedMemory)
        assert all(is_accepted(array) for array in (own, own, foreign, foreign))
        gpu.cuda_controls.initialised = 0  # From now on the driver knows no address.
        assert is_accepted(own) and not is_accepted(foreign)
        own.data.mem.size = 31
        assert not is_accepted(own)
        reference = weakref.ref(own)
        del own
        assert reference() is None and not is_accepted(ndarray(PooledMemory))
        gpu.cuda_controls.initialised = 1
    """
    run_python(program)


def test_a_tensor_is_read_without_dlpack_s_functions_too():
    torch = pytest.importorskip("torch")

    class Older(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    _gpu.add_tensor_class(Older, _torch._increment_each, None)
    tensor = torch.zeros(4, 6, 8)[:, 1:3].as_subclass(Older)
    assert plan_row([tensor]) == (tensor[1].data_ptr(), 64)
    iovec.plan_contiguous(False, tensor[1].as_subclass(Older), 0, None)
    assert tensor._version == 2
    for unusual in (torch.zeros(4, dtype=torch.complex64).conj(), torch.zeros(4)._neg_view()):
        for each in (unusual, unusual.as_subclass(Older)):
            with pytest.raises(ValueError, match="lazy view"):
                iovec.plan_contiguous(False, each, 0, None)
