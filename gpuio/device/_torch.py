"""The special cases of a PyTorch tensor: it may have no bytes, and autograd tracks writes to it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

DISTRIBUTED_ADVICE = "For a checkpoint of distributed tensors, use gpuio.integrations.dcp"


def storage_of(tensor: Any) -> Any:
    """Return the storage whose bytes are a tensor's values. Raise ValueError if there is none."""
    if type(tensor).__name__ == "ShardedTensor":  # It refuses most methods of a tensor.
        raise ValueError(f"the buffer is a ShardedTensor. {DISTRIBUTED_ADVICE}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"the buffer is on the device {tensor.device}, which gpuio cannot reach")
    if tensor.is_nested:
        raise ValueError("the buffer is a nested tensor: pass the tensors that unbind() gives")
    if str(tensor.layout) != "torch.strided" or tensor.is_conj() or tensor.is_neg():
        raise ValueError("the buffer is sparse or a lazy view: its bytes are not its values")
    try:
        storage = tensor.untyped_storage()
        if storage.device.type != "meta":  # A FakeTensor's is, whatever device it claims.
            storage.data_ptr()
            return storage
    except RuntimeError:  # A wrapper subclass has no storage, or one without an address.
        pass
    advice = "a plain tensor"
    if hasattr(tensor, "to_local"):
        advice = f"to_local() or full_tensor(). {DISTRIBUTED_ADVICE}"
    raise ValueError(
        f"the buffer is a {type(tensor).__name__} that has no storage of its own: pass {advice}"
    )


def version_incrementer() -> Callable[[Sequence[Any]], None]:
    """Return a function that raises the autograd versions of some tensors."""
    # The public function only wraps this one, and would add half to its cost.
    bindings = getattr(sys.modules.get("torch"), "_C", None)
    increment = getattr(bindings, "_increment_version", _increment_each)
    try:
        increment(())
    except (TypeError, RuntimeError):  # In an older PyTorch, it takes one tensor.
        return _increment_each
    return increment


def _increment_each(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():  # An inference tensor has no version counter.
            sys.modules["torch"].autograd.graph.increment_version(tensor)
