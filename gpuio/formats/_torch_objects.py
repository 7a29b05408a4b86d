"""Makes the values that only a file of `torch.save` can hold, once their tensors are read.

The tensors may be of any framework. `torch_values` has the values that safetensors can hold too.
"""

import sys
from typing import Any

from numpy.typing import NDArray

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced
from gpuio.formats.torch_values import making


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def with_attributes(owner: Any, attributes: Any) -> Any:
    """Give a tensor or a mapping the attributes that it had, if its class can have any.

    They go straight into its `__dict__`, so that no property runs. One that would hide a member of
    the class, such as a method, is refused.
    """
    if type(attributes) is not dict or not all(type(name) is str for name in paced(attributes)):
        raise FormatError("its pickle gives an object attributes that have no names")
    for name, value in paced(attributes.items() if hasattr(owner, "__dict__") else ()):
        if name.startswith("__") or callable(getattr(type(owner), name, None)):
            raise FormatError(f"its pickle would replace {type(owner).__name__}.{name[:100]}")
        vars(owner)[name] = value
    return owner


def storage_of(tensor: Any, is_typed: bool) -> Any:
    """Return the storage of a flat tensor of PyTorch's. Another framework's array stands for it."""
    if not is_torch_tensor(tensor):
        return tensor
    # The public method for a typed storage warns that those are deprecated.
    return tensor._typed_storage() if is_typed else tensor.untyped_storage()


def meta_tensor(dtype: str, shape: list[int], strides: list[int], requires_grad: bool) -> Any:
    with making("a tensor on the meta device") as torch:
        return torch.empty_strided(
            shape, strides, dtype=getattr(torch, dtype), device="meta", requires_grad=requires_grad
        )


def from_numpy(array: NDArray[Any], dtype: str, requires_grad: bool) -> Any:
    with making("a tensor that was saved as an array of NumPy's") as torch:
        return torch.from_numpy(array).to(getattr(torch, dtype)).requires_grad_(requires_grad)


def nested_tensor(values: Any, sizes: Any, strides: Any, offsets: Any) -> Any:
    """Return a nested tensor. The last three have a row for each of its tensors."""
    with making("a nested tensor") as torch:
        tables = [each.cpu().contiguous() for each in (sizes, strides, offsets)]
        # PyTorch would follow any strides, also beyond the values.
        for lengths, steps, first in paced(zip(*(t.tolist() for t in tables), strict=True)):
            last = first + sum((n - 1) * step for n, step in zip(lengths, steps, strict=True))
            if min(first, *lengths, *steps, 0) < 0 or (all(lengths) and last >= values.numel()):
                raise ValueError("one of its tensors reaches beyond its values")
        return torch._nested_view_from_buffer(values.contiguous(), *tables)


def from_list(numbers: list[Any], dtype: str) -> Any:
    with making("a list of numbers") as torch:
        return torch.tensor(numbers, dtype=getattr(torch, dtype))
