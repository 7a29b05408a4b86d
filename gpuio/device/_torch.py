"""The special cases of a PyTorch tensor: it may have no bytes, and autograd tracks writes to it."""

import sys
from typing import Any


def storage_of(tensor: Any) -> Any:
    """Return the storage whose bytes are a tensor's values. Raise ValueError if there is none."""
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
    advice = "to_local() or full_tensor()" if hasattr(tensor, "to_local") else "a plain tensor"
    raise ValueError(
        f"the buffer is a {type(tensor).__name__} that has no storage of its own: pass {advice}"
    )


def contiguous_bytes(tensor: Any) -> tuple[int, int, Any] | None:
    """Return the address, size and storage of a plain tensor, in as few calls as possible.

    Return None if it is strided, empty or at all unusual, so that the full checks can say what is
    wrong.
    """
    try:
        storage, address, nbytes = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        start = storage.data_ptr()
    except RuntimeError:
        return None
    is_usual = (
        0 < start <= address < address + nbytes <= start + storage.nbytes()
        and tensor.is_contiguous()
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )
    return (address, nbytes, storage) if is_usual else None


def increment_version(tensor: Any) -> None:
    if not tensor.is_inference():  # An inference tensor has no version counter.
        sys.modules["torch"].autograd.graph.increment_version(tensor)
