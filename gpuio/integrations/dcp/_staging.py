"""Copies a state to the host, so that training may go on while `async_save` writes the copy."""

import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor import DTensor

from gpuio.integrations.dcp._storage import is_plain, memory_key

RELEASE_TIMEOUT_S = 0.05
"""PyTorch's thread drops a staged state just after it has reported the end of the save. The next
save waits so long for that memory, because pinning more would take far longer."""

_last = threading.local()
"""Of this thread's last staging: the `streams` that copy, and the `in_use` lock of its state."""


class StagedState(Mapping[str, Any]):
    """A copy of a state. Looking up a value waits until the copies from GPUs are complete."""

    def __init__(self, state: dict[str, Any], streams: list[Any]) -> None:
        self._state = state
        self.in_use = threading.Lock()
        """This is held until the copy has been freed."""
        self.in_use.acquire()
        self._events = [each.record_event(torch.cuda.Event(blocking=True)) for each in streams]

    def __getitem__(self, key: str) -> Any:
        for event in self._events:
            event.synchronize()
        self._events = []
        return self._state[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __del__(self) -> None:
        del self._state
        self.in_use.release()


def stage(state: dict[str, Any], pin_memory: bool) -> StagedState:
    """Start a deep copy of the state to the host. The state may change after `wait_until_staged`.

    Every copy from a GPU is queued first, so all other work is done while the bus is busy.
    """
    if pin_memory and getattr(_last, "streams", None):
        _last.in_use.acquire(timeout=RELEASE_TIMEOUT_S)
    copies = _HostCopies(pin_memory)
    with torch.no_grad():
        copies.queue_all(state)
        streams = list(map(torch.cuda.current_stream, copies.gpus))
        staged = StagedState(copy.deepcopy(state, copies.by_id), streams)
    _last.streams, _last.in_use = streams, staged.in_use
    return staged


def wait_until_staged() -> None:
    """Wait for the copies that this thread's last `stage` has queued."""
    for stream in getattr(_last, "streams", ()):
        stream.synchronize()


class _HostCopies:
    """The copies of one state's tensors.

    Pinned memory comes from PyTorch's caching allocator. So the next save has it at once, even with
    a new writer, but never while an earlier save is still writing from it.
    """

    def __init__(self, pin_memory: bool) -> None:
        self._pin_memory = pin_memory
        self.by_id: dict[int, Any] = {}
        """The copy of each tensor, in the form of the memo of `copy.deepcopy`."""
        self.gpus: set[Any] = set()
        self._by_memory: dict[tuple[Any, ...], Any] = {}
        self._originals: list[Any] = []
        """While these are alive, no other tensor can get the id or the address of one."""

    def queue_all(self, value: Any) -> None:
        """Start to copy the tensors of a value, which may be nested in dicts, lists and tuples."""
        if isinstance(value, torch.Tensor):
            self.by_id[id(value)] = self._copy_of(value)
        elif isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                self.queue_all(each)

    def _copy_of(self, tensor: Any) -> Any:
        self._originals.append(tensor)
        if is_plain(tensor):
            if (key := memory_key(tensor)) not in self._by_memory:
                self._by_memory[key] = self._copy_of_plain(tensor)
            return self._by_memory[key]
        if isinstance(tensor, DTensor):  # `from_local` would move the copy to the mesh's device.
            names, spec = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            parts |= {n: self._copy_of(p) for n, p in parts.items() if isinstance(p, torch.Tensor)}
            return DTensor.__tensor_unflatten__(parts, spec, tensor.size(), tensor.stride())
        if hasattr(tensor, "local_shards"):
            return BlockingAsyncStager().stage({"sharded": tensor})["sharded"]
        return tensor.detach().to("cpu", copy=True)

    def _copy_of_plain(self, tensor: Any) -> Any:
        is_pinned = self._pin_memory and tensor.is_cuda
        if is_pinned:
            self.gpus.add(tensor.device)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)
        return host.copy_(tensor, non_blocking=is_pinned)
