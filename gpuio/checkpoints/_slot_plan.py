"""Matches the slots of `into` with what the files hold, and fills them at the end of the load."""

import collections
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gpuio._base.caching import cached_property
from gpuio._base.errors import with_source_name
from gpuio._runtime.gil import paced
from gpuio.checkpoints._destinations import Destinations
from gpuio.checkpoints._result_places import ResultPlaces
from gpuio.checkpoints._saved_state import SavedState
from gpuio.checkpoints._slots import Changes, Holder, Slot, Stage
from gpuio.device import HOST, Placement
from gpuio.formats import Column, items_at, naming, state
from gpuio.formats.trees import NOTHING, Tree, name_in

_TORCH_ON_HOST = Placement("torch", HOST)


class SlotPlan:
    """What each slot gets. Making this changes nothing in `into`."""

    def __init__(
        self, source: str, destinations: Destinations, saved: SavedState, places: ResultPlaces
    ) -> None:
        self._source = source
        self._destinations, self._saved, self._places = destinations, saved, places
        self._builder = Tree(None)
        self._nodes: list[tuple[Slot, Any]] = []
        self._tied: dict[str, int] = {}
        """The leaves that `put_off` has left to the slots."""
        self.missing: list[str] = []
        """The names of the slots for which the files have nothing."""
        self.facing_tensors: list[str] = []
        """The slots for which the files have a tensor, which a plain value cannot take."""
        self.tensors: dict[str, Placement] = {}
        """The tensors that the slots need, and where each is to be made."""
        has_meta_tensors = bool(destinations.meta_leaves)
        for slot in paced(destinations.slots):
            if (node := slot.find(saved)) is NOTHING:
                if slot.is_required:
                    self.missing.append(slot.name)
                if name_in(saved.at(slot.path)):
                    self.facing_tensors.append(slot.name)
                continue
            try:
                slot.check(node, saved)
            except (TypeError, ValueError) as error:
                raise with_source_name(source, error) from None
            self._nodes.append((slot, node))
            has_meta_tensors |= slot.has_meta_tensors
            for name in paced(self._builder.names_below(node)):
                self.tensors[name] = self._placement_of(name, slot)
        self._meta_placement = places.for_meta_tensors if has_meta_tensors else None

    @property
    def fills_any(self) -> bool:
        """Whether any slot gets more than an empty dict."""
        return any(not isinstance(node, dict) or node for _, node in self._nodes)

    @property
    def has_work(self) -> bool:
        return bool(self._nodes or self._destinations.meta_leaves)

    def unexpected(self) -> list[str]:
        """Return the names of the values, such as extra state, that a module has no place for."""
        names, taken = [], collections.defaultdict[Holder, set[object]](set)
        for slot, _ in paced(self._nodes):
            taken[slot.holder].add(slot.key)
        for module in paced(self._destinations.modules):
            keys = module.values_in(self._saved)
            others = (key for key in keys if not module.is_among(key, taken[module]))
            names += [state.name_of((*module.path, key)) for key in others]
        return names

    def put_off(self, unfilled: dict[str, int]) -> list[str]:
        """Return those of these names, of leaves by their rows, that no slot can fill either.

        The others are tied to a tensor of a slot, and whether they are missing is decided later.
        """
        arrays = self._destinations.table.arrays
        ids = {id(each) for slot, _ in paced(self._nodes) for each in slot.tensors()}
        self._tied = {name: row for name, row in paced(unfilled.items()) if id(arrays[row]) in ids}
        return [name for name in paced(unfilled) if name not in self._tied]

    def fill(
        self,
        arrays: Mapping[str, Any],
        leaves: tuple[list[str], Column],
        report: Callable[[list[str], list[str]], None],
    ) -> None:
        """Change `into`. `leaves` has the name and the row of each leaf that has been read.

        `report` gets the missing and the unexpected names that only the modules could find. If it
        raises, no optimizer or plain value has changed.
        """
        refs, changes = self._destinations.table, Changes(self._meta_placement)
        with naming(self._source):
            values = [self._builder.build(node, arrays) for _, node in paced(self._nodes)]

        def fill_stage(stage: Stage) -> None:
            for (slot, _), value in paced(zip(self._nodes, values, strict=True)):
                if slot.stage is stage:
                    slot.fill(value, changes)
            changes.apply()

        names, rows = leaves
        name_of_row = dict(paced(zip(rows.tolist(), names, strict=True)))
        for row, holder, key in paced(self._destinations.meta_leaves):
            if (name := name_of_row.get(row)) is not None:
                changes.add(holder, key, real := changes.real_for(refs.arrays[row], arrays[name]))
                changes.filled_ids.add(id(real))
        # A module must have its tensors before it or an optimizer runs any code of its own.
        changes.apply()
        changes.filled_ids.update(paced(map(id, items_at(refs.arrays, rows))))
        changes.absent += ((name, refs.arrays[row]) for name, row in paced(self._tied.items()))
        fill_stage(Stage.MODULES)
        for row, holder, key in paced(self._destinations.meta_leaves if self._tied else ()):
            if row not in name_of_row and changes.is_filled(meta := refs.arrays[row]):
                changes.add(holder, key, changes.replacement_of(meta))
        changes.apply()
        report(changes.settle_missing(), changes.unexpected)
        fill_stage(Stage.OBJECTS)
        fill_stage(Stage.VALUES)

    def _placement_of(self, name: str, slot: Slot) -> Placement:
        origin = self._saved.origin_of(name)
        if slot.stays_on_host:
            return self._places.of(
                origin if origin and origin.is_required else None, _TORCH_ON_HOST
            )
        return self._places.of(origin, self._beside_arrays)

    @cached_property
    def _beside_arrays(self) -> Placement:
        """New arrays are like the first array of `into`, unless the keywords say otherwise."""
        refs = self._destinations.table
        if not refs.kinds or 0 in refs.meta_kinds:
            return self._places.beside("torch" if "torch" in sys.modules else None, None)
        first = refs.kinds[0]
        framework = "torch" if first.is_torch else "numpy" if first.device == HOST else None
        return self._places.beside(framework, first.device)
