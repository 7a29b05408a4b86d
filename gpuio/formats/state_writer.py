"""A state to save is a dict or a list of these values, which come back as they went in.

- From Python: dicts, `OrderedDict`, `Counter`, lists, tuples, named tuples, `deque`, sets, text,
  numbers, `None`, `bytes`, `bytearray`, `BytesIO`, `range`, `slice`, paths, `argparse.Namespace`
  and `SimpleNamespace`.
- From NumPy: arrays, scalars and dtypes of numbers.
- From PyTorch: tensors, sparse (COO, CSR, CSC, BSR, BSC) and quantized tensors, `Parameter` and
  `requires_grad`, `dtype`, `device`, `Size`, `layout`, `qscheme` and `memory_format`.
- From CuPy and JAX: arrays.

Keys and members of sets may be any of those that have a hash, other than tensors. Anything else
raises from the call, with its path and its type. For a module or a generator, save its state, and
for a `DTensor`, use a distributed checkpoint. No pickle is stored, so these differences remain:

- A subclass comes back as its base, so a `defaultdict` as a dict and an `IntEnum` as a number. A
  conjugate view comes back as its values.
- The only attribute that is kept is the `_metadata` of a PyTorch state dict, at any level. Such a
  dict comes back as an `OrderedDict`. A load with `names`, or of a list of files, keeps that of the
  outermost dict.
- A named tuple gets its own class if the program has imported that, and otherwise a class with the
  same name and fields.
- A flat dict of dense tensors of one framework and one kind of device is stored as just its
  tensors, without `Parameter` or `requires_grad`. To keep those, nest it.

The application's call only takes a snapshot of the state, and checks each tensor. An async
context's loop waits for that. The tensors' names and the [stored tree][stored-state] are made from
the snapshot when they are first needed, which for a large state is on the save's thread.
"""

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quote
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.caching import cached_property
from gpuio._runtime.gil import clear_paced, paced, paced_slices, share_gil
from gpuio.formats import torch_values
from gpuio.formats._state_snapshot import (
    SCALAR_TYPES,
    Opening,
    StateSnapshot,
    Written,
    scalar_text,
)
from gpuio.formats.python_values import Parts
from gpuio.formats.safetensors import METADATA_KEY
from gpuio.formats.state import FRAMEWORKS, MAPPINGS

_PARTS_PER_CHUNK = 256
_TENSORS_PER_SLICE = 2048
_NAME_SETS = 61
"""A set finds its slots by the low bits of a hash, so this is no power of two."""
_TEXT_PER_VALUE = 32
"""Writing a value takes about as long as copying this many characters into a header."""
_MAX_VALUES_MEASURED = 4096


class EncodedState:
    """A state's tensors, and the text of everything else.

    The constructor raises TypeError or ValueError for a value that a checkpoint cannot hold. Then,
    still within the application's call, `split` must be called for each of `tensors` that may be
    sparse or the like, and after that `finish`. The tensors that result are the file's *rows*.
    """

    def __init__(self, state: object) -> None:
        self._snapshot = snapshot = StateSnapshot(state)
        self.tensors = snapshot.tensors()
        self.is_flat = snapshot.is_flat
        """Whether the state is a dict of plain tensors by name."""
        self.has_tree = True
        """Whether the file needs `tree_text`."""
        self.has_modules = bool(snapshot.modules)
        self._splits: dict[int, Parts] = {}
        """The parts of each of `tensors` that has been split, by its index."""
        self._requires_grad: list[bool] = []

    def split(self, index: int) -> Sequence[Any]:
        """Return the plain tensors that hold one of `tensors`. That is usually just itself."""
        if not (parts := torch_values.take_tensor_apart(self.tensors[index])):
            return (self.tensors[index],)
        self.is_flat = False
        self._splits[index] = parts
        return list(filter(_is_tensor_part, parts.parts.values()))

    def finish(self, is_on_host: NDArray[np.bool_]) -> None:
        """Decide `has_tree`. A flat dict needs one only to say where its tensors differ."""
        self.has_tree = not self.is_flat or self._is_mixed(is_on_host)
        if self.has_tree:
            self._requires_grad = _which_require_grad(self.tensors)

    def _is_mixed(self, is_on_host: NDArray[np.bool_]) -> bool:
        """Return whether a flat dict has several frameworks, or both the host and a GPU."""
        if len(set(map(_framework_of, self._snapshot.tensor_classes))) > 1:
            return True
        # An empty tensor has no address, so it may only seem to be on the host.
        rows = () if is_on_host.all() else np.flatnonzero(is_on_host)
        return any(_says_host(self.tensors[row]) for row in paced(rows))

    @property
    def names(self) -> list[str]:
        """The name of each row, which is its path joined with dots."""
        return self._snapshot.keys if self._has_keys_as_names else self._tree.names

    def may_have_bad_names(self) -> bool:
        """Return False if no name can be other than Unicode, or be reserved. This is quick."""
        reserved = METADATA_KEY.encode()
        try:
            return any(reserved in keys.encode() for keys in self._snapshot.key_texts())
        except UnicodeEncodeError:
            return True

    @property
    def text_length(self) -> int:
        """A measure of the work of writing the names and the text."""
        snapshots = [*self._snapshot.modules.values(), *[self._snapshot] * self.has_tree]
        return sum(map(_text_length_of, snapshots))

    def tree_text(
        self, is_on_host: NDArray[np.bool_], is_empty: NDArray[np.bool_]
    ) -> Iterator[str]:
        """Yield the value for `TREE_KEY` in parts. The arguments have an item for each row.

        A state that version 1 can hold whole is written in that, which an older gpuio reads.
        """
        tree, is_on_host = self._tree, is_on_host.copy()
        for row in paced(np.flatnonzero(is_empty)):  # It has no address that would tell.
            is_on_host[row] = _says_host(tree.tensors[row])
        frameworks = [_framework_of(tensor.__class__) for tensor in paced(tree.tensors)]
        counts = collections.Counter(paced(frameworks))
        is_mixed = len(counts) > 1 or (is_on_host.any() and not is_on_host.all())
        if not (is_mixed or tree.has_new_kinds):
            yield from ('{"version":1,"tree":', *tree.chunks, ',"host":[]}')
            return
        usual = max(counts, key=counts.__getitem__, default=None)
        yield from ('{"version":2,"tree":', *tree.chunks, ',"host":[')
        yield from _joined(_quote(tree.names[row]) for row in np.flatnonzero(is_on_host))
        yield f'],"framework":{scalar_text(usual)},"others":{{'
        rows = paced(zip(tree.names, frameworks, strict=True))
        yield from _joined(f"{_quote(name)}:{scalar_text(of)}" for name, of in rows if of != usual)
        yield "}}"

    def modules_text(self) -> Iterator[str]:
        """Yield the value for `MODULES_KEY` in parts."""
        modules = self._snapshot.modules
        version = 2 if any(each.has_new_kinds for each in modules.values()) else 1
        yield f'{{"version":{version},"dicts":['
        for index, (opening, snapshot) in enumerate(modules.items()):
            number = 0 if self.is_flat else self._tree.number_of_dict[opening]
            yield from (f"{',' if index else ''}[{number},", *_TreeText(snapshot).chunks, "]")
        yield "]}"

    def free(self) -> None:
        """Drop the tensors, the names and the text, a few at a time."""
        if tree := vars(self).pop("_tree", None):
            tree.free()
        self._snapshot.free()
        clear_paced(self.tensors)
        clear_paced(self._splits)

    @cached_property
    def _has_keys_as_names(self) -> bool:
        keys = self._snapshot.keys
        parts = paced_slices(len(keys), _TENSORS_PER_SLICE)
        return self.is_flat and not any(Written in map(type, keys[part]) for part in parts)

    @cached_property
    def _tree(self) -> "_TreeText":
        return _TreeText(self._snapshot, self._splits, self._requires_grad)


class _TreeText:
    """The JSON of a snapshot, and its rows."""

    def __init__(
        self,
        snapshot: StateSnapshot,
        splits: dict[int, Parts] | None = None,
        requires_grad: Iterable[bool] = (),
    ) -> None:
        snapshot.finish_checks()
        self.chunks: list[str] = []
        self.names: list[str] = []
        self.tensors: list[Any] = []
        """The tensor of each name."""
        self.number_of_dict: dict[int, int] = {}
        """As in `ModuleMetadata`, for each key of the snapshot's `modules`."""
        self.has_new_kinds = snapshot.has_new_kinds or bool(splits)
        self._values, self._keys = iter(snapshot.values), iter(snapshot.keys)
        self._lengths, self._modules = enumerate(snapshot.lengths), snapshot.modules
        self._given = enumerate(itertools.chain(requires_grad, itertools.repeat(False)))
        self._splits = splits or {}
        self._parts: list[str] = []
        """The text that has yet to be joined into a chunk."""
        self._containers = 0
        self._taken_names = collections.defaultdict[int, set[str]](set)
        """The names so far, spread by their hashes. One set would hold the GIL long as it grew."""
        self._last_suffix = collections.Counter[str]()
        self._write_container(next(self._values), "")
        self._end_chunk()

    def free(self) -> None:
        for names in self._taken_names.values():
            clear_paced(names)
        for items in (self.names, self.tensors, self.chunks):
            clear_paced(items)

    def _write_container(self, opening: Opening, prefix: str) -> None:
        """The names of the container's tensors begin with `prefix`."""
        parts, kind, (index, length) = self._parts, opening.kind, next(self._lengths)
        if index in self._modules:
            self.number_of_dict[index] = self._containers
        is_mapping = kind in MAPPINGS
        self._containers += is_mapping or kind in ("list", "tuple", "named_tuple")
        parts.append("[" if kind == "list" else f'{{"{kind}":[')
        after = "]" if is_mapping else ""
        for position in range(length):
            before = "," if position else ""
            key = next(self._keys) if opening.has_keys else position
            if type(key) is Written:
                before, key = f"{before}[{key.text},", key.name
            elif is_mapping:
                before = f"{before}[{_quote(key) if type(key) is str else key},"
            value = next(self._values)
            if (cls := type(value)) is Opening:
                parts.append(before)
                self._write_container(value, f"{prefix}{key}.")
                parts.append(after)
            elif cls in SCALAR_TYPES:
                parts.append(f"{before}{value if cls is int else scalar_text(value)}{after}")
            elif cls is Written:
                parts.append(f"{before}{value.text}{after}")
            else:
                parts.append(f"{before}{self._tensor_text(value, f'{prefix}{key}')}{after}")
            if len(parts) >= _PARTS_PER_CHUNK:
                self._end_chunk()
        parts.append("]" if kind == "list" else "]}")

    def _end_chunk(self) -> None:
        self.chunks.append("".join(self._parts))
        self._parts.clear()
        share_gil()

    def _tensor_text(self, tensor: Any, name: str) -> str:
        index, requires_grad = next(self._given)
        if split := self._splits.get(index):
            texts = (self._part_text(part, f"{name}.{key}") for key, part in split.parts.items())
            text = f'{{"{split.kind}":[{",".join(texts)}]}}'
        else:
            text = self._row_text(tensor, name)
        if _is_parameter(tensor.__class__):
            text = f'{{"parameter":[{text},{scalar_text(requires_grad)}]}}'
        elif requires_grad:
            text = f'{{"requires_grad":[{text}]}}'
        else:
            return text
        self.has_new_kinds = True
        return text

    def _part_text(self, part: Any, name: str) -> str:
        if _is_tensor_part(part):
            return self._row_text(part, name)
        if type(part) is list:  # It is a shape.
            self._containers += 1
            return f"[{','.join(map(str, part))}]"
        return scalar_text(part)

    def _row_text(self, tensor: Any, joined: str) -> str:
        name = joined
        while name in (taken := self._taken_names[hash(name) % _NAME_SETS]):
            self._last_suffix[joined] += 1
            name = f"{joined}~{self._last_suffix[joined]}"
        taken.add(name)
        self.names.append(name)
        self.tensors.append(tensor)
        return f'{{"tensor":{_quote(name)}}}'


def _which_require_grad(tensors: list[Any]) -> list[bool]:
    found: list[bool] = []
    if "torch" in sys.modules:
        name, default = itertools.repeat("requires_grad"), itertools.repeat(False)
        for part in paced_slices(len(tensors), _TENSORS_PER_SLICE):
            found += map(getattr, tensors[part], name, default)
    return found


def _text_length_of(snapshot: StateSnapshot) -> int:
    length = len(snapshot.values) * _TEXT_PER_VALUE
    if len(snapshot.values) > _MAX_VALUES_MEASURED:
        return length
    items = snapshot.values + snapshot.keys
    length += sum(map(len, filter(str.__instancecheck__, items)))
    return length + sum(len(each.text) for each in filter(Written.__instancecheck__, items))


def _is_tensor_part(part: Any) -> bool:
    return hasattr(part, "dtype")


def _says_host(tensor: Any) -> bool:
    if _framework_of(tensor.__class__) == "jax":
        return all(device.platform == "cpu" for device in tensor.devices())
    return bool(getattr(tensor, "is_cpu", isinstance(tensor, np.ndarray)))


@functools.lru_cache(64)
def _framework_of(cls: type) -> str | None:
    packages = (base.__module__.partition(".")[0].removesuffix("lib") for base in cls.__mro__)
    return next(filter(FRAMEWORKS.__contains__, packages), None)


@functools.lru_cache(64)
def _is_parameter(cls: type) -> bool:
    return any(
        (base.__module__, base.__name__) == ("torch.nn.parameter", "Parameter")
        for base in cls.__mro__
    )


def _joined(texts: Iterable[str]) -> Iterator[str]:
    """Yield the texts with commas between them, many at a time."""
    rest, comma = iter(texts), ""
    while some := list(itertools.islice(rest, _PARTS_PER_CHUNK)):
        yield comma + ",".join(some)
        comma = ","
