"""Files of tensors: `Context.load`, `inspect` and `save`.

Each is one request that starts others, which are what `read_many` and `write_many` would make.

- _composite_op.py          such a request: its milestones, its progress and its thread
- _files.py        the files that it has open
- _shard.py        one of them, and the reading of its header
- _lists.py        a list of files, given in place of one source
- _catalog.py      which tensor is where, from a file, an index or a folder
- _load_args.py        what a load was asked for, checked against that
- _matching.py     which tensor of the file belongs in which array of `into`
- _tensor_read.py        one tensor of it, and the making of its result
- _tied_weights.py         names that share their memory
- _overlaps.py     destinations that have some bytes in common
- _comparison.py   the check that the file has equal values for those
- _packed.py       the stored dtype of a result that comes as its bytes
- _load.py         the reading, batch by batch
- _members.py      the reading of .npz members, whose checksums are verified
- _checkpoint_layout.py        a checkpoint's bytes, as they lie in the application's tensors
- _save.py         their capture and their writing
- _save_target.py  where they go: beside the old checkpoint, or in place
- _save_order.py   the order of a context's saves to one file
- _strides.py        the arithmetic of strided elements
- _arrays.py       the application's tensors, and copies that change the layout or the dtype
"""

from gpuio.checkpoints._catalog import Contents, TensorInfo, inspect
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CompositeOp as Inspection
from gpuio.checkpoints._composite_op import Load, Loading, Save, Saving
from gpuio.checkpoints._launch import launch_inspect, launch_load, launch_save
from gpuio.checkpoints._lists import resolve
from gpuio.checkpoints._load import load
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._save import save

__all__ = [
    "CheckpointLayout",
    "Contents",
    "Inspection",
    "Load",
    "LoadArgs",
    "Loading",
    "Save",
    "Saving",
    "TensorInfo",
    "inspect",
    "launch_inspect",
    "launch_load",
    "launch_save",
    "load",
    "resolve",
    "save",
]
