"""The values of PyTorch's that are no plain tensors: their parts, and their making from those.

PyTorch trusts the parts of sparse and quantized tensors, and would reach outside their memory if
those disagreed. So each function that makes one checks them first, and raises FormatError.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpuio._base.errors import FormatError, UnavailableError
from gpuio._runtime import lazy_import
from gpuio.formats._errors import quoted
from gpuio.formats._tensor_layout import checked_shape
from gpuio.formats.python_values import Parts
from gpuio.formats.safetensors import DTYPES

_CONSTANT_CLASSES = ("dtype", "layout", "qscheme", "memory_format")
_QUANTIZED = {
    "qint8": ("int8", 1),
    "quint8": ("uint8", 1),
    "qint32": ("int32", 1),
    "quint4x2": ("uint8", 2),
    "quint2x4": ("uint8", 4),
}
"""For each quantized dtype, that of its integers, and how many elements each of those holds."""
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COMPRESSED = {
    "sparse_csr": _BY_ROWS,
    "sparse_csc": _BY_COLUMNS,
    "sparse_bsr": _BY_ROWS,
    "sparse_bsc": _BY_COLUMNS,
}
"""For each compressed layout, the methods that give its compressed and its plain indices."""
_STORED_DTYPES = {*DTYPES.values(), "complex128", "float4_e2m1fn_x2"}


def take_apart(value: Any) -> Parts | None:
    """Return the parts of a value that is no tensor, or None unless it is one of PyTorch's."""
    if type(value).__module__ != "torch":
        return None
    match type(value).__name__:
        case name if name in _CONSTANT_CLASSES:
            return Parts("torch_constant", {"name": _name_of(value)})
        case "device":
            return Parts("torch_device", {"type": value.type, "index": value.index})
        case "Size":
            return Parts("torch_size", {"lengths": list(value)})
    return None


def take_tensor_apart(tensor: Any) -> Parts | None:
    """Return the parts of a tensor that a file cannot hold as it is, or else None.

    The tensors among the parts share its memory.
    """
    torch = sys.modules.get("torch")
    is_torch_s = isinstance(tensor, getattr(torch, "Tensor", ()))
    if not is_torch_s or tensor.is_nested:
        return None
    if tensor.is_quantized:
        return _quantized_parts(tensor, torch)
    layout, dtype = _name_of(tensor.layout), _name_of(tensor.dtype)
    if layout == "sparse_coo" or layout in _COMPRESSED:
        return _sparse_parts(tensor.detach(), layout)
    if layout == "strided" and dtype not in _STORED_DTYPES:
        plain = tensor.detach().resolve_conj().resolve_neg()
        integers = plain.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        return Parts("torch_bits", {"dtype": dtype, "bits": integers})
    return None


def _name_of(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _sparse_parts(tensor: Any, layout: str) -> Parts:
    is_coo = layout == "sparse_coo"
    parts: dict[str, Any] = {"layout": layout, "shape": list(tensor.shape)}
    parts["is_coalesced"] = is_coo and tensor.is_coalesced()
    if is_coo:  # The public methods refuse a tensor that is not coalesced.
        return Parts("sparse", {**parts, "values": tensor._values(), "indices": tensor._indices()})
    methods = ("values", *_COMPRESSED[layout])
    return Parts("sparse", parts | {name: getattr(tensor, name)() for name in methods})


def _quantized_parts(tensor: Any, torch: Any) -> Parts:
    dtype = _name_of(tensor.dtype)
    integer_dtype, per_integer = _QUANTIZED[dtype]
    integers = torch.empty(0, dtype=getattr(torch, integer_dtype), device=tensor.device)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if per_integer == 1:
        integers.set_(storage, offset, tensor.shape, tensor.stride())
    elif tensor.is_contiguous() and not offset:
        integers.set_(storage, 0, (-(-tensor.numel() // per_integer),))
    else:
        raise ValueError(f"it is a view of packed {dtype} elements: save the whole tensor")
    parts = {"dtype": dtype, "shape": list(tensor.shape), "integers": integers}
    if tensor.qscheme() == torch.per_tensor_affine:
        parts |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point(), "axis": None}
    else:
        parts["scales"] = tensor.q_per_channel_scales()
        parts["zero_points"] = tensor.q_per_channel_zero_points()
        parts["axis"] = tensor.q_per_channel_axis()
    return Parts("quantized", parts)


@contextlib.contextmanager
def making(what: str) -> Iterator[Any]:
    """Yield PyTorch, and turn its refusal of some parts into a FormatError."""
    try:
        torch = lazy_import.module("torch")
    except ImportError as error:
        raise UnavailableError(
            f"the file holds {what} of PyTorch's, which cannot be imported ({error}): "
            "install it, or choose plain tensors with names="
        ) from None
    try:
        yield torch
    except (FormatError, torch.OutOfMemoryError):
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise FormatError(f"it holds {what} that is damaged: {str(e)[:200]}") from None


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _require_dense(*tensors: Any) -> None:
    are_dense = all(_name_of(each.layout) == "strided" for each in tensors)
    _require(are_dense and not any(each.is_quantized for each in tensors), "a part is not dense")


def constant(name: str) -> Any:
    """Return a dtype, a layout, a quantization scheme or a memory format, such as "float16"."""
    with making("a constant") as torch:
        found = vars(torch).get(name)  # Getting an attribute may import a module.
        if not isinstance(found, tuple(getattr(torch, each) for each in _CONSTANT_CLASSES)):
            raise FormatError(f"it holds the constant {quoted(name)}, which this PyTorch lacks")
        return found


def device(kind: str, index: int | None = None) -> Any:
    with making("a device") as torch:
        return torch.device(kind) if index is None else torch.device(kind, index)


def size(lengths: Sequence[int]) -> Any:
    with making("a size") as torch:
        _require(isinstance(lengths, list | tuple), "its lengths are no list")
        return torch.Size(lengths)


def bits(dtype: str, integers: Any) -> Any:
    """Return a tensor of a dtype that the file's format lacks, given integers of the same size."""
    with making("a tensor"):
        _require_dense(integers)
        wanted = constant(dtype)
        _require(dtype not in _QUANTIZED, "it has no scale")
        _require(wanted.itemsize == integers.element_size(), "its dtype has another size")
        return integers.view(wanted)


def parameter(tensor: Any, requires_grad: bool) -> Any:
    """Return a `Parameter`, or another framework's array as it is."""
    if not type(tensor).__module__.startswith("torch"):
        return tensor
    with making("a parameter") as torch:
        return torch.nn.Parameter(tensor, requires_grad)


def requiring_grad(tensor: Any) -> Any:
    """Return a tensor that requires a gradient, or another framework's array as it is."""
    if not type(tensor).__module__.startswith("torch"):
        return tensor
    with making("a tensor"):
        return tensor.requires_grad_()


def sparse(
    layout: str, shape: Sequence[int], is_coalesced: bool | None, values: Any, *indices: Any
) -> Any:
    """Return a sparse tensor. A compressed layout has its compressed indices first."""
    with making("a sparse tensor") as torch:
        _require_dense(values, *indices)
        parts = [*(each.to(values.device) for each in indices), values, tuple(size(shape))]
        options = {"device": values.device}
        if layout == "sparse_coo":
            options |= {"check_invariants": True, "is_coalesced": is_coalesced}
            return torch.sparse_coo_tensor(*parts, **options)
        _check_compressed(layout, *parts)
        options |= {"check_invariants": False, "layout": constant(layout)}
        return torch.sparse_compressed_tensor(*parts, **options)


def _check_compressed(
    layout: str, compressed: Any, plain: Any, values: Any, shape: tuple[int, ...]
) -> None:
    """PyTorch's own check would not do. On a GPU its failure ends all use of that GPU, and it
    refuses the unsorted indices that some of PyTorch's operations give."""
    batch, count = shape[: (axis := compressed.dim() - 1)], plain.shape[-1]
    has_blocks = layout in ("sparse_bsr", "sparse_bsc")
    block = tuple(values.shape[axis + 1 : axis + 3]) if has_blocks else (1, 1)
    (rows, spare_rows), (columns, spare_columns) = map(divmod, shape[axis : axis + 2], block)
    lines, length = (rows, columns) if _COMPRESSED[layout] is _BY_ROWS else (columns, rows)
    _require(
        not (spare_rows or spare_columns)
        and compressed.shape == (*batch, lines + 1)
        and plain.shape == (*batch, count)
        and values.shape == (*batch, count, *(block if has_blocks else ()), *shape[axis + 2 :]),
        "the shapes of its parts disagree",
    )
    _require(
        compressed.dtype == plain.dtype and _name_of(plain.dtype) in ("int32", "int64"),
        "its indices are not of one integer dtype",
    )
    _require(
        (compressed[..., 0] == 0).all()
        and (compressed[..., -1] == count).all()
        and (compressed[..., 1:] >= compressed[..., :-1]).all()
        and (not plain.numel() or (int(plain.min()) >= 0 and int(plain.max()) < length)),
        "its indices are out of range",
    )


def quantized(
    dtype: str, shape: Sequence[int], integers: Any, scale: Any, zero_point: Any, axis: int | None
) -> Any:
    """Return a quantized tensor on the memory of `integers`, which are flat if they are packed.

    With an axis, `scale` and `zero_point` are tensors that have an item for each channel.
    """
    with making("a quantized tensor") as torch:
        _require_dense(integers, *(() if axis is None else (scale, zero_point)))
        (integer_dtype, per_integer), shape = _QUANTIZED[dtype], checked_shape(shape)
        stored_shape = shape if per_integer == 1 else (-(-math.prod(shape) // per_integer),)
        _require(
            integers.shape == stored_shape and _name_of(integers.dtype) == integer_dtype,
            "its integers do not fit its shape and dtype",
        )
        if axis is None:
            make = functools.partial(
                torch._empty_affine_quantized, scale=scale, zero_point=zero_point
            )
        else:
            _require(
                0 <= axis < len(shape) and scale.shape == zero_point.shape == (shape[axis],),
                "it does not have a scale and a zero point for each channel",
            )
            make = functools.partial(
                torch._empty_per_channel_affine_quantized,
                scales=scale.to(integers.device),
                zero_points=zero_point.to(integers.device),
                axis=axis,
            )
        made = make(shape, dtype=constant(dtype), device=integers.device)
        if per_integer > 1:
            integers = integers.clone() if integers.storage_offset() else integers.contiguous()
        strides = integers.stride() if per_integer == 1 else made.stride()
        return made.set_(integers.untyped_storage(), integers.storage_offset(), shape, strides)


MAKERS: dict[str, Callable[..., Any]] = {
    "torch_constant": constant,
    "torch_device": device,
    "torch_size": size,
    "torch_bits": bits,
    "sparse": sparse,
    "quantized": quantized,
    "parameter": parameter,
    "requires_grad": requiring_grad,
}
TENSOR_KINDS = ("torch_bits", "sparse", "quantized")
"""The tensors among the parts of these have to be loaded as PyTorch's."""
WRAPPER_KINDS = ("parameter", "requires_grad")
"""These have just the elements of their first part."""
