"""Copies and checks a nested state, within the application's call.

The state may change as soon as the call returns, so this is the least that the call must do. It
copies references into a few flat lists, most of them without a step of Python for each. A copy in
the shape of the state would have many containers, and those would set off garbage collections.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from json.encoder import encode_basestring_ascii as quote
from typing import Any

import numpy as np

from gpuio._runtime.gil import clear_paced, paced, paced_slices, share_gil
from gpuio.formats import python_values, torch_values
from gpuio.formats._collisions import FEW_KEYS, CollisionBudget, are_all_text
from gpuio.formats._errors import quoted
from gpuio.formats.python_values import NamedTupleClasses, Parts
from gpuio.formats.state import (
    COLLIDING_KEYS,
    MANY_NAMED_TUPLES,
    MAPPINGS,
    MAX_STATE_DEPTH,
    is_module_metadata,
    is_tensor,
    only_looks_like_tensor,
)

SCALAR_TYPES = frozenset((int, float, str, bool, type(None)))
_VALUES_PER_SLICE = 1024
_CONTAINERS_PER_TURN = 64
_PLAIN_KEY_TYPES = frozenset((str, int))
_ADVICE = {
    "Generator": "its get_state(), or the state of its bit_generator",
    "RandomState": "its get_state()",
    "Random": "its getstate()",
}

_chain = itertools.chain.from_iterable


class Opening:
    """This stands for a container, and is followed by its items."""

    def __init__(self, kind: str, has_keys: bool) -> None:
        self.kind, self.has_keys = kind, has_keys


class Written:
    """A key or a value whose JSON has been written already."""

    __slots__ = ("name", "text")

    def __init__(self, text: str, name: str = "") -> None:
        self.text = text
        self.name = name
        """For a key, what it adds to the names of tensors."""


LIST, TUPLE, SET = Opening("list", False), Opening("tuple", False), Opening("set", False)
_MAPPINGS = {cls: Opening(kind, True) for kind, cls in MAPPINGS.items()}
DICT = _MAPPINGS[dict]
_NO_TENSORS = SCALAR_TYPES | {Opening, Written}


class StateSnapshot:
    """A state in depth-first order. What a checkpoint cannot hold is a TypeError or ValueError."""

    def __init__(self, state: object) -> None:
        self.values: list[Any] = []
        """Each is a tensor, an `Opening`, a `Written`, or of one of the `SCALAR_TYPES`."""
        self.keys: list[Any] = []
        """The key of each item of an `Opening` that has keys: text, an integer or a `Written`."""
        self.lengths: list[int] = []
        """The number of items of each `Opening`."""
        self.modules: dict[int, StateSnapshot] = {}
        """The module metadata of each dict that has any, by that dict's index in `lengths`."""
        self.has_new_kinds = False
        """Whether the state holds any kind of value that came with version 2."""
        self.is_flat = isinstance(state, Mapping)
        """Whether the state is a dict of tensors by name."""
        self.tensor_classes: set[type] = set()
        self._leaf_types = set(SCALAR_TYPES)
        self._path: list[object] = []
        """The keys that lead to the value that is being added."""
        self._budget = CollisionBudget()
        self._unchecked: list[tuple[list[Any], bool, str]] = []
        """The arguments of `_check_collisions` for each long dict and set."""
        self._named_tuples = NamedTupleClasses()
        self._openings: dict[str, Opening] = {}
        self._add_any(state)

    def tensors(self) -> list[Any]:
        if self.is_flat:
            return self.values[1:]
        found: list[Any] = []
        for part in paced_slices(len(self.values), _VALUES_PER_SLICE):
            found += [value for value in self.values[part] if type(value) not in _NO_TENSORS]
        return found

    def key_texts(self) -> Iterator[str]:
        """Yield what the keys add to the names of tensors, many keys at a time."""
        for part in paced_slices(len(self.keys), _VALUES_PER_SLICE):
            try:
                yield "".join(keys := self.keys[part])
            except TypeError:
                yield "".join(filter(str.__instancecheck__, keys))
                yield "".join(key.name for key in filter(Written.__instancecheck__, keys))

    def finish_checks(self) -> None:
        """Make the checks that would take the application's call too long."""
        for arguments in self._unchecked:
            self._check_collisions(*arguments)

    def free(self) -> None:
        for keys, _, _ in self._unchecked:
            clear_paced(keys)
        for items in (self.values, self.keys, self.lengths):
            clear_paced(items)

    def _add_any(self, value: Any) -> None:
        kind = type(value)
        if kind is list or kind is tuple:
            self._add_container(LIST if kind is list else TUPLE, (), value)
        elif isinstance(value, Mapping):
            self._add_mapping(value)
        elif kind is set and SCALAR_TYPES.issuperset(map(type, value)):
            self.has_new_kinds = True
            self._note_hashed(members := list(value), is_set=True)
            self._add_container(SET, (), members)
        elif parts := self._parts_of(value):
            opening = self._openings.setdefault(parts.kind, Opening(parts.kind, True))
            self._add_container(opening, list(parts.parts), list(parts.parts.values()))
        elif isinstance(value, list | tuple):
            self._add_container(LIST if isinstance(value, list) else TUPLE, (), list(value))
        elif is_tensor(value):
            self.tensor_classes.add(kind)
            self.values.append(value)
        else:
            self.is_flat = False
            self.values.append(Written(self._text_of_hashable(value, len(self._path))))

    def _add_mapping(self, mapping: Mapping[Any, Any]) -> None:
        keys = list(mapping)
        if len(keys) >= FEW_KEYS:
            self._note_hashed(keys, is_set=False)
        if type(mapping) is not dict:
            self._add_module_metadata(mapping)
        if len(keys) > _VALUES_PER_SLICE:
            share_gil()
        self._add_container(_MAPPINGS.get(type(mapping), DICT), keys, list(mapping.values()))

    def _note_hashed(self, keys: list[Any], is_set: bool) -> None:
        if len(keys) > _VALUES_PER_SLICE:
            self._unchecked.append((keys, is_set, self._where()))
        elif not are_all_text(keys):
            self._check_collisions(keys, is_set, self._where())

    def _check_collisions(self, keys: list[Any], is_set: bool, where: str) -> None:
        if not self._budget.admits(keys, is_set):
            advice = "a list" if is_set else "text for its keys"
            raise ValueError(f"{where} has {COLLIDING_KEYS}: use {advice}")

    def _add_container(self, opening: Opening, keys: Any, values: Any) -> None:
        self.values.append(opening)
        self.lengths.append(len(values))
        if self._path:
            self.is_flat = False
            if len(self._path) >= MAX_STATE_DEPTH and values:
                raise _too_deep()
        if len(values) > _VALUES_PER_SLICE:
            for part in paced_slices(len(values), _VALUES_PER_SLICE):
                self._add_items(keys[part], values[part], part.start)
            return
        self._add_items(keys, values, 0)
        if not len(self.lengths) % _CONTAINERS_PER_TURN:
            share_gil()

    def _add_items(self, keys: Any, values: Any, first_index: int) -> None:
        """`keys` is empty for a sequence."""
        leaf_types, path, stored_keys = self._leaf_types, self._path, keys
        key_types, value_types = set(map(type, keys)), set(map(type, values))
        if self.is_flat:
            has_names = all(issubclass(kind, str) for kind in key_types)
            self.is_flat = has_names and value_types.isdisjoint(SCALAR_TYPES)
        if not key_types <= _PLAIN_KEY_TYPES:
            stored_keys = list(map(self._stored_key, paced(keys)))
        if value_types <= leaf_types or self._are_leaves(value_types):
            self.keys += stored_keys
            self.values += values
            return
        if value_types == {dict} and self._add_small_dicts(stored_keys, values):
            return
        for index, value in enumerate(values):
            if keys:
                self.keys.append(stored_keys[index])
            if (kind := type(value)) in leaf_types:
                self.values.append(value)
                continue
            path.append(keys[index] if keys else first_index + index)
            if kind is dict:
                self._add_mapping(value)
            else:
                self._add_any(value)
                share_gil()
            path.pop()

    def _are_leaves(self, classes: set[type]) -> bool:
        """Return whether all instances of these classes are scalars or tensors."""
        for cls in filter(_is_tensor_class, classes - self._leaf_types):
            self._leaf_types.add(cls)
            self.tensor_classes.add(cls)
        return classes <= self._leaf_types

    def _add_small_dicts(self, keys: Any, dicts: Any) -> bool:
        """Add items in one step if each is a dict of a few leaves, as in an optimizer's state."""
        lengths = list(map(len, dicts))
        if max(lengths) >= FEW_KEYS or len(self._path) + 1 >= MAX_STATE_DEPTH:
            return False
        if not _PLAIN_KEY_TYPES.issuperset(map(type, _chain(dicts))):
            return False
        if not self._are_leaves(set(map(type, _chain(map(dict.values, dicts))))):
            return False
        self.is_flat = False
        self.lengths += lengths
        self.keys += _chain(_chain(zip(zip(keys), dicts, strict=True)) if keys else dicts)
        self.values += _chain(_chain(zip(itertools.repeat((DICT,)), map(dict.values, dicts))))
        return True

    def _add_module_metadata(self, mapping: Mapping[Any, Any]) -> None:
        # Other libraries' mappings have a `_metadata` too, but not one of this form.
        metadata = getattr(mapping, "__dict__", {}).get("_metadata")
        if not is_module_metadata(metadata):
            return
        try:
            snapshot = StateSnapshot(metadata)
        except TypeError as error:
            raise TypeError(
                f"{self._where()}._metadata{str(error).removeprefix('state')}"
            ) from None
        if snapshot.tensors():
            raise TypeError(f"{self._where()}._metadata holds a tensor, which cannot be kept there")
        self.modules[len(self.lengths)] = snapshot

    def _parts_of(self, value: Any) -> Parts | None:
        if isinstance(value, np.generic) and not isinstance(value, bytes):
            return None
        if parts := torch_values.take_apart(value) or python_values.take_apart(value):
            self.has_new_kinds = True
            if parts.kind == "named_tuple" and not self._named_tuples.admits(parts.parts["class"]):
                raise ValueError(f"the state has {MANY_NAMED_TUPLES}")
        return parts

    def _stored_key(self, key: Any) -> Any:
        if type(key) in _PLAIN_KEY_TYPES:
            return key
        self._path.append(key)
        text = self._text_of_hashable(key, len(self._path))
        self._path.pop()
        return Written(text, str(key))

    def _text_of_hashable(self, value: Any, depth: int) -> str:
        """Return the JSON of a key, a set or a scalar. None of those may hold a tensor."""
        if type(value) in SCALAR_TYPES:
            return scalar_text(value)
        if isinstance(value, np.number | np.bool_) and value.dtype.kind != "m":
            return f'{{"numpy":["{value.dtype.str}","{value.tobytes().hex()}"]}}'
        if isinstance(value, str | int | float):
            return scalar_text(value)
        if parts := self._parts_of(value):
            kind, items = parts.kind, list(parts.parts.values())
            if kind == "torch_size":
                items = [tuple(value)]
        elif isinstance(value, tuple):
            kind, items = "tuple", list(value)
        elif isinstance(value, set | frozenset):
            kind, items = "set" if isinstance(value, set) else "frozenset", list(value)
            self.has_new_kinds = True
            self._note_hashed(items, is_set=True)
        else:
            raise self._refusal(value)
        if depth >= MAX_STATE_DEPTH:
            raise _too_deep()
        texts = map(self._text_of_hashable, paced(items), itertools.repeat(depth + 1))
        return f'{{"{kind}":[{",".join(texts)}]}}'

    def _refusal(self, value: object) -> TypeError:
        name = type(value).__name__
        if is_tensor(value):
            return TypeError(f"{self._where()} has a tensor, or very long bytes, in a key or a set")
        advice = "its state_dict()" if hasattr(type(value), "state_dict") else _ADVICE.get(name)
        return TypeError(
            f"{self._where()} is of the type {name}, which only a pickle can hold: "
            f"save {advice or 'tensors, containers, text and numbers'} instead"
        )

    def _where(self) -> str:
        return "state" + "".join(f"[{quoted(key)}]" for key in self._path)


@functools.lru_cache(64)
def _is_tensor_class(cls: type) -> bool:
    return hasattr(cls, "dtype") and hasattr(cls, "shape") and not only_looks_like_tensor(cls)


def scalar_text(value: str | int | float | None) -> str:
    if isinstance(value, str):
        return quote(value)
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, int):  # The text of a subclass, such as an enum, may be no number.
        return int.__repr__(value)
    text = float.__repr__(value)
    return text if math.isfinite(value) else f'{{"float":"{text}"}}'


def _too_deep() -> ValueError:
    return ValueError(f"the state holds itself, or is more than {MAX_STATE_DEPTH} levels deep")
