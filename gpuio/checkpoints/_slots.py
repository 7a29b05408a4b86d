"""The places in `into` that get a new value at the end of a load, which are its *slots*.

An array is filled in place, but a number, a meta tensor or an optimizer's state cannot be. The load
reads their tensors as new ones, and changes no slot until every read has succeeded.
"""

import collections
import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gpuio._runtime.gil import paced
from gpuio.checkpoints._saved_state import SavedState
from gpuio.device import Placement
from gpuio.formats import quoted, state
from gpuio.formats.trees import NOTHING, Path, name_in


class Stage(enum.Enum):
    """Slots are filled in this order, so a failure leaves the later kinds as they were."""

    MODULES = enum.auto()
    OBJECTS = enum.auto()
    VALUES = enum.auto()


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
        self.absent: list[tuple[str, Any]] = []
        """Names that the file lacks, with their tensors, which a tied name may yet fill."""
        self.unexpected: list[str] = []
        """The names that the `load_state_dict` of a module has reported as such."""
        self.made_real: list[tuple[Any, str, Any]] = []
        """The module and the attribute of each meta tensor that was replaced before its load."""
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
            assert self.meta_placement
            self._real_of[id(meta)] = meta, _like(meta, tensor, self.meta_placement.torch_device)
        return self._real_of[id(meta)][1]

    def replacement_of(self, tensor: Any) -> Any:
        """Return what `real_for` has given for a tensor, or else that tensor."""
        return self._real_of.get(id(tensor), (None, tensor))[1]

    def is_filled(self, tensor: Any) -> bool:
        return id(self.replacement_of(tensor)) in self.filled_ids

    def settle_missing(self) -> list[str]:
        """Return the absent names that nothing has filled. Their meta tensors are put back."""
        missing = [(name, each) for name, each in paced(self.absent) if not self.is_filled(each)]
        unfilled_ids = {id(each) for _, each in paced(missing)}
        for module, attribute, meta in paced(self.made_real):
            if id(self.replacement_of(meta)) in unfilled_ids:
                setattr(module, attribute, meta)
        return [name for name, _ in missing]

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

    stage = Stage.MODULES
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

    def tensors(self) -> Iterator[Any]:
        """Yield the tensors that `fill` may copy to, and to which a leaf may be tied."""
        return iter(())

    def check(self, node: Any, saved: SavedState) -> None:
        """Raise TypeError or ValueError if it is already clear that `fill` would fail."""

    def fill(self, value: Any, changes: Changes) -> None:
        changes.add(self.holder, self.key, value)


class ValueSlot(Slot):
    """A plain value, such as a number or None, or a list of them. It never takes a bare tensor."""

    __slots__ = ()
    stage = Stage.VALUES

    def find(self, saved: SavedState) -> Any:
        node = saved.at(self.path)
        return node if name_in(node) is None else NOTHING

    def check(self, node: Any, saved: SavedState) -> None:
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

    def check(self, node: Any, saved: SavedState) -> None:
        if (shape := saved.shape_of(node)) is not None:
            self._check_shape(shape)

    def fill(self, value: Any, changes: Changes) -> None:
        torch, tensor = sys.modules["torch"], self.current
        if not isinstance(value, torch.Tensor) or value.layout != tensor.layout:
            raise ValueError(f"{quoted(self.name)}: the file has another kind of value than into")
        self._check_shape(tuple(value.shape))
        if value.shape != tensor.shape:
            value = value[0]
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

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        wanted = tuple(self.current.shape)
        if shape != wanted and (shape, wanted) != ((1,), ()):
            raise ValueError(
                f"{quoted(self.name)}: the file has the shape {shape}, and into has {wanted}"
            )


class StatefulSlot(Slot):
    """An object with a `load_state_dict`, such as an optimizer. The holder is the object itself."""

    __slots__ = ()
    stage = Stage.OBJECTS

    @property
    def path(self) -> Path:
        return self.holder.path

    def find(self, saved: SavedState) -> Any:
        if (node := saved.at(self.path)) is not NOTHING:
            return node
        return saved.entries(self.path) or NOTHING

    def check(self, node: Any, saved: SavedState) -> None:
        """Check an optimizer's groups as PyTorch will, unless it may convert what it is given."""
        optimizer, base = self.current, _optimizer_class()
        if not isinstance(optimizer, base) or not isinstance(node, dict):
            return
        has_hooks = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        if has_hooks or optimizer.__class__.load_state_dict is not base.load_state_dict:
            return
        wanted = [len(group["params"]) for group in optimizer.param_groups]
        try:
            found = [len(group["params"]) for group in node.get("param_groups", ())]
        except (LookupError, TypeError):
            return
        if found != wanted:
            raise ValueError(
                f"{quoted(self.name or 'into')}: the file has parameter groups of the sizes "
                f"{found}, and the optimizer has {wanted}"
            )

    def fill(self, value: Any, changes: Changes) -> None:
        # An optimizer that was made for a meta model would otherwise never train the real one.
        if changes.meta_placement and isinstance(self.current, _optimizer_class()):
            for group in self.current.param_groups:
                group["params"][:] = paced(map(changes.replacement_of, group["params"]))
        self.current.load_state_dict(value)


def _like(meta: Any, tensor: Any, device: str) -> Any:
    """Return a real tensor of a meta one's kind, with the memory of `tensor` if that is given."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(meta):  # Its module gives it a shape when that loads.
        return type(meta)(meta.requires_grad, device, meta.dtype)
    if tensor is None:
        tensor = torch.zeros_like(meta, device=device)
    if not isinstance(meta, torch.nn.Parameter):
        return tensor.detach().requires_grad_() if meta.requires_grad else tensor
    parameter = torch.nn.Parameter(tensor, meta.requires_grad)
    vars(parameter).update(vars(meta))
    return parameter


def _optimizer_class() -> Any:
    """Return PyTorch's class of optimizers, or an empty tuple if that has not been imported."""
    return getattr(sys.modules.get("torch.optim"), "Optimizer", ())


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
