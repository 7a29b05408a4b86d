"""Files of tensors: the inside of `Context.load`, `inspect`, `save` and `checkpoints`.

Each is one operation whose children move the bytes. Start at `_launch.py`, and go on to `_load.py`
or `_save.py`. The package may import the core's `__init__`, the transport protocol, `device`,
`formats`, `_runtime` and `_base`. It knows no concrete transport, and only a save knows a format.

Shared:
- _launch.py             the entry points
- _requests.py           `Loading` and `Saving`, and their operations
- _composite_op.py       the base of those operations: children, one thread, and progress
- _loop_turns.py         the short turns in which a save uses the event loop
- _files.py              the files that an operation has open, and its transfers
- _tensor_ref.py         the application's tensors, and copies that change a layout or a dtype
- _tensor_ref_table.py   many of those tensors, as columns
- _strides.py            the arithmetic of strided elements
- _packed.py             the stored dtype of a result that comes as its bytes
- _checksums.py          the CRC-32 of memory, on whichever device it is
- _errors.py             the error for a missing tensor

Loading and inspecting:
- _load.py               the steps of a load
- _file_list.py          what a load is given: a source, a folder or a list of files
- _model_folder.py       the search of a folder for its model
- _file_ranges.py        tensors that are files within larger files
- _inspect.py            an inspection, and its result
- _catalog.py            which file holds each tensor
- _shard.py              one of those files, and the reading of its header
- _chunked.py            zarr and HDF5 as such a file, through `gpuio.chunked`
- _load_args.py          a load's arguments
- _load_plan.py          what to read, given those and the catalog
- _saved_state.py        the nested state of the catalog's files, by path
- _result_places.py      the framework and the device of each new array
- _read_kinds.py         how a kind of tensor is read, and whether it fits
- _read_table.py         the tensors of the plan, as columns
- _batches.py            the order in which they are read, and their batches
- _destinations.py       the arrays of `into`
- _leaf_names.py         which tensor of the file belongs in each of those
- _module_state.py       what a PyTorch module in `into` has to load
- _slots.py              the places in `into` that get a new value
- _slot_plan.py          what each of those gets
- _tied_weights.py       names of `into` that share their memory
- _overlaps.py           destinations that have some bytes in common
- _overlap_check.py      the check that the file has equal values for those bytes
- _allocator.py          the allocation of results
- _storage_views.py      results that are views of a storage, as with torch.load
- _slab_plan.py          which small results share an allocation
- _reservations.py       the blocks that PyTorch's allocator takes for larger ones
- _fill.py               the reading of tensors that are not one piece each
- _verification.py       the verification of a step's checksums, on the bytes that were read
- _zip_members.py        the reading of a zip archive's members, whose checksums are verified

Saving:
- _save.py               the steps of a save: capture and writing
- _save_table.py         the application's tensors, as the call notes them
- _file_draft.py         what a save needs from a format
- _safetensors_draft.py  that for safetensors
- _checkpoint_layout.py  where each byte of the file comes from
- _save_checksums.py     the checksums of a run's step, which describe what was captured
- _concatenation.py      a file that is other files end to end
- _concatenation_draft.py  the framing of such a file
- _format_choice.py      which format a save writes
- _save_target.py        where the bytes go: beside the old checkpoint, or in place
- _torch_draft.py        the same as `_safetensors_draft.py` for a file of torch.save
- _framing_checksums.py  the CRC-32s that such a file keeps between its tensors
- _sharded_save.py       the steps of a save to a folder, as shards and an index
- _sharded_draft.py      which tensors each of those shards holds
- _shard_writer.py       the writing of the shards
- _save_markers.py       the files that keep two processes' saves to such a folder apart
- _save_order.py         the order of a context's saves to one file

A training run:
- _run.py                the saving, finding, loading and removing of its steps
- _run_folder.py         the names of the steps, and which files are whole ones
- _run_activity.py       the steps that a context is using, and the order of its changes to a run
"""

from gpuio.checkpoints._concatenation import Concatenation
from gpuio.checkpoints._file_ranges import FileRange
from gpuio.checkpoints._inspect import Contents, TensorInfo
from gpuio.checkpoints._launch import (
    launch_inspect,
    launch_latest,
    launch_load,
    launch_rollback,
    launch_save,
    launch_step_removal,
    launch_step_save,
    launch_steps,
)
from gpuio.checkpoints._requests import Loading, Saving
from gpuio.checkpoints._run_folder import RunFolder, checked_step

__all__ = [
    "Concatenation",
    "Contents",
    "FileRange",
    "Loading",
    "RunFolder",
    "Saving",
    "TensorInfo",
    "checked_step",
    "launch_inspect",
    "launch_latest",
    "launch_load",
    "launch_rollback",
    "launch_save",
    "launch_step_removal",
    "launch_step_save",
    "launch_steps",
]
