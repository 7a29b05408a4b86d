"""safetensors has no complex128, so such a tensor is stored as float64.

It gets a last axis of 2, for the real and the imaginary part. The metadata `gpuio.dtypes` names
those tensors, as `{"version": 1, "complex128": [names]}`, so that gpuio gives them their own dtype
and shape back.
"""

import json
from collections.abc import Iterable, Mapping

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced
from gpuio.formats._errors import damaged, quoted
from gpuio.formats._json import check_depth
from gpuio.formats._tensor_table import TensorTable

DTYPES_KEY = "gpuio.dtypes"
DTYPES_VERSION = 1


def metadata_text(names: Iterable[str]) -> str:
    """Return the value for `DTYPES_KEY`, given the names of a file's complex128 tensors."""
    listed = ",".join(map(json.dumps, paced(names)))
    return f'{{"version":{DTYPES_VERSION},"complex128":[{listed}]}}'


def restore(tensors: TensorTable, metadata: Mapping[str, str]) -> TensorTable:
    """Give the dtype to those tensors of a header that its metadata names. Return the table."""
    if (text := metadata.get(DTYPES_KEY)) is None:
        return tensors
    complex_kind_of: dict[int, int] = {}
    kind_numbers = tensors.kind_numbers.copy()
    for row in paced(tensors.rows_of(_names_in(text)).tolist()):
        # Another library may have dropped or changed a tensor, and kept the metadata.
        if row < 0:
            continue
        kind = tensors.kinds[number := tensors.kind_numbers.item(row)]
        if kind.dtype != np.float64 or kind.shape[-1:] != (2,):
            continue
        if number not in complex_kind_of:
            complex_kind_of[number] = len(tensors.kinds)
            tensors.kinds.append(kind._replace(shape=kind.shape[:-1], dtype=np.dtype("c16")))
        kind_numbers[row] = complex_kind_of[number]
    tensors.kind_numbers = kind_numbers
    return tensors


def _names_in(text: str) -> list[str]:
    try:
        check_depth(text.encode("utf-8", "surrogatepass"))
        stored = json.loads(text)
    except ValueError:
        stored = None
    match stored:
        case {"version": version} if version != DTYPES_VERSION:
            raise FormatError(
                f"its metadata {DTYPES_KEY} has the version {quoted(version)}, and this gpuio "
                f"knows {DTYPES_VERSION}: upgrade it"
            )
        case {"version": _, "complex128": list(names)} if {str}.issuperset(map(type, names)):
            return names
    raise damaged(f"its metadata {DTYPES_KEY} is no list of names")
