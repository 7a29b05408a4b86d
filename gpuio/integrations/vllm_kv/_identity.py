"""Describes what a block's bytes depend on, beyond vLLM's hash of its tokens.

vLLM's hashes name weights by their paths, which is enough while an engine runs. A store outlasts
the engine, and files may be replaced meanwhile. So their sizes and times count too.
"""

import hashlib
import json
import logging
import os
import weakref
from pathlib import Path
from typing import Any

import vllm

import gpuio

LISTING_TIMEOUT_S = 30.0
_CACHE_OPTIONS = (
    *("kv_cache_dtype_skip_layers", "sliding_window_cache_dtype", "mamba_cache_dtype"),
    *("mamba_ssm_cache_dtype", "use_replayssm", "replayssm_buffer_len"),
)
_ATTENTION_OPTIONS = "backend", "backend_per_kind", "indexer_kv_dtype", "use_non_causal"
"""These can change what a block's bytes mean and leave its size, which is all that a store sees."""
_log = logging.getLogger("gpuio")

Files = list[tuple[str, int, int]]
"""The name, the size and the time of each file."""


class AdapterSalts:
    """Gives each request a salt for its keys, which stands for the files of its LoRA adapter."""

    def __init__(self) -> None:
        self._by_adapter: dict[tuple[int, str], bytes] = {}
        # vLLM may store a request's blocks after it has finished, for as long as it has the object.
        self._requests = weakref.WeakValueDictionary[str, Any]()
        self._by_request = weakref.WeakKeyDictionary[Any, bytes]()

    def add(self, request: Any) -> None:
        salt = b""
        if lora := request.lora_request:
            # vLLM goes on using the files that it has loaded, unless it is told to load them again.
            key = lora.lora_int_id, lora.lora_path
            if key not in self._by_adapter or lora.load_inplace:
                files = _local_files(os.path.expanduser(lora.lora_path))
                self._by_adapter[key] = hashlib.sha256(repr(files).encode()).digest()
            salt = self._by_adapter[key]
        self._requests[request.request_id], self._by_request[request] = request, salt

    def of(self, request_id: str) -> bytes:
        request = self._requests.get(request_id)
        return b"" if request is None else self._by_request[request]


def describe_model(config: Any) -> str:
    """Describe the models, their local files, and the options that change their KV cache."""
    return json.dumps(
        [
            vllm.__version__,
            [getattr(config.cache_config, name) for name in _CACHE_OPTIONS],
            [getattr(config.attention_config, name) for name in _ATTENTION_OPTIONS],
            [_describe_weights(model) for model in _models_of(config)],
            config.load_config.load_format == "dummy",
            config.load_config.model_loader_extra_config,
            config.parallel_config.cp_kv_cache_interleave_size,
        ],
        sort_keys=True,
        default=str,
    )


def weight_uris(config: Any) -> list[str]:
    """Return where the weights are of those models that are loaded from a URI."""
    names = [model.model_weights or model.model for model in _models_of(config)]
    return [name for name in names if "://" in name]


def describe_uri(uri: str, has_namespace: bool) -> Files:
    """List the weights at a URI. If they cannot be listed, the result is empty."""
    try:
        with gpuio.Context(blocking=True, device="cpu") as ctx:
            entries = ctx.scandir(uri, timeout=LISTING_TIMEOUT_S)
        if files := sorted(each[:3] for each in entries if not each.is_dir):
            return files
        cause = "it has no files"
    except (OSError, ValueError, gpuio.Error) as error:
        cause = str(error)
    if not has_namespace:
        _log.warning(
            "The weights at %s cannot be listed (%s), so their KV blocks will not be used after a "
            'restart. To use them, set "namespace" to the version of the weights.',
            *(uri, cause),
        )
    return []


def _models_of(config: Any) -> list[Any]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [model for model in (config.model_config, draft) if model]


def _describe_weights(model: Any) -> list[Any]:
    files = [_local_files(each) for each in (model.model, model.model_weights) if each]
    commit = getattr(model.hf_config, "_commit_hash", None)
    names = [model.model, model.model_weights, model.revision, commit]
    numbers = [model.dtype, model.quantization, model.quantization_config]
    return [*names, files, *numbers, model.hf_config.to_dict()]


def _local_files(name: str) -> Files:
    """Describe a file, or each file in a folder. Any other name has none."""
    paths = Path(name).iterdir() if os.path.isdir(name) else [Path(name)]
    found = [(each.name, each.stat()) for each in paths if os.path.isfile(each)]
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)
