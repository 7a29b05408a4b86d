"""A load looks through `into` for the arrays to fill, and for the other places that take a value.

`into` may hold the following, in dicts, lists and tuples of any depth.

- **An array**, with any strides and on any device, is filled in place. A tensor of the shape `(1,)`
  fits a scalar. Autograd then refuses a backward pass through a graph that used the old values.
- **A PyTorch module** has its parameters and persistent buffers filled, and its `set_extra_state`
  called.
- **A meta tensor** is replaced with a real one on `device`, which by default is the current GPU if
  there is one. Tied ones stay tied.
- **A sparse or quantized tensor** has the saved one copied into it.
- **Another object with a `load_state_dict`**, such as an optimizer or a scheduler, is passed all
  that was saved at its place.
- **A plain value**, or a list or tuple of them, is replaced with what was saved there, as
  `torch.distributed.checkpoint.load` does.
- **`None`, or an empty dict or list**, is replaced too if the file has anything there. What was
  saved may hold tensors, but may not be one.

Only arrays change while the load runs. The rest follows once every read has succeeded, on a thread
of gpuio's and on the caller's streams: first modules, then optimizers and other objects, and plain
values last. A tuple whose items change is replaced, so if `into` is one, use the load's result.

As with PyTorch's `load_state_dict`, `into` must have the same names as the file. It may leave out
plain values.

| Keywords | A name that the file lacks | A name that `into` lacks |
|---|---|---|
| The default | `KeyError` | `KeyError` |
| `names=list(into)` | `KeyError` | Skipped |
| `strict=False` | Skipped, and listed in `missing` | Skipped, and listed in `unexpected` |

A load that would fill nothing is a `KeyError` even with `strict=False`. A wrong shape or dtype is a
`ValueError`, and so are a tensor whose storage is freed or too small, and an optimizer whose
parameter groups have other sizes. These are raised before any tensor changes, except for a sparse
or quantized tensor, and for an object or a submodule that loads with code of its own. After any
other failure, or a cancel, the content of the arrays is unspecified.
"""

import array
import collections
import itertools
import re
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import ITEMS_PER_SLICE, clear_paced, paced, untracked
from gpuio.checkpoints._leaf_names import names_in_file
from gpuio.checkpoints._module_state import ModuleHolder, is_module
from gpuio.checkpoints._slots import CopySlot, Holder, Slot, StatefulSlot, ValueSlot, is_stateful
from gpuio.checkpoints._tensor_ref_table import TensorRefTable
from gpuio.device import has_adapter
from gpuio.formats import ONLY_ARRAY, Column, column_of, quoted, rows_by_name, state
from gpuio.formats.trees import Path, Tree

_LEFT_OUT = -1
_MIN_LEAVES_PER_STEP, _MAX_LEAVES_PER_STEP = 16, 256
_MAX_ITEMS_CLEARED_AT_ONCE = 20_000
"""Dropping references that free nothing takes under a millisecond for so many."""
_CONTAINERS = (Mapping, list, tuple)


class NamedDestinations(NamedTuple):
    """The arrays to fill, by the name that the file has or would have for each."""

    names: list[str]
    index_of: dict[str, int]
    table_rows: Column
    """For each name, the row of its array in `Destinations.table`."""


class _AnyName(Collection[str]):
    """The wanted names of a load with slots. These are certain, but a slot may need any other."""

    def __init__(self, certain: Collection[str]) -> None:
        self._certain = certain

    def __contains__(self, name: object) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._certain)

    def __len__(self) -> int:
        return len(self._certain)


class Destinations:
    """The arrays of `into`, which are its *leaves*. They are known once `find` has ended."""

    def __init__(self, into: Any, names: dict[str, int] | None) -> None:
        """`names` has the index of each name. It may still be empty, until `find` begins."""
        self.is_one_array = state.is_tensor(into) and not is_module(into)
        if self.is_one_array:
            into = {ONLY_ARRAY: into}
        elif not isinstance(into, Mapping | list | tuple) and not is_stateful(into):
            raise TypeError(
                f"into takes an array, a module, or arrays by name, not {type(into).__name__}"
            )
        self.table = TensorRefTable()
        """The leaves that the load may fill."""
        self.slots: list[Slot] = []
        """The other places that it may fill."""
        self.meta_leaves: list[tuple[int, Holder, Any]] = []
        """For each leaf that is a meta tensor, its row in the table, its holder and its key."""
        self.modules: list[ModuleHolder] = []
        self._top = (ModuleHolder if is_module(into) else Holder)(into)
        self._top_items = _Items(into) if isinstance(into, _CONTAINERS) else None
        self._names = names
        self._chosen: set[str] = set()
        self._chosen_parts: set[str] = set()
        """Those names that are of a module or a container, and so choose all that is in it."""
        self._is_in_chosen_part = False
        self._implied_leaves = array.array("q")
        """The leaves that are in such a part."""
        self._array_types: set[type] = set()
        self._step = _MIN_LEAVES_PER_STEP
        """How many values to look at next. It grows while they are like earlier ones."""
        self._tensor_holders = 0
        """How many modules, optimizers and sparse tensors have been found, which are no leaves."""

        self._leaf_names: list[str] = untracked([])
        """Each leaf's path, joined with dots. Several leaves may have the same one."""
        self._leaf_of: dict[str, int] = {}
        """Each leaf, by the name that a save of `into` would give it."""
        self._last_suffix = collections.Counter[str]()
        self._paths: dict[int, Path] = {}
        """The path of each leaf for which that is more than its name."""
        self._table_rows = array.array("q")
        self.temporaries: list[Any] = [
            *(self._chosen, self._leaf_names, self._leaf_of, self._paths),
            *(self.table.arrays, self.table.keeps, self.meta_leaves),
        ]
        """The containers that grow with the number of leaves."""

    @property
    def result(self) -> Any:
        """What the load returns. That is `into`, unless that is a tuple with a replaced item."""
        return self._top.container[ONLY_ARRAY] if self.is_one_array else self._top.container

    @property
    def wanted(self) -> Collection[str]:
        """The names in the file that may be needed."""
        names = self._leaf_of if self._names is None or self._chosen_parts else self._names
        return _AnyName(names) if self.slots else names

    def find(self) -> Iterator[int]:
        """Look at every leaf, and yield now and then how many more items have been looked at."""
        for name in self._names or ():
            self._chosen.update((name, _without_suffix(name)))
            yield 1
        if self._top_items:
            yield from self._walk(self._top, self._top_items)
        else:
            yield from self._walk_object(self._top)
        other_names = self._other_names() if self._names else ()
        for name in self._names or ():
            is_leaf = name in self._leaf_of or _without_suffix(name) in self._leaf_of
            if not is_leaf and name not in other_names:
                raise ValueError(_not_in_into(name))
            yield 1

    def match(self, source: str, present: Container[str], trees: list[Tree]) -> NamedDestinations:
        """Name each array, given the file's names and the trees of its nested state.

        An array that matches no tensor gets a name that is not among `present`.
        """
        names, index_of = self._leaf_names, self._leaf_of
        if self._paths or trees:
            names = names_in_file(self._leaf_names, self._paths, present, trees)
            index_of = rows_by_name(names)
            self.temporaries += names, index_of
        table_rows = np.frombuffer(self._table_rows, np.int64)
        if self._names is None:
            return NamedDestinations(names, index_of, table_rows)
        chosen, others = self._names, self._other_names()
        if self._implied_leaves:
            implied = map(names.__getitem__, self._implied_leaves)
            chosen = dict.fromkeys(paced(itertools.chain(chosen, implied)), 0)
        names = [name for name in paced(chosen) if name not in others or name in index_of]
        leaves = column_of(map(index_of.get, names, itertools.repeat(len(table_rows))))
        table_rows = np.append(table_rows, _LEFT_OUT)[leaves]
        for index in np.flatnonzero(table_rows == _LEFT_OUT)[:1]:
            raise ValueError(f"{source}: {_not_in_into(names[index])}")
        return NamedDestinations(names, rows_by_name(names) if others else chosen, table_rows)

    def let_go(self) -> None:
        """Drop the references to the leaves, which the application may want to free."""
        for each in (self.table.arrays, self.table.keeps, self.meta_leaves):
            clear_paced(each)

    def _other_names(self) -> set[str]:
        """Return what may be among the names without being a leaf's."""
        return {slot.name for slot in paced(self.slots)} | self._chosen_parts

    def _is_chosen(self, name: str) -> bool:
        return self._is_in_chosen_part or name in self._chosen

    def _walk_part(self, holder: Holder) -> Iterator[int]:
        """Look at a container, a module or another object that is within `into`."""
        was_in_chosen_part = self._is_in_chosen_part
        if self._names and (name := state.name_of(holder.path)) in self._names:
            self._chosen_parts.add(name)
            self._is_in_chosen_part = True
        is_container = type(holder) is Holder and isinstance(holder.container, _CONTAINERS)
        yield from self._walk_inner(holder) if is_container else self._walk_object(holder)
        self._is_in_chosen_part = was_in_chosen_part

    def _walk(self, holder: Holder, items: "_Items") -> Iterator[int]:
        if items.count and len(holder.path) >= state.MAX_STATE_DEPTH:
            raise ValueError(
                f"the state holds itself, or is more than {state.MAX_STATE_DEPTH} levels deep"
            )
        while keys := list(itertools.islice(items.keys, self._step)):
            values = list(itertools.islice(items.values, len(keys)))
            yield from self._walk_some(holder, keys, values)
        items.clear()

    def _walk_object(self, holder: Holder) -> Iterator[int]:
        """Look at a module, or at another object that has a state dict."""
        self._tensor_holders += 1
        if not isinstance(holder, ModuleHolder):
            self._add_slot(StatefulSlot(holder, None, holder.container))
            return
        self.modules.append(holder)
        items = holder.items()
        while some := list(itertools.islice(items, self._step)):
            keys, values = zip(*some, strict=True)
            yield from self._walk_some(holder, keys, list(values))

    def _walk_some(self, holder: Holder, keys: Sequence[Any], values: list[Any]) -> Iterator[int]:
        if len(values) >= _MIN_LEAVES_PER_STEP and self._add_usual(keys, values, holder.path):
            self._step = min(self._step + self._step // 2, _MAX_LEAVES_PER_STEP)
            yield len(values)
        else:
            self._step = _MIN_LEAVES_PER_STEP
            yield from self._walk_each(holder, keys, values)

    def _add_usual(self, keys: Sequence[Any], values: list[Any], parent: Path) -> bool:
        """Do what `_walk_each` does in one step, if these are leaves like earlier ones."""
        if type(values[0]) not in self._array_types or set(map(type, keys)) != {str}:
            return False
        prefix = f"{state.name_of(parent)}."
        names = [prefix + key for key in keys] if parent else keys
        is_chosen = self._names is None or self._is_in_chosen_part or self._chosen.issuperset(names)
        first_leaf, first_row = len(self._leaf_names), len(self.table.arrays)
        may_repeat = parent or self._paths  # Otherwise all names are keys of one mapping.
        if not is_chosen or (may_repeat and not self._leaf_of.keys().isdisjoint(names)):
            return False
        if not self.table.extend_known(values):
            return False
        self._leaf_names += names
        self._leaf_of.update(zip(names, itertools.count(first_leaf)))
        self._table_rows.extend(range(first_row, first_row + len(names)))
        if self._is_in_chosen_part:
            self._implied_leaves.extend(range(first_leaf, first_leaf + len(names)))
        if parent:
            self._paths.update(enumerate(((*parent, key) for key in keys), first_leaf))
        return True

    def _walk_each(self, holder: Holder, keys: Sequence[Any], values: list[Any]) -> Iterator[int]:
        for key, value in zip(keys, values, strict=True):
            if type(value) in self._array_types:
                self._add_tensor(holder, key, value)
            elif is_module(value):
                yield from self._walk_part(ModuleHolder(value, holder, key))
            elif state.is_tensor(value):
                if has_adapter(value) and hasattr(value, "dtype") and hasattr(value, "shape"):
                    self._array_types.add(type(value))
                self._add_tensor(holder, key, value)
            elif isinstance(value, Slot):
                self._add_slot(value)
            elif isinstance(value, _CONTAINERS) or is_stateful(value):
                yield from self._walk_part(Holder(value, holder, key))
            else:
                self._add_value(holder, key, value, is_required=value is not None)
            yield 1

    def _walk_inner(self, holder: Holder) -> Iterator[int]:
        """Look into a container. An empty one, or a sequence of plain values, is a single value."""
        first_slot, before = len(self.slots), (len(self._leaf_names), self._tensor_holders)
        yield from self._walk(holder, _Items(container := holder.container))
        has_tensors = before != (len(self._leaf_names), self._tensor_holders)
        if not container or not (has_tensors or isinstance(container, Mapping)):
            is_required = any(slot.is_required for slot in paced(self.slots[first_slot:]))
            del self.slots[first_slot:]
            assert holder.parent
            self._add_value(holder.parent, holder.key, container, is_required)

    def _add_value(self, holder: Holder, key: Any, value: Any, is_required: bool) -> None:
        self._add_slot(ValueSlot(holder, key, value, is_required))

    def _add_slot(self, slot: Slot) -> None:
        if self._names is None or self._is_chosen(slot.name):
            self.slots.append(slot)

    def _add_tensor(self, holder: Holder, key: Any, tensor: Any) -> None:
        if getattr(tensor, "is_quantized", False) or _is_sparse(tensor):
            self._tensor_holders += 1
            self._add_slot(CopySlot(holder, key, tensor))
            return
        leaf, name, parent = len(self._leaf_names), key, holder.path
        if parent or type(key) is not str:
            name = state.name_of((*parent, key))
            if parent or not isinstance(key, str) or key != name:
                self._paths[leaf] = (*parent, key)
        self._leaf_names.append(name)
        unique = name
        while self._leaf_of.setdefault(unique, leaf) != leaf:
            self._last_suffix[name] += 1
            unique = f"{name}~{self._last_suffix[name]}"
        if self._is_in_chosen_part:
            self._implied_leaves.append(leaf)
        try:
            if self._names is not None and not self._is_chosen(name):
                self._table_rows.append(_LEFT_OUT)
            elif getattr(tensor, "is_meta", False) and not hasattr(tensor, "to_local"):
                self._table_rows.append(row := self.table.append_meta(tensor))
                self.meta_leaves.append((row, holder, key))
                holder.check_changeable(key)
            else:
                self._table_rows.append(self.table.append(tensor))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None


class _Items:
    """A copy of a mapping or a sequence, which the application may change before it is read."""

    def __init__(self, container: Any) -> None:
        keys: Collection[Any]
        values: Collection[Any]
        self._copies: list[Any]
        if type(container) is dict:  # This is the quickest copy of all.
            self._copies = [copy := untracked(container.copy())]
            keys, values = copy, copy.values()
        elif isinstance(container, Mapping):
            self._copies = list(map(untracked, _keys_and_values(container)))
            keys, values = self._copies
        else:
            self._copies = [values := untracked(list(container))]
            keys = range(len(values))
        self.count, self.keys, self.values = len(values), iter(keys), iter(values)

    def clear(self) -> None:
        for copy in self._copies:
            if len(copy) > _MAX_ITEMS_CLEARED_AT_ONCE:
                clear_paced(copy)
            copy.clear()


def _keys_and_values(mapping: Any) -> tuple[list[Any], list[Any]]:
    if type(mapping) is collections.OrderedDict and len(mapping) > ITEMS_PER_SLICE:
        # As a plain dict, a state dict is copied four times as quickly. The two orders differ only
        # after `move_to_end`, and then only the order in which the tensors arrive is at stake.
        keys = list(dict.keys(mapping))
        if keys[0] is next(iter(mapping)) and keys[-1] is next(reversed(mapping)):
            return keys, list(dict.values(mapping))
    return list(mapping), list(mapping.values())


def _is_sparse(tensor: Any) -> bool:
    return str(getattr(tensor, "layout", "")).startswith("torch.sparse")


def _without_suffix(name: str) -> str:
    return re.sub(r"~\d+\Z", "", name) if "~" in name else name


def _not_in_into(name: str) -> str:
    return f"{quoted(name)}: it is among the names, but not in into"
