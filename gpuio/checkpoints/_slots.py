"""The places in `into` that get a new value at the end of a load, which are its *slots*.

An array is filled in place, but a number, a meta tensor or an optimizer's state cannot be. The load
reads their tensors as new ones, and changes no slot until every read has succeeded.
"""

import collections
import sys
from collections.abc import Mapping
from typing import Any

from gpuio._runtime.gil import paced
from gpuio.checkpoints._saved_state import SavedState
from gpuio.device import Placement
from gpuio.formats import quoted, state
from gpuio.formats.trees import NOTHING, Path, name_in


class Holder:
    """A dict, list or tuple of `into`, and where that is. The top one has no parent."""

    def __init__(self, container: Any, parent: "Holder | None" = None, key: Any = None) -> None:
        self.container, self.parent, self.key = container, parent, key
        self.path: Path = (*parent.path, key) if parent else ()

    def check_changeable(self, key: Any) -> None:
        """Raise TypeError unless `put` can replace the value at a key."""
        if isinstance(self.container, tuple):
            if self.parent:
                self.parent.check_changeable(self.key)
        elif not hasattr(self.container, "__setitem__"):
            raise TypeError(
                f"into holds {quoted(state.name_of((*self.path, key)))}, which must be replaced, "
                f"in a {type(self.container).__name__}, which cannot be changed: use a dict"
            )

    def put(self, values: Mapping[Any, Any]) -> None:
        """Replace the values at some keys. A tuple is itself replaced, in `container`."""
        if isinstance(old := self.container, tuple):
            items = [values.get(index, item) for index, item in enumerate(paced(old))]
            self.container = tuple.__new__(type(old), items)
        else:
            for key, value in paced(values.items()):
                old[key] = value


class Changes:
    """Collects the new values of a load's slots, and then puts them in their holders."""

    def __init__(self, meta_placement: Placement | None) -> None:
        self.meta_placement = meta_placement
        """Where meta tensors get real ones, if `into` has any."""
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        """These two list what the `load_state_dict` of a module has reported."""
        self.filled_ids: set[int] = set()
        """The ids of the tensors of modules that have got their values."""
        self._real_of: dict[int, tuple[Any, Any]] = {}
        self._by_depth: dict[int, dict[Holder, dict[Any, Any]]] = collections.defaultdict(dict)

    def add(self, holder: Holder, key: Any, value: Any) -> None:
        self._by_depth[len(holder.path)].setdefault(holder, {})[key] = value

    def real_for(self, meta: Any, tensor: Any = None) -> Any:
        """Return what replaces a meta tensor, with the memory of `tensor`, or with new memory.

        One meta tensor always gets the same object, so tied parameters stay tied.
        """
        if id(meta) not in self._real_of:
            torch = sys.modules["torch"]
            if tensor is None:
                assert self.meta_placement
                tensor = torch.zeros_like(meta, device=self.meta_placement.torch_device)
            if isinstance(meta, torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, meta.requires_grad)
                vars(tensor).update(vars(meta))
            elif meta.requires_grad:
                tensor = tensor.detach().requires_grad_()
            self._real_of[id(meta)] = meta, tensor
        return self._real_of[id(meta)][1]

    def replacement_of(self, tensor: Any) -> Any:
        """Return what `real_for` has given for a tensor, or else that tensor."""
        return self._real_of.get(id(tensor), (None, tensor))[1]

    def apply(self) -> None:
        """Put the values in place, from the inside out, since a new tuple changes its parent."""
        while self._by_depth:
            for holder, values in paced(self._by_depth.pop(max(self._by_depth)).items()):
                before = holder.container
                holder.put(values)
                if holder.container is not before and holder.parent:
                    self.add(holder.parent, holder.key, holder.container)


class Slot:
    """A place that takes whatever was saved there. `current` is what it holds before the load."""

    __slots__ = ("current", "holder", "is_required", "key")

    stays_on_host = False
    """Whether the slot's tensors are read to the host, because it only copies from them."""

    def __init__(self, holder: Holder, key: Any, current: Any, is_required: bool = True) -> None:
        self.holder, self.key, self.current = holder, key, current
        self.is_required = is_required
        """Whether the slot counts as missing if the file has nothing for it."""

    @property
    def path(self) -> Path:
        return (*self.holder.path, self.key)

    @property
    def name(self) -> str:
        return state.name_of(self.path)

    @property
    def has_meta_tensors(self) -> bool:
        return False

    def find(self, saved: SavedState) -> Any:
        """Return the node for this slot, or `NOTHING`."""
        return saved.at(self.path)

    def check_changeable(self) -> None:
        """Raise TypeError if `fill` could not put its value in the holder."""

    def fill(self, value: Any, changes: Changes) -> None:
        changes.add(self.holder, self.key, value)


class ValueSlot(Slot):
    """A plain value, such as a number or None, or a list of them. It never takes a bare tensor."""

    __slots__ = ()

    def find(self, saved: SavedState) -> Any:
        node = saved.at(self.path)
        return node if name_in(node) is None else NOTHING

    def check_changeable(self) -> None:
        self.holder.check_changeable(self.key)

    def fill(self, value: Any, changes: Changes) -> None:
        # The application may have other references to its list or dict.
        if type(self.current) is list and type(value) is list:
            self.current[:] = value
        elif isinstance(self.current, dict) and isinstance(value, dict):
            for key, item in paced(value.items()):
                self.current[key] = item
        else:
            super().fill(value, changes)


class CopySlot(Slot):
    """A tensor whose bytes are not its values, such as a sparse one, which PyTorch must fill."""

    __slots__ = ()
    stays_on_host = True

    @property
    def has_meta_tensors(self) -> bool:
        return bool(self.current.is_meta)

    def fill(self, value: Any, changes: Changes) -> None:
        torch, tensor = sys.modules["torch"], self.current
        if not isinstance(value, torch.Tensor) or value.layout != tensor.layout:
            raise ValueError(f"{quoted(self.name)}: the file has another kind of value than into")
        if not tensor.shape and value.shape == (1,):
            value = value[0]
        if value.shape != tensor.shape:
            raise ValueError(
                f"{quoted(self.name)}: the file has the shape {tuple(value.shape)}, "
                f"and into has {tuple(tensor.shape)}"
            )
        if tensor.is_meta:
            assert changes.meta_placement
            value = value.to(changes.meta_placement.torch_device, tensor.dtype)
            super().fill(changes.real_for(tensor, value), changes)
            return
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.layout not in (torch.strided, torch.sparse_coo):
                # A compressed tensor takes only as many elements as it has.
                tensor.resize_as_sparse_(value := value.to(tensor.device))
            tensor.copy_(value)


class StatefulSlot(Slot):
    """An object with a `load_state_dict`, such as an optimizer. The holder is the object itself."""

    __slots__ = ()

    @property
    def path(self) -> Path:
        return self.holder.path

    def find(self, saved: SavedState) -> Any:
        if (node := saved.at(self.path)) is not NOTHING:
            return node
        return saved.entries(self.path) or NOTHING

    def fill(self, value: Any, changes: Changes) -> None:
        # An optimizer that was made for a meta model would otherwise never train the real one.
        if changes.meta_placement and isinstance(
            self.current, sys.modules["torch"].optim.Optimizer
        ):
            for group in self.current.param_groups:
                group["params"][:] = paced(map(changes.replacement_of, group["params"]))
        self.current.load_state_dict(value)


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
