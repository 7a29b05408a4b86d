"""Fuzzes the parsers of the formats of torch.save and GGUF. It needs the package atheris:

    python -m tests.formats.fuzz TARGET -max_total_time=120

`TARGETS` has the targets, and libFuzzer takes the further arguments. Any error but a FormatError is
a finding, and so is a tensor that lies outside its file. `test_fuzz.py` runs the same checks on a
few seeded mutations, without atheris.
"""

import collections
import contextlib
import io
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from gpuio import FormatError, UnavailableError
from gpuio.formats import PREFIX_BYTES, HeaderParser, gguf, pytorch
from gpuio.formats._pickle import PERSISTENT_ID, Call, PickleParser
from gpuio.formats._torch_state import ALLOWED_GLOBALS, PickledState
from gpuio.formats.pickle_writer import pickle_of_tensor
from gpuio.formats.pytorch_writer import TorchArchive
from tests.formats import gguf_files as g
from tests.formats import torch_files as t

STORAGES = [t.Storage(np.arange(12, dtype=dtype)) for dtype in ("f4", "i8", "c8")]
STORAGES.append(t.Storage(np.arange(12, dtype="u1"), "cuda:0", "QUInt8"))


def parse(file_format, data):
    parser = HeaderParser(file_format, data[:PREFIX_BYTES], len(data))
    while parser.ranges:
        assert all(offset >= 0 and nbytes >= 0 for offset, nbytes in parser.ranges)
        parser.feed([data[offset : offset + nbytes] for offset, nbytes in parser.ranges])
    return parser.header


def check(file_format, data):
    """Return whether the file is accepted. Raise if it is accepted or refused wrongly."""
    try:
        header = parse(file_format, data)
    except FormatError:
        return False
    dict(header.metadata)
    for name, tensor in header.tensors.items():
        member, view = header.members.get(name), header.views.get(name)
        size = member.nbytes if member and member.is_deflated else len(data)
        assert 0 <= tensor.offset <= size - tensor.span_bytes
        assert min(tensor.strides, default=0) >= 0
        if view:
            end = view.storage_offset + view.storage_bytes
            assert view.storage_offset <= tensor.offset <= end - tensor.span_bytes
            assert end <= size
    if header.tree:
        _check_tree(header)
    return True


def _check_tree(state):
    assert set(state.tree.names_below(state.tree.top)) == set(state.tensors)
    with contextlib.suppress(FormatError, UnavailableError):
        state.tree.rebuild({name: np.zeros(1) for name in state.tensors})


def _states():
    floats, integers, complexes, data = STORAGES
    first = [t.view(each, 0, (12,), (1,)) for each in STORAGES]  # This fixes the storages' keys.
    name, hooks = t.Named, collections.OrderedDict()
    weights = collections.OrderedDict(w=t.view(floats, 2, (2, 3), (1, 2)))
    weights._metadata = {"": {"version": 1}}
    layout = name("torch.serialization._get_layout")("torch.sparse_coo")
    sparse = t.view(integers, 0, (1, 2), (2, 1)), first[0], name("torch.Size")((4,)), True
    quantized = name("torch.per_channel_affine"), first[0], first[1], 0
    for rest in (
        [weights, weights, {1: 2.5, (3, "k"): [None, True, 2**70, -5]}, collections.Counter("ab")],
        [b"", b"\xff", bytearray(b"x"), {1, (2,)}, frozenset("a"), 1j, io.BytesIO(b"abc")],
        [np.arange(4).reshape(2, 2).T, np.float32(1), np.array(["é"]), np.dtype("i2")],
        [name("torch.device")("cuda", 1), {name("torch.float16"): first[0]}, floats],
        [t.view(complexes, 0, (3,), (4,), {"conj": True})],
        [name("torch._utils._rebuild_parameter_with_state")(first[0], True, hooks, {"a": 1})],
        [name("torch._utils._rebuild_sparse_tensor")(layout, sparse)],
        [name("torch._utils._rebuild_qtensor")(data, 0, (12,), (1,), quantized, False, hooks)],
        [
            name("torch._utils._rebuild_meta_tensor_no_storage")(
                name("torch.int8"), (2,), (1,), False
            )
        ],
        [name("torch._utils._rebuild_nested_tensor")(*first)],
    ):
        yield [first, *rest]


def _pickle_seeds():
    return [t.members_of(state, protocol)["data.pkl"] for state in _states() for protocol in (2, 5)]


def _archive_seeds():
    state = {"w": t.view(STORAGES[0], 1, (2, 2), (4, 1))}
    ours = TorchArchive(pickle_of_tensor("uint8", (0,)), [0], {"key": "value"})
    return [t.new_file(state), t.deflated_file(state), bytes(ours.framing)]


def _gguf_seeds():
    metadata = {
        "general.alignment": (g.UINT32, 8),
        "split.count": (g.UINT16, 2),
        "tokens": (g.ARRAY, (g.STRING, ["a", "bc"])),
        "nested": (g.ARRAY, (g.ARRAY, [(g.UINT16, [1, 2])])),
    }
    tensors = {"f": (g.F32, (2, 2), bytes(16)), "q": (g.Q8_0, (1, 32), bytes(34))}
    return [g.gguf_file(metadata, tensors, order) for order in "<>"]


_OTHER_MEMBERS = {f"data/{key}": each.array.tobytes() for key, each in enumerate(STORAGES)}


def _check_pickle(data):
    """Put the pickle in an archive, since a mutation of a whole archive would fail its CRC."""
    return check(pytorch.FORMAT, t.zipped({"data.pkl": data, **_OTHER_MEMBERS}))


_ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**64, 1.5, "", "cpu", b"x", (), (1,), (-1, 2), []]


def _check_calls(data):
    """Change values of a parsed pickle, which reaches further than changing its bytes does.

    The first byte chooses the pickle. Each further three choose a value, and what replaces it.
    """
    pickled = _PICKLES[sum(data[:1]) % len(_PICKLES)]
    top, places = PickleParser(ALLOWED_GLOBALS).parse(pickled), []

    def copied(value):
        """Return a copy whose tuples can be changed, and note each place in it."""
        if isinstance(value, Call):
            value = Edited(value, [value.arguments, value.items, value.state])
        elif isinstance(value, list | tuple):
            value = Edited(value, list(value))
        else:
            return value
        value.parts[:] = map(copied, value.parts)
        places.extend((value.parts, index) for index in range(len(value.parts)))
        return value

    def restored(value, depth):
        if not isinstance(value, Edited) or depth > 20:
            return None if isinstance(value, Edited) else value
        parts = [restored(part, depth + 1) for part in value.parts]
        if not isinstance(value.original, Call):
            return type(value.original)(parts)
        call, is_id = (
            Call(value.original.function, parts[0]),
            value.original.function == PERSISTENT_ID,
        )
        call.arguments = parts[0] if is_id or type(parts[0]) is tuple else (parts[0],)
        call.items, call.state = parts[1] if type(parts[1]) is list else None, parts[2]
        return call

    top = copied(top)
    values = [*_ODD_VALUES * 4, *(parts[index] for parts, index in places)]
    for high, low, choice in zip(data[1:13:3], data[2::3], data[3::3], strict=False):
        parts, index = places[(high << 8 | low) % len(places)]
        parts[index] = values[choice * (1 + high % 3) % len(values)]
    try:
        state = PickledState(restored(top, 0), len(pickled))
    except FormatError:
        return False
    for storage, layout, *_ in state.tensors.values():
        assert 0 <= layout.offset <= storage.nbytes - layout.span_bytes
    _check_tree(state)
    return True


Edited = collections.namedtuple("Edited", "original parts")
_PICKLES = _pickle_seeds()

TARGETS = {
    "calls": (lambda: [bytes([number]) for number in range(len(_PICKLES))], _check_calls),
    "pickle": (_pickle_seeds, _check_pickle),
    "archive": (_archive_seeds, lambda data: check(pytorch.FORMAT, data)),
    "old": (lambda: list(map(t.old_file, _states())), lambda data: check(pytorch.FORMAT, data)),
    "gguf": (_gguf_seeds, lambda data: check(gguf.FORMAT, data)),
}
"""For each target, a function that gives valid inputs, and the check of one input."""


def main():
    import atheris

    sys.modules["torch"] = None  # Importing it would count as a hang.
    for name, module in list(sys.modules.items()):
        if name.startswith("gpuio.formats."):
            classes = [each for each in vars(module).values() if isinstance(each, type)]
            for owner in (module, *classes):
                for each in vars(owner).values():
                    if hasattr(each, "__code__") and each.__module__ == name:
                        atheris.instrument_func(each)
    seeds, run = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for seed in seeds():
            Path(corpus, str(zlib.crc32(seed))).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-timeout=20", *sys.argv[2:]], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
