"""A save chooses its format by the target's suffix, and else by the state.

| Suffix | Format |
|---|---|
| `.npy` | One array |
| `.safetensors` | A dict or a list, which the safetensors library reads |
| `.pt`, `.pth` | That of [`torch.save`][torch-writing] |
| `.ckpt`, `.bin` | The same, but see below |
| Any that gpuio does not know | `.npy` for one array, and else safetensors |

Other libraries use `.ckpt` and `.bin` too. So under those, one bare array is written as `.npy`, and
a state whose arrays are all NumPy's, CuPy's or JAX's as safetensors.

Tensors may have any strides, and be on any devices. In safetensors, tied ones are written once for
each name. A local file of 64 MiB or more is written by direct IO, as on `nvme://`.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuio._runtime import lazy_import
from gpuio._runtime.gil import share_gil
from gpuio.checkpoints._concatenation import Concatenation
from gpuio.checkpoints._file_draft import FileDraft, Framing
from gpuio.checkpoints._safetensors_draft import SafetensorsState
from gpuio.checkpoints._save_table import SaveTable
from gpuio.formats import format_by_suffix, npy, pytorch, safetensors, state

_CONTAINERS = Mapping, list, tuple
_TORCH_DRAFT = "gpuio.checkpoints._torch_draft:torch_draft"
_CONCATENATION_DRAFT = "gpuio.checkpoints._concatenation_draft:concatenation_draft"


def draft_for(path: str, given: Any, metadata: Mapping[str, str]) -> FileDraft:
    """Follow the suffix, or else take .npy for one array, and safetensors for a dict or a list."""
    draft: FileDraft
    is_one_array, by_suffix = state.is_tensor(given), format_by_suffix(path)
    if isinstance(given, Concatenation):
        draft = lazy_import.attribute(_CONCATENATION_DRAFT)(given, metadata)
    elif by_suffix is pytorch.FORMAT and _is_for_pytorch(path, given):
        draft = lazy_import.attribute(_TORCH_DRAFT)(given, metadata)
    elif by_suffix not in (None, npy.FORMAT, pytorch.FORMAT, safetensors.FORMAT):
        raise ValueError("gpuio saves one array as .npy, and several as .safetensors or .pt")
    elif is_one_array and by_suffix is not safetensors.FORMAT:
        draft = _npy_draft(given, metadata)
    elif isinstance(given, _CONTAINERS) and by_suffix is not npy.FORMAT:
        draft = SafetensorsState(given, metadata).as_one_file()
    else:
        raise ValueError(
            "a .npy file takes one array, and a .safetensors file a dict or a list, "
            f"not {type(given).__name__}"
        )
    return draft


def _is_for_pytorch(path: str, given: Any) -> bool:
    """A suffix that others use too does not count for one array, or if only theirs are saved."""
    if not path.lower().endswith(pytorch.SHARED_SUFFIXES):
        return True
    if state.is_tensor(given):
        return False
    torch_tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    values, seen, has_other_arrays = [given], {}, False
    while values:
        if isinstance(value := values.pop(), torch_tensor):
            return True
        if not isinstance(value, _CONTAINERS):
            has_other_arrays = has_other_arrays or state.is_tensor(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            values += value.values() if isinstance(value, Mapping) else value
        share_gil()
    return not has_other_arrays


def _npy_draft(array: Any, metadata: Mapping[str, str]) -> FileDraft:
    if metadata:
        raise ValueError("a .npy file has no metadata")
    table = SaveTable(keeps_byte_order=True)
    tensor = table.add(array)
    if tensor.packed:
        raise ValueError(
            f"a .npy file cannot hold packed {tensor.packed} elements: "
            "save the tensor in a dict, as .safetensors"
        )
    header = npy.header_for(tensor.layout.shape, tensor.dtype)
    return FileDraft(table, lambda _: Framing(bytearray(header), np.array([len(header)])))
