"""Parsers for the headers of files that hold arrays. Nothing here does IO or runs a file's code.

Loads, inspections and arrays all choose a `FileFormat` from one table, `FORMATS`, and run its
parser through `HeaderParser`. To add a format, write a module with a `FORMAT` as `npy` does, and
add that to the table in `_registry.py`.

A parser refuses a bad file with FormatError, and its caller adds the file's name with `naming`.
The package may import `_runtime` and `_base`.

- _format.py         what a format provides, and how its parser is run
- _registry.py       the table of formats, and the choice of one for a file
- _tensor_layout.py  where a tensor lies in a file
- _tensor_table.py   the same for all of a file's tensors, as columns
- npy.py             NumPy's .npy
- npz.py             NumPy's .npz
- gguf.py            GGUF
- zarr.py            the metadata of zarr, which like the next is no `FileFormat`
- hdf5.py            the data sets of HDF5 and NetCDF-4, through h5py
- _chunked_names.py  how those two are recognized
- chunk_layout.py    an array that is cut into chunks, as in those two
- chunk_codecs.py    the decoding of a chunk
- pytorch.py         the files of torch.save
- pytorch_writer.py  the writing of such a file's archive
- pickle_writer.py   the writing of its pickle
- safetensors.py     safetensors
- safetensors_writer.py  the writing of a safetensors header
- checksums.py       the checksums that such a header has in a training run
- folders.py         the choice of a model's files from those of a folder
- sharded.py         the index of a model that has several files
- trees.py           the nested state around a file's tensors, whatever the format
- index_writer.py    the writing of an index, and the names of its shards
- state.py           nested state, as flat tensors and a tree in the metadata
- state_writer.py    the writing of that tree
- _state_snapshot.py the copy of the state that a save's call takes
- python_values.py   the values of Python and NumPy that such a tree may hold
- torch_values.py    the same for PyTorch: sparse and quantized tensors, dtypes and the like
- complex128.py      that dtype, which safetensors lacks
- _errors.py         the messages with which a file is refused
- _signatures.py     well-known formats, so that such a message can name one
- _literals.py       the Python literal in a .npy header
- _gguf_header.py    the parser of a GGUF header
- _zip.py            the structure of a zip archive
- _torch_files.py    where the pickle and the storages are in a file of torch.save
- _pickle.py         a pickle's instructions, parsed without calling anything
- _torch_state.py    what the calls in a pickle of torch.save stand for, and which are allowed
- _torch_tensors.py  the storages and dense tensors among those
- _torch_objects.py  the making of the values that only such a file can hold
- _pickled_numpy.py  NumPy's arrays and scalars in a pickle
- _json.py           long JSON, parsed a part at a time, and a limit on its depth
- _scanner.pyi       the C extension that splits that JSON, whose sources are in csrc/
- _collisions.py     a limit on the hash collisions among the keys of nested state
"""

from gpuio.formats import (
    checksums,
    gguf,
    npy,
    npz,
    pytorch,
    safetensors,
    safetensors_writer,
    sharded,
    state,
    state_writer,
)
from gpuio.formats._chunked_names import (
    HDF5_SIGNATURE,
    ZARR_DOCUMENTS,
    has_zarr_suffix,
    is_hdf5,
    is_within_zarr,
)
from gpuio.formats._errors import naming, quoted
from gpuio.formats._format import (
    ONLY_ARRAY,
    PREFIX_BYTES,
    FileFormat,
    Header,
    HeaderParser,
    StorageView,
)
from gpuio.formats._registry import (
    FORMATS,
    array_format,
    format_by_suffix,
    identify,
    identify_for_name,
    recognize_array,
    starts_like_tensors,
)
from gpuio.formats._signatures import known_format
from gpuio.formats._tensor_layout import TensorLayout, dtype_key
from gpuio.formats._tensor_table import (
    Column,
    TensorTable,
    column_of,
    distinct_kinds,
    distinct_rows,
    first_repeat,
    items_at,
    rows_by_name,
    runs_of,
)
from gpuio.formats._zip import MemberDecoder

__all__ = [
    "FORMATS",
    "HDF5_SIGNATURE",
    "ONLY_ARRAY",
    "PREFIX_BYTES",
    "ZARR_DOCUMENTS",
    "Column",
    "FileFormat",
    "Header",
    "HeaderParser",
    "MemberDecoder",
    "StorageView",
    "TensorLayout",
    "TensorTable",
    "array_format",
    "checksums",
    "column_of",
    "distinct_kinds",
    "distinct_rows",
    "dtype_key",
    "first_repeat",
    "format_by_suffix",
    "gguf",
    "has_zarr_suffix",
    "identify",
    "identify_for_name",
    "is_hdf5",
    "is_within_zarr",
    "items_at",
    "known_format",
    "naming",
    "npy",
    "npz",
    "pytorch",
    "quoted",
    "recognize_array",
    "rows_by_name",
    "runs_of",
    "safetensors",
    "safetensors_writer",
    "sharded",
    "starts_like_tensors",
    "state",
    "state_writer",
]
