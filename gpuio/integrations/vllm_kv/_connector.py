"""The connector that vLLM is given, its options, and the stores' namespace."""

import copy
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.v1.kv_offload import base

from gpuio.integrations.vllm_kv._manager import LookupManager
from gpuio.integrations.vllm_kv._messages import SchedulerMessage, WorkerMessage, fields_of
from gpuio.integrations.vllm_kv._worker import StoreWorker

_FORMAT = "vllm/1"
_CACHE_OPTIONS = (
    *("kv_cache_dtype_skip_layers", "sliding_window_cache_dtype", "mamba_cache_dtype"),
    *("mamba_ssm_cache_dtype", "use_replayssm", "replayssm_buffer_len"),
)
_ATTENTION_OPTIONS = "backend", "backend_per_kind", "indexer_kv_dtype", "use_non_causal"
"""These can change what a block's bytes mean and leave its size, which is all that a store sees."""
_log = logging.getLogger("gpuio")


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """vLLM's offloading connector, with lookups added to its messages.

    It keeps the name of vLLM's class, because vLLM tells by that name that a connector only
    offloads. It takes these keys in `kv_connector_extra_config`, besides vLLM's own.

    - `tiers`: each tier's source and capacity, the fastest first, as for `Context.block_store`.
      Each worker gets those capacities.
    - `namespace`: any text. Engines with different namespaces get none of each other's blocks.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(_with_spec(vllm_config), role, kv_cache_config)
        # vLLM takes the ids of bad blocks only if there is one group. Otherwise all are bad.
        self._reports_blocks = len(kv_cache_config.kv_cache_groups) == 1
        policy = vllm_config.kv_transfer_config.kv_load_failure_policy
        if self.connector_scheduler is not None and policy != "recompute":
            _log.warning(
                "A corrupt or lost KV block will fail its request. To compute it again instead, "
                'add "kv_load_failure_policy": "recompute" to --kv-transfer-config.'
            )

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().build_prom_metrics(_with_spec(vllm_config), *arguments, **keywords)

    def build_connector_meta(self, scheduler_output: Any) -> SchedulerMessage:
        manager: LookupManager = self.scheduler.manager
        return manager.message_with(super().build_connector_meta(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        if message := connector_output.kv_connector_worker_meta:
            self.scheduler.manager.add_answers(message.answers)
        super().update_connector_output(connector_output)

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        # This step's gets must have their blocks before those are released.
        super().start_load_kv(forward_context, **keywords)
        worker, message = self.connector_worker.worker, self._get_connector_metadata()
        worker.begin_lookups(message.lookups)
        worker.end_lookups(message.ended_lookups)
        worker.mark_used(message.used_prefixes)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if self._reports_blocks:
            results.failed_recving = set()  # That would discard the request's good blocks too.
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        rows: set[int] = self.connector_worker.worker.take_bad_rows()
        return rows if self._reports_blocks else set()

    def build_connector_worker_meta(self) -> WorkerMessage | None:
        jobs = super().build_connector_worker_meta()
        answers = self.connector_worker.worker.take_answers()
        if jobs is None and not answers:
            return None
        return WorkerMessage(**(fields_of(jobs) if jobs else {}), answers=answers)


class GpuioOffloadingSpec(base.OffloadingSpec):
    """Makes the manager and the worker. Only `OffloadingConnector` of this package can use it."""

    extra_config_keys = base.OffloadingSpec.extra_config_keys | {"tiers", "namespace", "_model"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if "_model" not in self.extra_config:
            raise ValueError(
                f'In place of spec_name, set "kv_connector_module_path": "{__package__}"'
            )
        if not isinstance(self.extra_config.get("tiers"), Mapping):
            raise ValueError(
                'kv_connector_extra_config needs "tiers", such as {"/nvme/kv": "2TiB"}'
            )
        if self.blocks_per_chunk != 1:
            raise ValueError(
                "gpuio stores each KV block by itself: remove block_size and blocks_per_chunk "
                "from kv_connector_extra_config"
            )

    def get_manager(self) -> LookupManager:
        return LookupManager(self.config.parallel.world_size)

    def get_worker(self, kv_caches: Any) -> StoreWorker:
        config, parallel = self.config, self.config.parallel
        identity = {
            "namespace": self.extra_config.get("namespace", ""),
            "model": self.extra_config["_model"],
            "cache": [config.model.dtype, config.kv_cache_layout, config.cache.tokens_per_hash],
            "groups": [[group.tokens_per_block, group.layer_names] for group in config.groups],
            "parallel": [parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size],
            "rank": parallel.rank % parallel.world_size,
        }
        namespace = f"{_FORMAT}/{json.dumps(identity, sort_keys=True)}"
        return StoreWorker(kv_caches, config.groups, self.extra_config["tiers"], namespace)


def _with_spec(vllm_config: Any) -> Any:
    """Return a copy of vLLM's configuration that names the spec, and describes the model to it."""
    config = copy.copy(vllm_config)
    config.kv_transfer_config = transfer = copy.copy(config.kv_transfer_config)
    transfer.kv_connector_extra_config = {
        **transfer.kv_connector_extra_config,
        "spec_name": GpuioOffloadingSpec.__name__,
        "spec_module_path": __package__,
        "_model": _describe_model(config),
    }
    return config


def _describe_model(config: Any) -> str:
    """Return what a block's contents depend on, beyond vLLM's hash of its tokens."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return json.dumps(
        [
            vllm.__version__,
            [getattr(config.cache_config, name) for name in _CACHE_OPTIONS],
            [getattr(config.attention_config, name) for name in _ATTENTION_OPTIONS],
            [_describe_weights(model) for model in (config.model_config, draft) if model],
            config.load_config.load_format == "dummy",
            config.load_config.model_loader_extra_config,
            config.parallel_config.cp_kv_cache_interleave_size,
        ],
        sort_keys=True,
        default=str,
    )


def _describe_weights(model: Any) -> list[Any]:
    # Local files have no revision, and may be replaced.
    files = [_describe_files(Path(each)) for each in (model.model, model.model_weights) if each]
    commit = getattr(model.hf_config, "_commit_hash", None)
    names = [model.model, model.model_weights, model.revision, commit]
    numbers = [model.dtype, model.quantization, model.quantization_config]
    return [*names, files, *numbers, model.hf_config.to_dict()]


def _describe_files(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and time of a file, or of each file in a folder."""
    paths = path.iterdir() if os.path.isdir(path) else [path]
    found = [(each.name, each.stat()) for each in paths if os.path.isfile(each)]
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)
