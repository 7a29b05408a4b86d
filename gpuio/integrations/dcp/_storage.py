"""What the reader and the writer share."""

import os
from typing import Any

import torch

import gpuio
from gpuio.integrations._shared_context import context_or_shared

METADATA = ".metadata"

_PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter
_PLAIN_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


class CheckpointFolder:
    """The base of the reader and the writer: a folder, and the context that reaches it."""

    def __init__(self, uri: str | os.PathLike[str], context: gpuio.BlockingContext | None) -> None:
        self._uri = uri
        # The shared context is not kept here, so that a writer can be sent to another process.
        self._given_context = context and context_or_shared(context)

    @property
    def checkpoint_id(self) -> str:
        """The folder, with any secret masked, because PyTorch logs and stores this."""
        return gpuio.masked(self._uri)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether this is a well-formed path or URI."""
        try:
            gpuio.join(checkpoint_id, METADATA)
        except (TypeError, ValueError):
            return False
        return True

    @property
    def _context(self) -> gpuio.BlockingContext:
        return context_or_shared(self._given_context)

    def _file(self, name: str) -> str:
        return gpuio.join(self._uri, name)


def is_plain_dtype(dtype: Any) -> bool:
    return dtype in _PLAIN_DTYPES


def is_plain(tensor: Any) -> bool:
    """Return whether gpuio moves this tensor's bytes itself. PyTorch serializes any other."""
    return bool(
        type(tensor) in _PLAIN_CLASSES
        and tensor.dtype in _PLAIN_DTYPES
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def check_dense(name: str, tensor: Any) -> None:
    """Raise TypeError for a sparse tensor, since a load could not fill it in place."""
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"{name!r} has the layout {tensor.layout}, and a distributed checkpoint holds only "
            "dense tensors"
        )


def memory_key(tensor: Any) -> tuple[Any, ...]:
    """Return what is equal for plain tensors that are the same memory, as tied weights are."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def completed(result: Any) -> Any:
    """Return a future of PyTorch's that has this result already."""
    future = torch.futures.Future()
    future.set_result(result)
    return future
