"""`from_pretrained` for Hugging Face transformers. It is tested with the releases 5.17 and 5.27.

transformers has no hook for a loader. To give the same model in every case, this module lets the
real `from_pretrained` do everything but the reading, and wraps four of the functions that it
calls. The wrappers act only within this module's `from_pretrained`, on the calling thread. With a
release before 5.17, or one in which those functions have other parameters, the import raises
`UnavailableError` and wraps nothing.

For some features transformers must read the files by itself.

- **Offloading and parallelism.** With `"disk"` in the device map, `gguf_file`, tensor parallelism,
  `distributed_config`, DeepSpeed ZeRO-3 or a checkpoint of several ranks' shards, a name or a local
  folder loads without gpuio, and warns. A URI raises `NotImplementedError`.
- **A `.bin` file that gpuio refuses** is loaded in the same way. A URI raises `FormatError`.
- **A PEFT adapter, torchao and `custom_generate`** work with a name or a local folder, and gpuio
  reads the model's weights. A URI raises `NotImplementedError`.
- **`trust_remote_code=True`** works, except on a web server, which cannot list the code's files. At
  a URI the code gets the folder's `.py`, `.json`, `.txt`, `.yaml`, `.toml`, `.csv` and `.tsv`
  files, and finds the others empty.
"""

import contextlib
import contextvars
import functools
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

import gpuio
from gpuio.integrations._folder_mirror import FolderMirror, is_uri
from gpuio.integrations._internals import checked_function, unsupported
from gpuio.integrations._shared_context import context_or_shared
from gpuio.integrations._tensor_reader import HOST, TensorReader, readable_device, torch_dtype

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
    raise unsupported(transformers, "it needs 5.17 or later")

from transformers import core_model_loading, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.integrations.accelerate import check_and_set_device_map, expand_device_map

__all__ = ["from_pretrained"]

MIN_READ_AHEAD_BYTES, MAX_READ_AHEAD_BYTES = 128 << 20, 4 << 30
READ_AHEAD_SHARE = 1 / 16
"""Within those limits, this share of a GPU's free memory may hold tensors that await their turn."""
_STOCK_KEYWORDS = ("gguf_file", "distributed_config", "tp_plan", "tp_size", "device_mesh")
"""With any of these, transformers must read the files by itself."""
_CODE_AND_TEXT = [f"*.{end}" for end in ("py", "json", "txt", "yaml", "yml", "toml", "csv", "tsv")]
"""A model's own code may read such files, and would take a placeholder for an empty one."""
_RANK_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
"""Such a file has one rank's parts of the tensors, which transformers has PyTorch put together."""


def from_pretrained(
    cls: Any,
    name_or_uri: str | os.PathLike[str],
    /,
    *model_args: Any,
    context: gpuio.BlockingContext | None = None,
    **kwargs: Any,
) -> Any:
    """Return what `cls.from_pretrained` returns, reading the weights with gpuio.

    The keywords, the choice of files, tied weights, renamed and converted keys, quantizers and the
    generation config are transformers' own. Tensors go straight to their devices, and with one
    device the reading begins before the model is built. Reading ahead takes a sixteenth of a GPU's
    free memory, within 128 MiB to 4 GiB. That is extra only for tensors that are cast or converted.

    Each weight is contiguous and has its own memory, even on the host, where transformers would map
    the file. So weights that only share a storage in a `.bin` file, and that the model does not
    tie, are separate. In such a file, values that are not tensors are passed over, and tensors in
    nested dicts get dotted names.

    Args:
        cls: A model's class, or an `Auto` class.
        name_or_uri: A name on the Hub, which is downloaded to its cache as usual, or a local
            folder. Or the URI of a folder on any transport, whose weights are read with no local
            copy. A model at `hf://` stays on one commit.
        model_args, kwargs: As for `cls.from_pretrained`.
        context: A blocking context, such as one with your `stores` or `token`. The default is one
            that the adapters share, which takes its options from the variables `GPUIO_<NAME>`.

    Raises:
        NotImplementedError: The model is at a URI, and needs a feature that takes local files.
        ValueError: A URI comes with `revision`. Write `hf://org/name@revision` instead.
        gpuio.FormatError: A file of weights is damaged.
        OSError: A file cannot be read. It is ESTALE if a file was replaced during the load.

    Example:
        <!-- not run: it needs a GPU and a bucket -->
        ```python
        model = from_pretrained(AutoModelForCausalLM, "s3://models/llama", device_map="cuda")
        ```
    """
    ctx = context_or_shared(context)
    with contextlib.ExitStack() as stack:
        mirror = None
        if is_uri(name_or_uri):
            mirror = stack.enter_context(FolderMirror(ctx, str(name_or_uri)))
        call = _PretrainedCall(ctx, mirror, kwargs)
        stack.callback(call.close)
        if feature := _feature_that_reads_files(kwargs):
            call.leave_to_transformers(feature)
            return cls.from_pretrained(name_or_uri, *model_args, **kwargs)
        if mirror:
            _fill_mirror(mirror, kwargs)
        stack.callback(_current_call.reset, _current_call.set(call))
        result = cls.from_pretrained(
            str(mirror.path) if mirror else name_or_uri, *model_args, **kwargs
        )
        if mirror:
            _restore_name(result[0] if isinstance(result, tuple) else result, mirror)
        return result


def _feature_that_reads_files(kwargs: Mapping[str, Any]) -> str | None:
    given = (f"{keyword}=" for keyword in _STOCK_KEYWORDS if kwargs.get(keyword) is not None)
    return next(given, "DeepSpeed ZeRO-3" if is_deepspeed_zero3_enabled() else None)


def _fill_mirror(mirror: FolderMirror, kwargs: Mapping[str, Any]) -> None:
    """Fetch what transformers parses, and refuse what it would take from the other files."""
    if kwargs.get("revision") not in (None, "main"):
        raise ValueError(
            f"{mirror.name}: revision= is for a name on the Hub. A URI has it in the form "
            "hf://org/name@revision"
        )
    subfolder, has_code = kwargs.get("subfolder") or "", kwargs.get("trust_remote_code")
    variant = f".{kwargs['variant']}" if kwargs.get("variant") else ""
    settings = ["config.json", "generation_config.json", "adapter_config.json"]
    weights = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
    weights += [f"pytorch_model{variant}.bin", f"pytorch_model.bin.index{variant}.json"]
    generate = "custom_generate/generate.py"
    for folder in {subfolder, ""} if has_code else {subfolder}:
        mirror.fill(folder, _CODE_AND_TEXT if has_code else settings, [*settings, *weights])
    if has_code and mirror.has(generate):
        raise _needs_local_files(mirror, generate)
    if transformers.utils.is_peft_available() and mirror.has("adapter_config.json", subfolder):
        raise _needs_local_files(mirror, "a PEFT adapter")


def _check_mirror_suffices(
    mirror: FolderMirror, files: list[str], config: Any, quantizer: Any
) -> None:
    if quantizer and quantizer.quantization_config.quant_method == "torchao":
        raise _needs_local_files(mirror, "torchao")
    # A few models have further files of weights, which a web server has not listed.
    for name in getattr(config, "extra_files", ()):
        if name not in map(os.path.basename, files) and mirror.has(name):
            raise _needs_local_files(mirror, name)


def _needs_local_files(mirror: FolderMirror, feature: str) -> Exception:
    return NotImplementedError(
        f"{mirror.name}: for {feature}, transformers must read the files by itself. Copy the model "
        "to a local folder"
    )


def _restore_name(model: torch.nn.Module, mirror: FolderMirror) -> None:
    """Put the URI wherever transformers has recorded the path of the mirror."""
    holders = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    for holder in [*holders, *(each.config for each in holders)]:
        if holder.name_or_path == str(mirror.path):
            holder.name_or_path = mirror.name


class _LazyTensor:
    """Stands in a state dict for a tensor. transformers reads one by indexing it with `...`."""

    def __init__(self, reader: TensorReader, name: str) -> None:
        self._reader, self._name = reader, name

    def __getitem__(self, key: Any) -> torch.Tensor:
        tensor = self._reader.take(self._name)
        return tensor if key is ... else tensor[key]

    def is_floating_point(self) -> bool:
        return bool(torch_dtype(self._reader.tensors[self._name]).is_floating_point)


class _PretrainedCall:
    """One call of `from_pretrained`. It has several checkpoints if the model loads others."""

    def __init__(
        self, ctx: gpuio.BlockingContext, mirror: FolderMirror | None, kwargs: Mapping[str, Any]
    ) -> None:
        self._ctx, self._mirror = ctx, mirror
        self._device_map = kwargs.get("device_map")
        self._readers: dict[tuple[str, ...], TensorReader] = {}
        """The reader of each checkpoint, by the paths that transformers has for its files."""
        self.is_loading = False

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def leave_to_transformers(self, feature: str) -> None:
        if self._mirror:
            raise _needs_local_files(self._mirror, feature)
        warnings.warn(
            f"For {feature}, transformers reads the weights by itself, without gpuio", stacklevel=3
        )

    def open(self, files: list[str], config: Any, quantizer: Any) -> TensorReader | None:
        """Read a checkpoint's headers, and start on its tensors if their device is known."""
        if any(_RANK_SHARD.fullmatch(os.path.basename(file)) for file in files):
            self.leave_to_transformers("a distributed checkpoint")
            return None
        if self._mirror:
            _check_mirror_suffices(self._mirror, files, config, quantizer)
        sources = list(map(self._mirror.source_of if self._mirror else os.fspath, files))
        try:
            reader = self._readers[tuple(files)] = TensorReader(self._ctx, sources, reserve=True)
        except gpuio.FormatError as error:
            if self._mirror or sources[0].endswith(".safetensors"):
                raise
            self.leave_to_transformers(f"a pickle that gpuio refuses ({error})")
            return None
        # "auto" must not see the weights' memory as used, and a quantizer may choose the device.
        device_map = check_and_set_device_map(self._device_map) or (not quantizer and {"": HOST})
        if isinstance(device_map, dict) and len(devices := set(device_map.values())) == 1:
            names = sorted(reader.tensors, key=core_model_loading.dot_natural_key)
            _schedule(reader, dict.fromkeys(names, readable_device(*devices)))
            reader.wait_until_begun()
        return reader

    def is_open(self, files: list[str] | None) -> bool:
        return tuple(files or ()) in self._readers

    def load(self, model: Any, files: list[str], config: Any, *args: Any, **kwargs: Any) -> Any:
        """Have transformers put the tensors of a checkpoint that is open into the model."""
        with contextlib.closing(self._readers.pop(tuple(files))) as reader:
            state_dict = None
            if "disk" in (config.device_map or {}).values():
                reader.close()
                self.leave_to_transformers("offloading to the disk")
            else:
                if not reader.is_reading_all:
                    _schedule(reader, _destinations(reader, model, config))
                state_dict = {name: _LazyTensor(reader, name) for name in reader.tensors}
            self.is_loading = state_dict is not None
            try:
                result = _stock_load(model, state_dict, files, config, *args, **kwargs)
            finally:
                self.is_loading = False
        reader.check_unchanged()
        return result


def _destinations(reader: TensorReader, model: Any, config: Any) -> dict[str, torch.device]:
    """Return the device of each tensor that the model will take, in the order of their taking.

    This only steers the reading ahead. transformers gets every tensor that it asks for, and moves
    it to its device.
    """
    rules, keys = config.weight_mapping or [], model.state_dict()
    renamings = [each for each in rules if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, core_model_loading.WeightConverter)]
    on_host = {pattern for each in converters if each.force_cpu for pattern in each.source_patterns}
    device_of = expand_device_map(config.device_map or {"": HOST}, list(keys))
    # transformers fills one parameter after another, and takes its sources pattern by pattern.
    groups: dict[str, dict[str | None, dict[str, torch.device]]] = {}
    for name in sorted(reader.tensors, key=core_model_loading.dot_natural_key):
        key, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, keys
        )
        if (device := device_of.get(key, device_of.get(name))) is not None:
            group = groups.setdefault(key, {}).setdefault(pattern, {})
            group[name] = HOST if pattern in on_host else readable_device(device)
    in_order = (group for patterns in groups.values() for group in patterns.values())
    return {name: device for group in in_order for name, device in group.items()}


def _schedule(reader: TensorReader, devices: Mapping[str, torch.device]) -> None:
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in set(devices.values()) - {HOST}]
    max_bytes = min([MAX_READ_AHEAD_BYTES, *(int(nbytes * READ_AHEAD_SHARE) for nbytes in free)])
    reader.schedule(devices, max(max_bytes, MIN_READ_AHEAD_BYTES))


_checked = functools.partial(checked_function, transformers)
_current_call = contextvars.ContextVar[_PretrainedCall | None]("current_call", default=None)
_DTYPE_PARAMETERS = (
    *("dtype", "checkpoint_files", "config", "sharded_metadata"),
    *("state_dict", "weights_only", "hf_quantizer"),
)
_stock_get_dtype = _checked(modeling_utils, "_get_dtype", _DTYPE_PARAMETERS)
_stock_load = _checked(
    transformers.PreTrainedModel,
    "_load_pretrained_model",
    ["model", "state_dict", "checkpoint_files", "load_config"],
)
_stock_spawn = _checked(core_model_loading, "spawn_materialize", ["thread_pool", "tensor"])
_stock_warm_up = _checked(modeling_utils, "caching_allocator_warmup", [])


@functools.wraps(_stock_get_dtype)
def _get_dtype(*args: Any, **kwargs: Any) -> Any:
    """This is the last step before the model is built, and the first that is given its files."""
    if not (call := _current_call.get()):
        return _stock_get_dtype(*args, **kwargs)
    given = dict(zip(_DTYPE_PARAMETERS, args, strict=False)) | kwargs
    files, config = given["checkpoint_files"], given["config"]
    reader = call.open(files, config, given.get("hf_quantizer")) if files else None
    if reader and config.dtype is None:
        # transformers would take the dtype from the first file, which may be a placeholder.
        tensors = reader.contents[0].tensors
        names = sorted(tensors) if os.fspath(files[0]).endswith(".safetensors") else tensors
        dtypes = dict.fromkeys(torch_dtype(tensors[name]) for name in names)
        given["state_dict"] = {str(d): torch.empty(0, dtype=d, device="meta") for d in dtypes}
    leading = [given.pop(name) for name in _DTYPE_PARAMETERS if name in given]
    return _stock_get_dtype(*leading, *args[len(_DTYPE_PARAMETERS) :], **given)


@functools.wraps(_stock_load)
def _load_pretrained_model(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    # The files of a PEFT adapter are not open, so transformers reads those by itself.
    if (call := _current_call.get()) and state_dict is None and call.is_open(checkpoint_files):
        return call.load(model, checkpoint_files, load_config, *args, **kwargs)
    return _stock_load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@functools.wraps(_stock_spawn)
def _spawn_materialize(thread_pool: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """gpuio reads ahead by itself. transformers' threads would only compete for the GIL."""
    thread_pool = None if isinstance(tensor, _LazyTensor) else thread_pool
    return _stock_spawn(thread_pool, tensor, *args, **kwargs)


@functools.wraps(_stock_warm_up)
def _warm_up(*args: Any, **kwargs: Any) -> None:
    """The original reserves the whole model's memory, of which the reads already have a part."""
    if not ((call := _current_call.get()) and call.is_loading):
        _stock_warm_up(*args, **kwargs)


core_model_loading.spawn_materialize = _spawn_materialize
modeling_utils._get_dtype = _get_dtype
modeling_utils.caching_allocator_warmup = _warm_up
transformers.PreTrainedModel._load_pretrained_model = staticmethod(_load_pretrained_model)
