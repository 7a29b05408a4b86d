"""States to save, and short ways to save, load and compare them. Importing this needs PyTorch."""

import contextlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

from gpuio.integrations.dcp import StorageReader, StorageWriter

DTYPES = [
    getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("float8_e8m0fnu", "complex64", "complex128", "bool"),
        *("int64", "int32", "int16", "int8", "uint8", "uint16"),
    )
]


def numbered(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel()).float().reshape(shape)


def varied_state(where, start=0):
    """Return a state with every kind of item."""
    table = numbered(40, 50, start=start).to(where)
    return {
        "dtypes": {
            str(dtype): (numbered(5, 3, start=start) % 7 + 1).to(dtype).to(where)
            for dtype in DTYPES
        },
        "large": numbered(600, 1000, start=start).to(where),
        "parameter": torch.nn.Parameter(table.clone()),
        "on the host": numbered(7, start=start),
        "scalar": torch.tensor(3.5 + start, device=where),
        "empty": torch.zeros(0, 4, device=where),
        "transposed": table.clone().T,
        "every other": table.clone()[3::2, 1::3],
        "channels last": numbered(2, 3, 4, 5).to(where, memory_format=torch.channels_last),
        "conjugate": torch.complex(table, table).conj(),
        "in a list": [table[0].clone(), {"deep": table[1].clone()}],
        "values": {
            "step": 7 + start,
            "betas": (0.9, 0.99),
            "name": "é",
            "nothing": None,
            "bytes": b"\0\xff",
            "dtype": torch.bfloat16,
            "tensor in a tuple": (1, torch.ones(2)),
        },
    }


def blanked(state):
    """Return a state of the same form, with the same strides, and with nothing of its content."""

    def blank(value):
        if not isinstance(value, torch.Tensor):
            return "blank"
        like = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
        like.untyped_storage().fill_(0)
        return like

    return tree_map(blank, state, is_leaf=lambda value: isinstance(value, tuple))


def assert_same(found, expected):
    def comparable(value):
        if not isinstance(value, torch.Tensor):
            return value
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1)
        return value.dtype, value.shape, value.device, flat.view(torch.uint8).numpy().tobytes()

    ours, theirs = (
        {keystr(path): comparable(leaf) for path, leaf in tree_leaves_with_path(state)}
        for state in (found, expected)
    )
    different = [path for path in ours | theirs if ours.get(path, ...) != theirs.get(path, ...)]
    assert not different, different


def save(state, folder, planner=None, **options):
    return dcp.save(state, storage_writer=StorageWriter(folder, **options), planner=planner)


def stock_save(state, folder, **options):
    return dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options))


def load(state, folder, planner=None, **options):
    dcp.load(state, storage_reader=StorageReader(folder, **options), planner=planner)
    return state


def stock_load(state, folder):
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    return state


@contextlib.contextmanager
def fails_with(kind, message=None):
    """Expect the exception in which PyTorch wraps the failure of the one rank."""
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    ((error, _),) = caught.value.failures.values()
    with pytest.raises(kind, match=message):
        raise error


class Shards(torch.Tensor):
    """Some boxes of a larger tensor, by the protocol through which a DTensor is checkpointed."""

    def __new__(cls, shape, boxes):
        """`boxes` has each box's tensor, by its offsets."""
        (self := torch.empty(shape, device="cpu").as_subclass(cls)).boxes = boxes
        return self

    def __create_chunk_list__(self):
        return [dcp.ChunkStorageMetadata(torch.Size(at), t.shape) for at, t in self.boxes.items()]

    def __create_write_items__(self, name, _):
        planner, index = dcp.planner, dcp.metadata.MetadataIndex
        return [
            planner.WriteItem(
                index(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk, dcp.metadata.TensorProperties(tensor.dtype), self.shape
                ),
            )
            for chunk, tensor in zip(self.__create_chunk_list__(), self.boxes.values(), strict=True)
        ]

    def __get_tensor_shard__(self, index):
        return self.boxes[tuple(index.offset)]
