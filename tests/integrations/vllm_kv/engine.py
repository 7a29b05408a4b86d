"""vLLM's own scheduler, KV cache and worker-side connectors, around a stand-in for the model.

The stand-in writes a number to each token's slot that depends on all that real KV depends on.
At each step it checks every slot that attention would read, so a wrong block fails the test.
"""

import copy
import functools
import itertools
import pickle
import time
import zlib
from unittest import mock

import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.cpu import kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCK_TOKENS, LAYERS = 16, 4


@functools.cache
def model_config(folder, **options):
    return configs.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, **options)


def config_for(folder, transfer, *, tp=1, pp=1, blocks=80, step_tokens=256, cache=(), **model):
    # That check asks for the compiler of vLLM's CPU kernels, and no kernel runs here.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        return configs.VllmConfig(
            model_config=model_config(folder, **model),
            cache_config=configs.CacheConfig(
                BLOCK_TOKENS, num_gpu_blocks_override=blocks, **dict(cache)
            ),
            parallel_config=configs.ParallelConfig(
                tensor_parallel_size=tp, pipeline_parallel_size=pp
            ),
            scheduler_config=configs.SchedulerConfig(
                max_num_batched_tokens=step_tokens,
                max_num_seqs=16,
                max_model_len=256,
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
            kv_transfer_config=configs.KVTransferConfig(**transfer),
        )


def layer_config(window):
    spec = AttentionSpec(BLOCK_TOKENS, num_kv_heads=2, head_size=32, dtype=torch.float32)
    if window:
        manager = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(window))
    else:
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return KVCacheLayerConfig(manager, spec)


class Engine:
    """`windows` has each layer's sliding window, or None where it attends to every token."""

    def __init__(self, config, windows=(None,) * LAYERS, layout="LBHNC"):
        self.windows = {f"model.layers.{n}.attn": window for n, window in enumerate(windows)}
        parallel, names = config.parallel_config, list(self.windows)
        each = len(names) // parallel.pipeline_parallel_size
        layers = [
            {name: layer_config(self.windows[name]) for name in names[first : first + each]}
            for first in range(0, len(names), each)
            for _ in range(parallel.tensor_parallel_size)
        ]
        layout = resolve_kv_cache_layout(config, [[layout]])
        groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
        plan, plans = kv_cache_planning.plan_kv_cache(
            config, layers, [1 << 30] * len(layers), groups
        )
        config.cache_config.num_gpu_blocks = plan.num_blocks
        block, hash_block = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        aligned = kv_cache_utils.resolve_cache_hit_alignment_tokens(plan, config, block, hash_block)
        for one in (plan, *plans):
            one.hash_block_size, one.cache_hit_alignment_tokens = hash_block, aligned
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_block, sha256)
        self.scheduler = Scheduler(config, plan, StructuredOutputManager(config), block, hash_block)
        self.aggregator = KVOutputAggregator(len(plans))
        self.plans, self.caches, self.workers = plans, [], []
        self.ids, self.weights = itertools.count(), "first"
        self.computed, self.images = {}, {}
        for rank, one in enumerate(plans):
            own = copy.copy(config)
            own.parallel_config = copy.copy(parallel)
            own.parallel_config.rank = rank
            connector = KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, one)
            self.caches.append(allocate_kv_cache(one, torch.device("cpu"), layout))
            with mock.patch.object(kv_connector, "get_kv_transfer_group", return_value=connector):
                self.workers.append(kv_connector.ActiveKVConnector(own, self.caches[-1]))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.kv_connector.shutdown()

    @property
    def store_workers(self):
        return [worker.kv_connector.connector_worker.worker for worker in self.workers]

    def add(self, prompt, max_tokens=1, **options):
        sampling = SamplingParams(max_tokens=max_tokens)
        name = str(next(self.ids))
        request = Request(name, list(prompt), sampling, None, block_hasher=self.hasher, **options)
        # vLLM has hashed the images, and the stand-in has no encoder to give them to.
        self.images[name] = [feature.identifier for feature in request.mm_features]
        request.mm_features, self.computed[name] = [], 0
        self.scheduler.add_request(request)
        return request

    def run(self, prompt, **options):
        """Serve a prompt with an empty GPU cache, and return how many tokens were not computed."""
        assert self.scheduler.reset_prefix_cache()
        for cache in self.caches:
            for tensor in cache.values():
                tensor.zero_()
        request = self.add(prompt, **options)
        self.drain()
        assert request.num_output_tokens == 1
        return len(prompt) - self.computed[request.request_id]

    def drain(self):
        deadline = time.monotonic() + 20
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the engine makes no progress"
            self.step()

    def step(self):
        scheduled = self.scheduler.schedule()
        counts, outputs = scheduled.num_scheduled_tokens, []
        requests = [self.scheduler.requests[name] for name in counts]
        for rank, worker in enumerate(self.workers):
            own = copy.copy(scheduled)
            own.kv_connector_metadata = pickle.loads(pickle.dumps(own.kv_connector_metadata))
            worker.pre_forward(own)
            for request in requests:
                self._forward(rank, request, counts[request.request_id])
            output = ModelRunnerOutput(
                list(counts),
                [[7] * (each.num_computed_tokens == each.num_tokens) for each in requests],
                kv_connector_output=worker.post_forward(own.finished_req_ids),
            )
            outputs.append(pickle.loads(pickle.dumps(output)))
        for name, count in counts.items():
            self.computed[name] += count
        self.scheduler.update_from_output(scheduled, self.aggregator.aggregate(outputs))
        if not counts:
            time.sleep(0.001)  # vLLM's engine does the same while it waits for transfers.

    def _forward(self, rank, request, count):
        lora = request.lora_request and request.lora_request.lora_path
        images = self.images[request.request_id]
        seed = zlib.crc32(repr((self.weights, rank, lora, request.cache_salt, images)).encode())
        end = request.num_computed_tokens
        sums = itertools.accumulate(
            request.all_token_ids[:end], lambda so_far, token: hash((so_far, token)), initial=seed
        )
        values = torch.tensor([each % (1 << 20) for each in sums][1:], dtype=torch.float32)
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in zip(self.plans[rank].kv_cache_groups, tables, strict=True):
            for name in group.layer_names:
                cache, start = self.caches[rank][name], end - count
                first = max(start - (self.windows[name] or end) + 1, 0)
                tokens = torch.arange(first, end)
                blocks, slots = torch.tensor(table)[tokens // BLOCK_TOKENS], tokens % BLOCK_TOKENS
                wanted = values[first:, None, None] + list(self.windows).index(name)
                cache[blocks[-count:], :, slots[-count:]] = wanted[-count:]
                assert (cache[blocks, :, slots] == wanted).all(), f"wrong KV in {name}"
