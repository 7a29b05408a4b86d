"""The connector that vLLM is given, its options, and the stores' namespace."""

import copy
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.platforms import current_platform
from vllm.v1.kv_offload import base

from gpuio.integrations.vllm_kv._identity import describe_model, describe_uri, weight_uris
from gpuio.integrations.vllm_kv._manager import LookupManager
from gpuio.integrations.vllm_kv._messages import SchedulerMessage, WorkerMessage, fields_of
from gpuio.integrations.vllm_kv._worker import StoreWorker

_FORMAT = "vllm/1"
_log = logging.getLogger("gpuio")


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """vLLM's offloading connector, on a block store. It was tested with vLLM 0.36.0.

    You do not make one. Give vLLM `"kv_connector": "OffloadingConnector"` and
    `"kv_connector_module_path": "gpuio.integrations.vllm_kv"`. The class keeps the name of vLLM's
    own, because vLLM tells by that name that a connector only offloads.

    | Key of `kv_connector_extra_config` | Meaning |
    |---|---|
    | `tiers` | Each tier's source and capacity, the fastest first. Each worker gets them in full |
    | `namespace` | Any text. Engines with different namespaces share no blocks |
    | `offload_prompt_only`, `access_mode`, `sync_load_budget_bytes` | As in vLLM's own connector |
    | `block_size`, `blocks_per_chunk`, `canonical_layout` | Refused: a block is stored as it is |

    Each worker has a store for its part of the cache, so name no region that exists already. The
    scheduler asks the workers for a request's blocks in the messages that vLLM sends with each
    step, which delays the request by a step or two. A block is a hit if every worker has it, and
    is not evicted until it has been loaded. Spills have background priority and loads have normal
    priority. Either becomes urgent when the engine has to wait for it. No KV events are published.

    **Keys** are vLLM's whole block hashes, which cover the tokens, images, `cache_salt`, and a LoRA
    adapter's name and path. The sizes and times of a local adapter's files are added. An adapter
    from a hub is known only by its name, so change `namespace` when you publish a new one. vLLM's
    default hash is the same in every run. With `xxhash`, set `PYTHONHASHSEED` to get hits after a
    restart.

    **An engine gets hits only from one with the same**:

    - model and draft model: name, revision, configuration, dtype, quantization, loader options,
      and the sizes and times of the files, whether those are local or at a URI;
    - dtypes and layout of the cache, named attention backend, kind of GPU, and version of vLLM;
    - parallel sizes and rank.

    If gpuio cannot list the weights at a URI, blocks outlast a restart only if you give a
    `namespace`, which you must then change with the weights. vLLM resets the connector when it
    sleeps or pauses for new weights. That changes every key until the engine ends, so blocks from
    updated weights never reach an engine that has the first ones.

    **A failed load**, as of a corrupt block, is reported to vLLM as finished, with its bad blocks.
    With `"kv_load_failure_policy": "recompute"`, vLLM computes from the first of those on. With its
    default policy the request fails. For a hybrid model the whole load counts as bad. With
    `sync_load_budget_bytes`, vLLM cannot recover from a failed load, and stops the engine.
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

    def on_new_request(self, request: Any) -> None:
        self.scheduler.manager.adapter_salts.add(request)
        super().on_new_request(request)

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
        model, given_namespace = self.extra_config["_model"], self.extra_config.get("namespace", "")
        identity = {
            "namespace": given_namespace,
            "model": model["description"],
            "cache": [config.model.dtype, config.kv_cache_layout, config.cache.tokens_per_hash],
            "groups": [[group.tokens_per_block, group.layer_names] for group in config.groups],
            "parallel": [parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size],
            "rank": parallel.rank % parallel.world_size,
        }
        if weights := [describe_uri(uri, bool(given_namespace)) for uri in model["uris"]]:
            identity["weights"] = weights
        # Blocks of unknown weights must not outlast the engine. The salt goes into the keys, since
        # each new namespace would leave another subfolder on the disk.
        salt = b"" if given_namespace or all(weights) else os.urandom(16)
        if not current_platform.is_cpu():  # vLLM chooses the attention backend by the GPU.
            identity["gpu"] = current_platform.get_device_name()
        namespace = f"{_FORMAT}/{json.dumps(identity, sort_keys=True)}"
        return StoreWorker(kv_caches, config.groups, self.extra_config["tiers"], namespace, salt)


def _with_spec(vllm_config: Any) -> Any:
    """Return a copy of vLLM's configuration that names the spec, and describes the model to it."""
    config = copy.copy(vllm_config)
    config.kv_transfer_config = transfer = copy.copy(config.kv_transfer_config)
    transfer.kv_connector_extra_config = {
        **transfer.kv_connector_extra_config,
        "spec_name": GpuioOffloadingSpec.__name__,
        "spec_module_path": __package__,
        "_model": {"description": describe_model(config), "uris": weight_uris(config)},
    }
    return config
