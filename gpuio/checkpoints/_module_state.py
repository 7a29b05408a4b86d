"""A PyTorch module in `into` gets what its `load_state_dict` would give, under the same keys.

Dtypes are converted only with `cast=True`. A model that was made under `torch.device("meta")` gets
its memory from the load. As with `assign=True`, its parameters are then new objects, so make its
optimizer afterwards, or put that in `into` too. Buffers that are not persistent are in no file, and
so they stay meta.

Most modules only copy tensors when they load, so their parameters and buffers are filled in place.
A submodule with state dict hooks, or with its own way to save or load, may rename or change what it
is given, as `weight_norm` does. The tensors of such a *converting* module are read to the host, and
go through its `load_state_dict`. That is slower, always converts dtypes, and finds a wrong name or
shape only after other tensors have changed.

`into=model.state_dict()` runs no loading hooks, and fills only what the dict shares with the model.
"""

import functools
import inspect
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any

from gpuio._runtime.gil import paced
from gpuio.checkpoints._saved_state import SavedState
from gpuio.checkpoints._slots import Changes, CopySlot, Holder, Slot
from gpuio.formats import state
from gpuio.formats.trees import NOTHING, Composed, name_in

EXTRA_STATE = "_extra_state"
_MAX_KEY_LENGTH = 1 << 14
_COUNTER = "num_batches_tracked"
_CONVERTING_METHODS = ("state_dict", "_save_to_state_dict", "_load_from_state_dict")


def is_module(value: object) -> bool:
    nn = getattr(sys.modules.get("torch"), "nn", None)
    return isinstance(value, getattr(nn, "Module", ()))


class ModuleHolder(Holder):
    """A module of `into`, whose keys are those of its state dict."""

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield each key with its tensor, or with a `Slot`, in the order of `state_dict`."""
        top = self.container
        if type(top).load_state_dict is not sys.modules["torch"].nn.Module.load_state_dict:
            yield "", _ConvertingSlot(self, "", top)
            return
        stack = [("", top)]
        while stack:
            prefix, module = stack.pop()
            converts, has_extra_state, is_norm = _traits_of(module.__class__)
            if converts or _has_hooks(module):
                yield prefix, _ConvertingSlot(self, prefix, module)
                continue
            for name, tensor in module._parameters.items():
                if tensor is not None:
                    yield prefix + name, tensor
            for name, tensor in module._buffers.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    key, is_counter = prefix + name, is_norm and name == _COUNTER
                    yield key, _CounterSlot(self, key, tensor) if is_counter else tensor
            if has_extra_state:
                yield prefix + EXTRA_STATE, Slot(self, prefix + EXTRA_STATE, None)
            if len(prefix) > _MAX_KEY_LENGTH:
                raise ValueError("a module of into holds itself")
            for name, child in reversed(module._modules.items()):
                if child is not None:
                    stack.append((f"{prefix}{name}.", child))

    def check_changeable(self, key: Any) -> None:
        pass

    def put(self, values: Mapping[Any, Any]) -> None:
        for key, value in paced(values.items()):
            *path, name = key.split(".")
            module = self.container
            for child in path:
                module = module._modules[child]
            if name == EXTRA_STATE:
                module.set_extra_state(value)
            else:
                setattr(module, name, value)

    def is_among(self, key: object, slot_keys: Container[object]) -> bool:
        """Return whether a key of the file goes to one of the slots that have these keys."""
        parts = str(key).split(".")
        prefixes = ("".join(f"{part}." for part in parts[:count]) for count in range(len(parts)))
        return key in slot_keys or any(prefix in slot_keys for prefix in prefixes)

    def values_in(self, saved: SavedState) -> Iterator[str]:
        """Yield the keys under which the file has something other than a tensor for this module."""
        for entries in saved.dicts_at(self.path):
            yield from (key for key, node in paced(entries.items()) if name_in(node) is None)


@functools.lru_cache(1024)
def _traits_of(kind: Any) -> tuple[bool, bool, bool]:
    """Return whether a class converts, takes extra state, and is a batch or instance norm."""
    nn = sys.modules["torch"].nn
    own = {
        name for name in _CONVERTING_METHODS if getattr(kind, name) is not getattr(nn.Module, name)
    }
    norm_loaders = nn.BatchNorm1d._load_from_state_dict, nn.InstanceNorm1d._load_from_state_dict
    # PyTorch's norms convert nothing but their counter, and so need not lose the quicker way.
    if is_norm := kind._load_from_state_dict in norm_loaders:
        own.remove("_load_from_state_dict")
    return bool(own), kind.set_extra_state is not nn.Module.set_extra_state, is_norm


def _has_hooks(module: Any) -> bool:
    return bool(
        module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    )


def _call_leniently(load: Any, module: Any, entries: Any) -> Any:
    """Call a `load_state_dict` with `strict=False`, unless it is an override that lacks that."""
    try:
        inspect.signature(load).bind(module, entries, strict=False)
    except TypeError:
        return load(module, entries)
    return load(module, entries, strict=False)


class _CounterSlot(CopySlot):
    """A norm's count of batches. A file may lack it, unless that says that its norm had one."""

    __slots__ = ()

    def find(self, saved: SavedState) -> Any:
        if (node := super().find(saved)) is not NOTHING:
            return node
        metadata = saved.module_metadata_at(self.holder.path) or {}
        of_norm = metadata.get(self.key.rpartition(".")[0])
        self.is_required = isinstance(of_norm, dict) and of_norm.get("version") not in (None, 1)
        if self.current.is_meta and not self.is_required:
            return Composed(functools.partial(sys.modules["torch"].tensor, 0))
        return NOTHING


class _ConvertingSlot(Slot):
    """A converting module. Its key is the prefix of its own keys, with the final dot."""

    __slots__ = ()
    stays_on_host = True

    @property
    def name(self) -> str:
        return super().name.removesuffix(".")

    @property
    def has_meta_tensors(self) -> bool:
        return any(tensor.is_meta for tensor in self.tensors())

    def tensors(self) -> Iterator[Any]:
        return (tensor for _, _, tensor in self._attributes())

    def find(self, saved: SavedState) -> Any:
        entries = saved.entries(self.holder.path, self.key)
        if (metadata := saved.module_metadata_at(self.holder.path)) is None:
            return entries
        names = (name for name, _ in paced(self.current.named_modules(remove_duplicate=False)))
        keys = {name: (self.key + name).removesuffix(".") for name in names}
        own = {name: metadata[key] for name, key in paced(keys.items()) if key in metadata}
        return state.with_module_metadata(entries, own)

    def fill(self, value: Any, changes: Changes) -> None:
        module, torch = self.current, sys.modules["torch"]
        is_lazy = torch.nn.parameter.is_lazy
        metas = [each for each in self._attributes() if each[2].is_meta]
        for owner, name, meta in paced(metas):
            setattr(owner, name, changes.real_for(meta))
        changes.made_real += metas
        load = torch.nn.Module.load_state_dict if self.key else type(module).load_state_dict
        is_inference = any(not is_lazy(each) and each.is_inference() for each in self.tensors())
        try:
            with torch.inference_mode(is_inference):
                missing, unexpected = _call_leniently(load, module, value) or ((), ())
        except RuntimeError as error:
            raise ValueError(str(error)) from error

        parent, absent = self.holder.path, set(missing)
        live = module.state_dict(keep_vars=True) if missing else dict(enumerate(self.tensors()))
        filled = (each for key, each in paced(live.items()) if key not in absent)
        changes.filled_ids.update(map(id, filled))
        changes.absent += ((state.name_of((*parent, self.key + k)), live.get(k)) for k in missing)
        changes.unexpected += (state.name_of((*parent, self.key + key)) for key in unexpected)

    def _attributes(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield each parameter and persistent buffer, after its module and its name there."""
        for owner in paced(self.current.modules()):
            for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
                if tensor is not None and name not in owner._non_persistent_buffers_set:
                    yield owner, name, tensor
