"""Files of tensors: `Context.load`, `inspect` and `save`.

Each is one request that starts others, which are what `read_many` and `write_many` would make.

- _job.py          such a request: its milestones, its progress and its thread
- _files.py        the files that it has open
- _shard.py        one of them, and the reading of its header
- _lists.py        a list of files, given in place of one source
- _catalog.py      which tensor is where, from a file, an index or a folder
- _order.py        what a load was asked for, checked against that
- _matching.py     which tensor of the file belongs in which array of `into`
- _items.py        one tensor of it, and the making of its result
- _ties.py         names that share their memory
- _overlaps.py     destinations that have some bytes in common
- _comparison.py   the check that the file has equal values for those
- _packed.py       the stored dtype of a result that comes as its bytes
- _load.py         the reading, batch by batch
- _members.py      the reading of .npz members, whose checksums are verified
- _image.py        a checkpoint's bytes, as they lie in the application's tensors
- _save.py         their capture and their writing
- _save_target.py  where they go: beside the old checkpoint, or in place
- _save_order.py   the order of a context's saves to one file
- _grids.py        the arithmetic of strided elements
- _arrays.py       the application's tensors, and copies that change the layout or the dtype
"""

from gpuio.tensors._catalog import Contents, TensorInfo, inspect
from gpuio.tensors._image import Image
from gpuio.tensors._job import Job as Inspection
from gpuio.tensors._job import Load, Loading, Save, Saving
from gpuio.tensors._lists import resolve
from gpuio.tensors._load import load
from gpuio.tensors._order import Order
from gpuio.tensors._save import save

__all__ = [
    "Contents",
    "Image",
    "Inspection",
    "Load",
    "Loading",
    "Order",
    "Save",
    "Saving",
    "TensorInfo",
    "inspect",
    "load",
    "resolve",
    "save",
]
