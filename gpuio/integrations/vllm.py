"""vLLM's `--load-format gpuio`. vLLM finds `register` by the entry point `vllm.general_plugins`.

The loader is vLLM's default one with another way to read the files. So it chooses the same files,
and each model gets the same tensors in the same order, but on the GPU. Under tensor parallelism
each rank reads whole tensors. The experts of other ranks are skipped where vLLM's filter is on. A
torchao checkpoint is refused. With a release that lacks a part which the loader needs, choosing the
loader raises `UnavailableError`. Its context takes its options from the variables `GPUIO_<NAME>`.

The tests use the official wheel of vLLM 0.36 on a CPU. They find the loader by its entry point and
its command line, fill vLLM's own Llama, and compare with the default loader. **No live engine has
run it**: not serving, not vLLM on a GPU, and not several ranks. The reading ahead is the code that
`from_pretrained` uses, which has run on a GPU.
"""

import contextlib
import copy
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader import register_model_loader, weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import gpuio
from gpuio.integrations._folder_mirror import FolderMirror, is_uri
from gpuio.integrations._internals import unsupported
from gpuio.integrations._tensor_reader import HOST, TensorReader, readable_device

__all__ = ["GpuioModelLoader", "register"]

DEFAULT_BUFFER_BYTES = 2 << 30
_OWN_KEYS = ("uri", "uri_for", "buffer_bytes", "device")
_VLLM_KEYS = ("enable_weights_track",)
_OVERRIDDEN = ("get_all_weights", "_get_weights_iterator")
_INHERITED = ("_prepare_weights", "_encoder_only_lm_prefixes", "local_expert_ids")
_NAMES_ON_THE_WEB = (
    *(f"{stem}.safetensors" for stem in ("model", "consolidated")),
    *(f"{stem}.safetensors.index.json" for stem in ("model", "consolidated")),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def register() -> None:
    """Add the load format "gpuio". vLLM calls this by itself, wherever gpuio is installed."""
    register_model_loader("gpuio")(GpuioModelLoader)


class GpuioModelLoader(DefaultModelLoader):
    """Takes these keys in `--model-loader-extra-config`, besides `enable_weights_track`.

    - `uri`: the folder of the weights, on any transport. The default is the model's own. vLLM
      refuses a bucket as the model for an outside loader, so the model supplies only the rest.
      vLLM logs its arguments, so keep secrets out of this.
    - `uri_for`: the model whose weights those are. The default is the first that is loaded, so
      that a draft model, or a reload from another path, does not get them.
    - `buffer_bytes`: the most GPU memory for tensors that are read ahead. The default is 2 GiB. A
      larger tensor goes through the host.
    - `device`: where those tensors are. The default is the model's device. Give "cpu" for a model
      whose `load_weights` keeps them all until its end.
    """

    def __init__(self, load_config: Any) -> None:
        self._options = options = load_config.model_loader_extra_config
        _check_options(options)
        stock_config = copy.copy(load_config)
        stock_config.load_format = "auto"
        stock_config.model_loader_extra_config = {k: options[k] for k in _VLLM_KEYS if k in options}
        super().__init__(stock_config)
        # If vLLM did not call the overriding methods, it would load the model's own weights.
        missing = [name for name in _OVERRIDDEN if not hasattr(DefaultModelLoader, name)]
        if missing := missing or [name for name in _INHERITED if not hasattr(self, name)]:
            raise unsupported(vllm, f"its default loader has no {missing[0]}")
        self._device = HOST

    def download_model(self, model_config: Any) -> None:
        if not self._uri_of(model_config.model):
            super().download_model(model_config)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        on_gpu = (weight.device for weight in model.parameters() if weight.is_cuda)
        self._device = readable_device(self._options.get("device") or next(on_gpu, HOST))
        yield from super().get_all_weights(model_config, model)

    def _uri_of(self, model: str) -> str | None:
        """Return the folder that replaces a model's own, if there is one."""
        if "uri" in self._options and self._options.setdefault("uri_for", model) == model:
            return str(self._options["uri"])
        return model if is_uri(model) else None

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise NotImplementedError("--load-format gpuio cannot load a torchao checkpoint")
        if not self.counter_before_loading_weights:
            self.counter_before_loading_weights: float = time.perf_counter()
        # The context is closed at the end, before vLLM measures how much memory is free.
        with gpuio.Context() as ctx, contextlib.ExitStack() as stack:
            if is_uri(uri := self._uri_of(source.model_or_path)):
                mirror = stack.enter_context(FolderMirror(ctx, str(uri)))
                mirror.fill(source.subfolder or "", [], _NAMES_ON_THE_WEB)
                files = list(map(mirror.source_of, self._files_of(source, str(mirror.path))))
            else:
                files = self._files_of(source, uri or source.model_or_path)
                if self.load_config.release_weight_page_cache:
                    weight_utils.record_checkpoint_files(files)
            reader = stack.enter_context(contextlib.closing(TensorReader(ctx, files)))
            names = self._names_in_order(source, files, reader)
            limit = self._options.get("buffer_bytes", DEFAULT_BUFFER_BYTES)
            fits = {name: reader.tensors[name].nbytes <= limit for name in names}
            reader.schedule({name: self._device if fits[name] else HOST for name in names}, limit)
            for name in names:
                yield source.prefix + name, reader.take(name)
            reader.check_unchanged()

    def _files_of(self, source: Any, model: str) -> list[str]:
        folder, files, is_safetensors, index = self._prepare_weights(
            model,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if is_safetensors and (prefixes := self._encoder_only_lm_prefixes):
            files = weight_utils.filter_mm_encoder_only_safetensors_files(
                files, folder, index, prefixes, weights_mapper=self._encoder_only_weights_mapper
            )
        return sorted(files, key=_natural_order)

    def _names_in_order(self, source: Any, files: list[str], reader: TensorReader) -> list[str]:
        """Return the names of the tensors that this rank needs."""
        # Every vLLM process imports this module, and older releases lack that one.
        from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

        names: dict[str, None] = {}
        for file, contents in zip(files, reader.contents, strict=True):
            is_sorted = file.partition("?")[0].endswith(".safetensors")
            names |= dict.fromkeys(sorted(contents.tensors) if is_sorted else contents.tensors)
        is_unused = source.is_unused_weight or (lambda _: False)
        local = [name for name in names if not should_skip_weight(name, self.local_expert_ids)]
        return [name for name in local if not is_unused(name)] or local


def _check_options(options: Any) -> None:
    where = "--model-loader-extra-config for gpuio"
    if not isinstance(options, dict):
        raise ValueError(f"{where} must be a dict, not {type(options).__name__}")
    if unknown := options.keys() - {*_OWN_KEYS, *_VLLM_KEYS}:
        known = ", ".join(_OWN_KEYS + _VLLM_KEYS)
        raise ValueError(f"{where} has no key {min(unknown)!r}. Its keys are {known}")
    if type(nbytes := options.get("buffer_bytes", 1)) is not int or nbytes < 1:
        raise ValueError(f"{where}: buffer_bytes must be a positive integer, not {nbytes!r}")
    uri = options.get("uri")
    if "uri" in options and not (is_uri(uri) or (isinstance(uri, str) and os.path.isdir(uri))):
        shown = repr(gpuio.masked(uri)) if isinstance(uri, str) else type(uri).__name__
        raise ValueError(f"{where}: uri must be a URI or a local folder, not {shown}")


def _natural_order(path: str) -> list[int | str]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", path)]
