"""What a load was asked for, and how that fits what the files have."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio import _late
from gpuio._home import Home
from gpuio.device import HOST
from gpuio.device._arrays import form_of
from gpuio.formats import Tensor, naming, quoted, state
from gpuio.tensors._arrays import Placed, native
from gpuio.tensors._catalog import Catalog
from gpuio.tensors._grids import Grid, basic_key
from gpuio.tensors._items import Allocator, Item
from gpuio.tensors._job import Job, MissingTensorError
from gpuio.tensors._shard import ONLY_ARRAY, Shard
from gpuio.tensors._ties import Tied, tie

MOST_NAMES_COMPARED = 2000


class Plan(NamedTuple):
    items: list[Item]
    tied: Tied
    layout: state.Layout | None


@dataclasses.dataclass
class Order:
    names: dict[str, None] | None
    slices: dict[str, tuple[Any, ...]]
    into: Any
    outs: dict[str, tuple[Any, Placed]] | None
    strict: bool
    cast: bool
    allocator: Allocator | None
    may_stay_on_host: bool

    @classmethod
    def of(
        cls,
        job: Job,
        *,
        names: Iterable[str] | None,
        slices: Any,
        into: Any,
        strict: bool,
        cast: bool,
        home: Home | None,
        may_stay_on_host: bool,
    ) -> "Order":
        wanted = (
            None if names is None else dict.fromkeys([names] if isinstance(names, str) else names)
        )
        if wanted and not all(isinstance(name, str) for name in wanted):
            raise TypeError("names must be text")
        if not isinstance(slices, Mapping):
            slices = {} if slices is None else {ONLY_ARRAY: slices}
        keys = {name: basic_key(key) for name, key in slices.items()}
        if home and cast:
            raise ValueError("cast=True converts to the dtypes of into=: give that")

        outs = None if home else _outs_of(into, wanted, strict)
        job.follow_all(out for _, out in (outs or {}).values())
        if outs is not None:
            wanted = dict.fromkeys(outs)
        allocator = Allocator.here(home) if home else None
        return cls(wanted, keys, into, outs, strict, cast, allocator, may_stay_on_host)

    def plan(self, source: str, catalog: Catalog) -> Plan:
        """Raises for whatever is wrong, before anything has been changed."""
        shards, layout = catalog.shards, None
        is_bare = ONLY_ARRAY in self.slices or state.is_tensor(self.into)
        if is_bare and ONLY_ARRAY not in shards:
            raise TypeError(f"{source} has tensors by name, so into= and slices= take dicts")
        if self.names is None and catalog.kind == "safetensors" and state.KEY in catalog.metadata:
            with naming(source):
                layout = state.Layout(catalog.metadata[state.KEY], shards)
        names = shards if self.names is None else self.names
        items = [self._item(source, name, shards[name], layout) for name in names if name in shards]

        tied: Tied = {}
        missing = [name for name in names if name not in shards]
        if self.outs is not None:
            items, tied, missing = tie(items, missing, self.outs)
        others = (name for name in self.slices if name not in names)
        missing += [name for name in others if name not in shards and name not in catalog.unwanted]
        if missing and self.strict:
            raise MissingTensorError(_lacking(source, missing, shards))
        return Plan(items, tied, layout)

    def result(self, catalog: Catalog, plan: Plan) -> Any:
        if self.outs is not None:
            return self.into
        tensors = {item.name: item.result for item in plan.items}
        if catalog.kind == "npy" and self.names is None:
            return tensors[ONLY_ARRAY]
        return plan.layout.rebuild(tensors) if plan.layout else tensors

    def _item(self, source: str, name: str, shard: Shard, layout: state.Layout | None) -> Item:
        tensor = shard.tensors[name]
        grid = Grid.packed(tensor.offset, tensor.shape, tensor.dtype.itemsize)
        if tensor.fortran_order:
            grid = grid._replace(strides=tensor.strides)
        try:
            item = Item(
                name, shard, tensor, grid.at(self.slices[name]) if name in self.slices else grid
            )
            if tensor.packed and name in self.slices:
                _check_in_bytes(grid, self.slices[name])
            if self.outs is not None:
                item.result, item.out = self.outs[name]
                self._check_fit(item, item.out)
            else:
                item.home = self._home_for(tensor, bool(layout and name in layout.on_host))
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{source}: {quoted(name)}: {error}") from None
        return item

    def _home_for(self, tensor: Tensor, was_on_host: bool) -> Home:
        assert self.allocator
        home = self.allocator.home
        if home.framework == "torch":
            form_of((), native(tensor.dtype), "torch")  # which refuses what PyTorch lacks
        if was_on_host and self.may_stay_on_host:
            return Home("numpy" if home.framework == "cupy" else home.framework, HOST)
        return home

    def _check_fit(self, item: Item, out: Placed) -> None:
        stored = native(item.tensor.dtype)
        if item.source.shape != out.grid.shape:
            whose = "its slice" if item.name in self.slices else "the file"
            raise ValueError(
                f"{whose} has the shape {item.source.shape}, and into has {out.grid.shape}"
            )
        if out.packed not in (None, item.tensor.packed) or (
            item.tensor.packed and stored != out.dtype
        ):
            raise ValueError("packed elements cannot be cast")
        if stored != native(out.dtype):
            problem = f"the file has the dtype {stored}, and into has {out.dtype}"
            if not self.cast:
                raise ValueError(f"{problem}: to convert it, pass cast=True")
            if not _can_cast(stored, out.dtype):
                raise ValueError(f"{problem}, to which it cannot be cast")


def _outs_of(
    into: Any, wanted: dict[str, None] | None, strict: bool
) -> dict[str, tuple[Any, Placed]]:
    if not state.is_tensor(into) and not isinstance(into, Mapping | list | tuple):
        hint = ": pass its state_dict()" if hasattr(into, "state_dict") else ""
        raise TypeError(f"into takes an array, or arrays by name, not {type(into).__name__}{hint}")
    flattening = state.Flattening({ONLY_ARRAY: into} if state.is_tensor(into) else into, True)
    arrays = flattening.tensors
    if strict and wanted is None and flattening.skipped:
        raise TypeError(
            f"into holds {quoted('.'.join(map(str, flattening.skipped[0])))}, which is no tensor, "
            "and so cannot be filled: load without into=, or skip it with strict=False"
        )
    outs = {}
    for name in arrays if wanted is None else wanted:
        try:
            if name not in arrays:
                raise ValueError("it is among the names, but not in into")
            outs[name] = arrays[name], Placed.of(arrays[name], True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None
    return outs


def _check_in_bytes(grid: Grid, key: tuple[Any, ...]) -> None:
    """A slice that is too long would else be cut short without a word."""
    last = key[-1] if key and (... in key or len(key) == len(grid.shape)) else None
    if isinstance(last, slice) and max(last.start or 0, last.stop or 0) > grid.shape[-1]:
        raise IndexError(f"it is packed, so its last axis counts bytes, and has {grid.shape[-1]}")


def _can_cast(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    are_numbers = all(
        dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes" for dtype in (stored, wanted)
    )
    loses_half = stored.kind == "c" and wanted.kind != "c"
    return are_numbers and not loses_half and np.can_cast(stored, wanted, "unsafe")


def _lacking(source: str, missing: list[str], present: Mapping[str, object]) -> str:
    with _late.importing("difflib"):
        import difflib

    text = f"{source} has no tensor {quoted(missing[0])}"
    if len(missing) > 1:
        text += f", nor {len(missing) - 1} more: {quoted(missing[1:])}"
    some = list(itertools.islice(present, MOST_NAMES_COMPARED))
    if close := difflib.get_close_matches(
        str(missing[0])[:200], [n for n in some if len(n) < 200], 1
    ):
        text += f". The nearest is {quoted(close[0])}"
    return f"{text}. To skip what is missing, pass strict=False"
