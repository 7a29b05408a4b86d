"""Finds the arrays of `into`, and decides which tensor of a file belongs in each.

A tensor's name is its path joined with dots, so `{"a.b": x}` and `{"a": {"b": y}}` would have the
same one. A file tells them apart with a suffix such as `~1`, which depends on the order in which
they were saved. So paths are compared first, and names only where they can mean just one thing.
"""

import array
import collections
import itertools
import re
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import ITEMS_PER_SLICE, clear_paced, paced, untracked
from gpuio.checkpoints._tensor_ref_table import TensorRefTable
from gpuio.device import has_adapter
from gpuio.formats import ONLY_ARRAY, Column, column_of, quoted, rows_by_name, state

_LEFT_OUT = -1
_LEAVES_PER_STEP = 64


class NamedDestinations(NamedTuple):
    """The arrays to fill, by the name that the file has or would have for each."""

    names: list[str]
    index_of: dict[str, int]
    table_rows: Column
    """For each name, the row of its array in `Destinations.table`."""


class Destinations:
    """The arrays of `into`, which are its *leaves*. They are known once `find` has ended."""

    def __init__(self, into: Any, names: dict[str, int] | None, strict: bool) -> None:
        """`names` has the index of each name. It may still be empty, until `find` begins."""
        if state.is_tensor(into):
            into = {ONLY_ARRAY: into}
        elif not isinstance(into, Mapping | list | tuple):
            hint = ": pass its state_dict()" if hasattr(into, "state_dict") else ""
            raise TypeError(
                f"into takes an array, or arrays by name, not {type(into).__name__}{hint}"
            )
        self.table = TensorRefTable()
        """The leaves that the load may fill."""
        self._top, self._names = _keys_and_values(into), names
        self._takes_only_tensors = strict and names is None
        self._chosen: set[str] = set()
        self._array_types: set[type] = set()

        self._leaf_names: list[str] = untracked([])
        """Each leaf's path, joined with dots. Several leaves may have the same one."""
        self._leaf_of: dict[str, int] = {}
        """Each leaf, by the name that a save of `into` would give it."""
        self._last_suffix = collections.Counter[str]()
        self._paths: dict[int, state.Path] = {}
        """The path of each leaf for which that is more than its name."""
        self._table_rows = array.array("q")
        self.wanted: Collection[str] = self._leaf_of if names is None else names
        """The names in the file that may be needed."""
        self.temporaries: list[Any] = [
            *(self._chosen, self._leaf_names, self._leaf_of, self._paths),
            *(self.table.arrays, self.table.keeps),
        ]
        """The containers that grow with the number of leaves."""

    def find(self) -> Iterator[int]:
        """Look at every leaf, and yield now and then how many more items have been looked at."""
        for name in self._names or ():
            self._chosen.update((name, _without_suffix(name)))
            yield 1
        yield from self._walk(*self._top, ())
        for name in self._names or ():
            if name not in self._leaf_of and _without_suffix(name) not in self._leaf_of:
                raise ValueError(_not_in_into(name))
            yield 1

    def match(
        self, source: str, present: Container[str], trees: list[state.StateTree]
    ) -> NamedDestinations:
        """Name each array, given the file's names and the trees of its nested state.

        An array that matches no tensor gets a name that is not among `present`.
        """
        names, index_of = self._leaf_names, self._leaf_of
        if self._paths or trees:
            names = self._names_in_file(present, trees)
            index_of = rows_by_name(names)
            self.temporaries += names, index_of
        table_rows = np.frombuffer(self._table_rows, np.int64)
        if self._names is None:
            return NamedDestinations(names, index_of, table_rows)
        names = list(self._names)
        leaves = column_of(map(index_of.get, names, itertools.repeat(len(table_rows))))
        table_rows = np.append(table_rows, _LEFT_OUT)[leaves]
        for index in np.flatnonzero(table_rows == _LEFT_OUT)[:1]:
            raise ValueError(f"{source}: {_not_in_into(names[index])}")
        return NamedDestinations(names, self._names, table_rows)

    def _walk(self, keys: Sequence[Any], values: list[Any], path: state.Path) -> Iterator[int]:
        if values and len(path) >= state.MAX_STATE_DEPTH:
            raise ValueError(
                f"the state holds itself, or is more than {state.MAX_STATE_DEPTH} levels deep"
            )
        for start in range(0, len(values), _LEAVES_PER_STEP):
            part = slice(start, start + _LEAVES_PER_STEP)
            if len(values) > _LEAVES_PER_STEP and self._add_usual(keys[part], values[part], path):
                yield _LEAVES_PER_STEP
            else:
                yield from self._walk_each(keys[part], values[part], path)
        for copied in (keys, values):
            if isinstance(copied, list) and len(copied) > ITEMS_PER_SLICE:
                clear_paced(copied)

    def _add_usual(self, keys: Sequence[Any], values: list[Any], parent: state.Path) -> bool:
        """Do what `_walk_each` does in one step, if these are leaves like earlier ones."""
        if not self._array_types.issuperset(map(type, values)) or set(map(type, keys)) != {str}:
            return False
        prefix = f"{state.name_of(parent)}."
        names = [prefix + key for key in keys] if parent else keys
        is_chosen = self._names is None or self._chosen.issuperset(names)
        first_leaf, first_row = len(self._leaf_names), len(self.table.arrays)
        if not is_chosen or not self._leaf_of.keys().isdisjoint(names):
            return False
        if not self.table.extend_known(values):
            return False
        self._leaf_names += names
        self._leaf_of.update(zip(names, itertools.count(first_leaf)))
        self._table_rows.extend(range(first_row, first_row + len(names)))
        if parent:
            self._paths.update(enumerate(((*parent, key) for key in keys), first_leaf))
        return True

    def _walk_each(self, keys: Sequence[Any], values: list[Any], path: state.Path) -> Iterator[int]:
        for key, value in zip(keys, values, strict=True):
            if type(value) in self._array_types:
                self._add_leaf(value, path, key)
            elif state.is_tensor(value):
                if has_adapter(value) and hasattr(value, "dtype") and hasattr(value, "shape"):
                    self._array_types.add(type(value))
                self._add_leaf(value, path, key)
            elif isinstance(value, Mapping | list | tuple):
                yield from self._walk(*_keys_and_values(value), (*path, key))
            elif value is not None and self._takes_only_tensors:
                raise TypeError(
                    f"into holds {quoted(state.name_of((*path, key)))}, which is no tensor, "
                    "and so cannot be filled: load without into=, or skip it with strict=False"
                )
            yield 1

    def _add_leaf(self, tensor: Any, parent: state.Path, key: Any) -> None:
        leaf, name = len(self._leaf_names), key
        if parent or type(key) is not str:
            name = state.name_of((*parent, key))
            if parent or not isinstance(key, str) or key != name:
                self._paths[leaf] = (*parent, key)
        self._leaf_names.append(name)
        unique = name
        while self._leaf_of.setdefault(unique, leaf) != leaf:
            self._last_suffix[name] += 1
            unique = f"{name}~{self._last_suffix[name]}"
        try:
            is_chosen = self._names is None or name in self._chosen
            self._table_rows.append(self.table.append(tensor) if is_chosen else _LEFT_OUT)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None

    def _names_in_file(self, present: Container[str], trees: list[state.StateTree]) -> list[str]:
        """Return a different name for each leaf."""
        dotted, paths = self._leaf_names, self._paths
        names: list[Any] = [None] * len(dotted)
        taken: set[str] = set()
        self.temporaries.append(taken)

        def assign(leaf: int, name: str | None) -> None:
            if name is not None and name not in taken:
                names[leaf] = name
                taken.add(name)

        def unnamed() -> Iterator[int]:
            return (leaf for leaf, name in enumerate(paced(names)) if name is None)

        # First, a leaf gets the tensor that was saved at the same path.
        for tree in trees:
            for leaf in unnamed():
                assign(leaf, tree.name_at(paths.get(leaf) or (dotted[leaf],)))
        if not paths and any(dotted[leaf] in taken for leaf in unnamed()):
            # A key such as "a.b~1" is no path of the file, so `into` uses the file's own names.
            return dotted

        # Then a key at the top of `into` gets the tensor of that name.
        for leaf in unnamed():
            if leaf not in paths:
                assign(leaf, dotted[leaf])

        # Then a nested leaf gets its dotted name, unless that could mean several things.
        leaves_named = collections.Counter(dotted[leaf] for leaf in unnamed())
        for leaf in unnamed():
            name = dotted[leaf]
            is_ambiguous_in_file = bool(trees) and f"{name}~1" in present
            if name not in present or (leaves_named[name] == 1 and not is_ambiguous_in_file):
                assign(leaf, name)

        # The rest get names that the file lacks, and so they count as missing.
        for leaf in unnamed():
            suffixed = (f"{dotted[leaf]}~{number}" for number in itertools.count(1))
            assign(leaf, next(n for n in suffixed if n not in present and n not in taken))
        return names


def _keys_and_values(container: Any) -> tuple[Sequence[Any], list[Any]]:
    """Copy a mapping or a sequence, which the application may change before it is looked at."""
    if type(container) is collections.OrderedDict and len(container) > ITEMS_PER_SLICE:
        # As a plain dict, a state dict is copied four times as quickly. The two orders differ only
        # after `move_to_end`, and then only the order in which the tensors arrive is at stake.
        keys = list(dict.keys(container))
        if keys[0] is next(iter(container)) and keys[-1] is next(reversed(container)):
            return keys, list(dict.values(container))
    if isinstance(container, Mapping):
        return list(container), list(container.values())
    return range(len(container)), list(container)


def _without_suffix(name: str) -> str:
    return re.sub(r"~\d+\Z", "", name) if "~" in name else name


def _not_in_into(name: str) -> str:
    return f"{quoted(name)}: it is among the names, but not in into"
