"""What a load was asked for, and how that fits what the files have."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio.checkpoints._arrays import Placed, native
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._composite_op import CompositeOp, Load, MissingTensorError
from gpuio.checkpoints._matching import Destinations, Outs
from gpuio.checkpoints._shard import ONLY_ARRAY, Shard
from gpuio.checkpoints._strides import Grid, basic_key
from gpuio.checkpoints._tensor_read import Allocator, Item
from gpuio.checkpoints._tied_weights import Tied, pairs_to_compare, tie
from gpuio.device import HOST
from gpuio.device._arrays import spec_of
from gpuio.device._placement import Placement
from gpuio.formats import TensorLayout, naming, quoted, state

MOST_NAMES_COMPARED = 2000


class Plan(NamedTuple):
    items: list[Item]
    tied: Tied
    to_compare: list[tuple[Item, Item]]
    """Tensors whose destinations share memory, and which must be equal there."""
    layout: state.StateTree | None
    module_metadata: dict[str, Any] | None
    """For a result that is a flat dict."""


@dataclasses.dataclass
class LoadArgs:
    names: dict[str, None] | None
    slices: dict[str, tuple[Any, ...]]
    into: Any
    destinations: Destinations | None
    strict: bool
    cast: bool
    allocator: Allocator | None
    may_stay_on_host: bool

    @classmethod
    def of(
        cls,
        job: CompositeOp,
        *,
        names: Iterable[str] | None,
        slices: Any,
        into: Any,
        strict: bool,
        cast: bool,
        home: Placement | None,
        may_stay_on_host: bool,
    ) -> "LoadArgs":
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

        destinations = None if home else Destinations(into, wanted, strict)
        job.follow_all(destinations.memory if destinations else ())
        allocator = Allocator.here(home) if home else None
        return cls(wanted, keys, into, destinations, strict, cast, allocator, may_stay_on_host)

    @property
    def wanted(self) -> Container[str] | None:
        """The names of the tensors that may be needed, or None for all."""
        return self.destinations.wanted if self.destinations else self.names

    def plan(self, job: Load, source: str, catalog: Catalog) -> Plan:
        """Raises for whatever is wrong, before anything has been changed."""
        shards = catalog.shards
        is_bare = ONLY_ARRAY in self.slices or state.is_tensor(self.into)
        if is_bare and ONLY_ARRAY not in shards:
            raise TypeError(f"{source} has tensors by name, so into= and slices= take dicts")
        if self.destinations:
            outs = self.destinations.match(source, shards, self._layouts(catalog))
            return self._plan_in_place(job, source, catalog, outs)

        layout = None
        if self.names is None and catalog.kind == "safetensors" and state.KEY in catalog.metadata:
            with naming(source):
                modules = catalog.metadata.get(state.MODULES_KEY)
                layout = state.StateTree(
                    catalog.metadata[state.KEY],
                    shards,
                    state.module_metadata(modules) if modules else None,
                )
        names = shards if self.names is None else self.names
        items = [self._item(source, name, shards[name], layout) for name in names if name in shards]
        missing = [name for name in names if name not in shards]
        job.missing = missing + self._unknown_slices(catalog, names)
        if job.missing and self.strict:
            raise MissingTensorError(_mismatch(source, job, shards))
        return Plan(items, {}, [], layout, None if layout else self._module_metadata(catalog))

    def result(self, catalog: Catalog, plan: Plan) -> Any:
        if self.destinations:
            return self.into
        tensors = {item.name: item.result for item in plan.items}
        if catalog.kind == "npy" and self.names is None:
            return tensors[ONLY_ARRAY]
        if plan.module_metadata is not None:
            return state.with_module_metadata(tensors, plan.module_metadata)
        return plan.layout.rebuild(tensors) if plan.layout else tensors

    def _plan_in_place(self, job: Load, source: str, catalog: Catalog, outs: Outs) -> Plan:
        shards = catalog.shards
        items = [
            self._item(source, name, shards[name], None, destination)
            for name, destination in outs.items()
            if name in shards
        ]
        kept, tied, missing = tie(items, [name for name in outs if name not in shards], outs)
        job.missing = missing + self._unknown_slices(catalog, outs)
        if self.names is None:
            in_file = itertools.chain(shards, catalog.unwanted)
            job.unexpected = [name for name in in_file if name not in outs]
        if job.missing or job.unexpected:
            if not items:
                raise MissingTensorError(_mismatch(source, job, shards, fills_nothing=True))
            if self.strict:
                raise MissingTensorError(_mismatch(source, job, shards))
        return Plan(kept, tied, pairs_to_compare(items, kept), None, None)

    def _unknown_slices(self, catalog: Catalog, names: Container[str]) -> list[str]:
        """Return the names in `slices` that neither the file nor `names` has."""
        others = (name for name in self.slices if name not in names)
        return [
            name for name in others if name not in catalog.shards and name not in catalog.unwanted
        ]

    def _layouts(self, catalog: Catalog) -> list[state.StateTree]:
        """Return the layout of each file that holds nested state."""
        layouts = []
        for shard in catalog_files(catalog):
            if state.KEY in shard.metadata:
                with self._parsing_metadata(shard):
                    layouts.append(state.StateTree(shard.metadata[state.KEY], shard.tensors))
        return layouts

    def _module_metadata(self, catalog: Catalog) -> dict[str, Any] | None:
        """Join the module metadata of the state dicts that the files hold at their top."""
        joined = None
        for shard in catalog_files(catalog):
            if text := shard.metadata.get(state.MODULES_KEY):
                with self._parsing_metadata(shard):
                    if (its := state.module_metadata(text).get(state.TOP)) is not None:
                        joined = joined or collections.OrderedDict[str, Any]()
                        joined.update(its)
        return joined

    @contextlib.contextmanager
    def _parsing_metadata(self, shard: Shard) -> Iterator[None]:
        """With `names`, a file's tensors load even if its metadata is damaged or too new."""
        try:
            with naming(shard.source.text):
                yield
        except FormatError:
            if self.names is None:
                raise

    def _item(
        self,
        source: str,
        name: str,
        shard: Shard,
        layout: state.StateTree | None,
        destination: tuple[Any, Placed] | None = None,
    ) -> Item:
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
            if destination:
                item.result, item.out = destination
                self._check_fit(item, item.out)
            else:
                item.home = self._home_for(tensor, bool(layout and name in layout.on_host))
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{source}: {quoted(name)}: {error}") from None
        return item

    def _home_for(self, tensor: TensorLayout, was_on_host: bool) -> Placement:
        assert self.allocator
        home = self.allocator.home
        if home.framework == "torch":
            spec_of((), native(tensor.dtype), "torch")  # which refuses what PyTorch lacks
        if was_on_host and self.may_stay_on_host:
            return Placement("numpy" if home.framework == "cupy" else home.framework, HOST)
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
            if not _can_cast(stored, out):
                raise ValueError(f"{problem}, to which it cannot be cast")


def catalog_files(catalog: Catalog) -> Iterable[Shard]:
    """Return each file that holds a tensor of the catalog, once."""
    return dict.fromkeys(catalog.shards.values())


def _check_in_bytes(grid: Grid, key: tuple[Any, ...]) -> None:
    """A slice that is too long would else be cut short without a word."""
    last = key[-1] if key and (... in key or len(key) == len(grid.shape)) else None
    if isinstance(last, slice) and max(last.start or 0, last.stop or 0) > grid.shape[-1]:
        raise IndexError(f"it is packed, so its last axis counts bytes, and has {grid.shape[-1]}")


def _can_cast(stored: np.dtype[Any], out: Placed) -> bool:
    wanted = out.dtype
    are_numbers = all(
        dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes" for dtype in (stored, wanted)
    )
    loses_half = stored.kind == "c" and wanted.kind != "c"
    has_cast = out.is_torch or np.can_cast(stored, wanted, "unsafe")
    return are_numbers and not loses_half and has_cast


def _mismatch(
    source: str, job: Load, present: Mapping[str, object], fills_nothing: bool = False
) -> str:
    """Describe the names that a load's request reports as missing or unexpected."""
    sentences = [_lacking(source, job.missing, present)] if job.missing else []
    if unexpected := job.unexpected:
        whose = "the file's" if sentences else "its"
        text = f"into lacks {whose} tensor {quoted(unexpected[0])}"
        if len(unexpected) > 1:
            text += f", and {len(unexpected) - 1} more: {quoted(unexpected[1:20])}"
        sentences.append(f"Also, {text}" if sentences else f"{source}: {text}")
    if fills_nothing:
        sentences.append("The load would fill nothing")
    elif job.missing:
        sentences.append("To skip what is missing, pass strict=False")
    else:
        sentences.append("To load only a part of the file, choose it with names=")
    return ". ".join(sentences)


def _lacking(source: str, missing: Sequence[str], present: Mapping[str, object]) -> str:
    with lazy_import.importing("difflib"):
        import difflib

    text = f"{source} has no tensor {quoted(missing[0])}"
    if len(missing) > 1:
        text += f", nor {len(missing) - 1} more: {quoted(missing[1:])}"
    some = list(itertools.islice(present, MOST_NAMES_COMPARED))
    if close := difflib.get_close_matches(
        str(missing[0])[:200], [n for n in some if len(n) < 200], 1
    ):
        text += f". The nearest is {quoted(close[0])}"
    return text
