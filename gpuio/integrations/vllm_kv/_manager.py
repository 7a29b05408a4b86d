"""The scheduler's side: it turns vLLM's questions about single keys into lookups on the workers.

The first time that vLLM asks about a key for a request, the answer is RETRY. The keys of that step
go to the workers as one lookup, and the request is scheduled once they have all answered. The
workers hold the blocks that they found until the request has loaded them, or runs without.
"""

import collections
import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable
from typing import Any

from vllm.v1.kv_offload import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from gpuio.integrations._key_batches import batches_of
from gpuio.integrations.vllm_kv._identity import AdapterSalts
from gpuio.integrations.vllm_kv._messages import BlockKeys, SchedulerMessage, fields_of


@dataclasses.dataclass
class _RequestLookups:
    results: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    """The `LookupResult` of each key that vLLM has asked about."""
    ids: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _OpenLookup:
    request: _RequestLookups
    keys: list[bytes]
    answers: list[bytes] = dataclasses.field(default_factory=list)


class LookupManager(base.OffloadingManager):
    def __init__(self, workers: int) -> None:
        self._workers, self._ids = workers, itertools.count()
        self._requests: dict[str, _RequestLookups] = collections.defaultdict(_RequestLookups)
        self._unsent: dict[str, list[bytes]] = collections.defaultdict(list)
        self._open: dict[int, _OpenLookup] = {}
        self._ended: list[int] = []
        self._used: list[list[bytes]] = []
        self._unfinished: set[str] = set()
        self._salt = b""
        self.adapter_salts = AdapterSalts()

    def message_with(self, jobs: Any) -> SchedulerMessage:
        """Return vLLM's message to the workers, with what has happened since the last one."""
        lookups = {}
        for request_id, keys in self._unsent.items():
            for batch in batches_of(keys):
                request, lookup_id = self._requests[request_id], next(self._ids)
                request.ids.append(lookup_id)
                self._open[lookup_id] = _OpenLookup(request, keys[batch])
                lookups[lookup_id] = self._salted(keys[batch], request_id)
        self._unsent.clear()
        ended, used, self._ended, self._used = self._ended, self._used, [], []
        return SchedulerMessage(
            **fields_of(jobs), lookups=lookups, ended_lookups=ended, used_prefixes=used
        )

    def add_answers(self, answers: Iterable[tuple[int, bytes]]) -> None:
        for lookup_id, answer in answers:
            if (lookup := self._open.get(lookup_id)) is None:
                continue  # Its request has ended.
            lookup.answers.append(answer)
            if len(lookup.answers) == self._workers:
                del self._open[lookup_id]
                for key, *found in zip(lookup.keys, *lookup.answers, strict=True):
                    result = base.LookupResult.HIT if all(found) else base.LookupResult.MISS
                    lookup.request.results[key] = result

    def on_new_request(self, req_context: Any) -> Any:
        self._unfinished.add(req_context.req_id)
        return base.RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        results = self._requests[req_context.req_id].results
        if key not in results:
            results[key] = base.LookupResult.RETRY
            self._unsent[req_context.req_id].append(key)
        return results[key]

    def commit_hits(self, keys: Collection[bytes], req_context: Any) -> Any:
        return dict.fromkeys(keys, CacheHitSource.EXTERNAL_UNSPECIFIED) or None

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> BlockKeys:
        return BlockKeys(self._salted(keys, req_context.req_id))

    def prepare_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: Any, drain: bool = False
    ) -> Any:
        # Each worker's store makes its own room, and moves nothing for a key that it has.
        salted = BlockKeys(self._salted(keys, req_context.req_id))
        return base.PrepareStoreOutput(list(keys), salted, evicted_keys=[])

    def on_step_end(self, context: Any) -> Any:
        for transfer in context.transfers:
            if transfer.trigger is None:  # Only a store has a trigger.
                self._end_lookups(transfer.req_context.req_id)
            elif transfer.req_context.req_id not in self._unfinished:
                self._mark_used(transfer.req_context)
        return base.StepResult(pending=bool(self._used))

    def on_schedule_end(self, context: Any) -> bool:
        # These requests have been admitted, so any load of theirs has begun by the step's end.
        for request_id in (*context.new_req_ids, *context.preempted_req_ids):
            self._end_lookups(request_id)
        return False

    def on_request_finished(self, req_context: Any) -> None:
        self._unfinished.discard(req_context.req_id)
        self._end_lookups(req_context.req_id)
        self._mark_used(req_context)

    def reset_cache(self) -> None:
        """Change every key, as vLLM resets its caches when the weights have changed.

        Emptying the stores would be wrong. Another engine, or this one after a restart, has the
        first weights, and would then find blocks that were computed with the new ones.
        """
        self._salt = os.urandom(16)
        for request_id in list(self._requests):
            self._end_lookups(request_id)

    def _salted(self, keys: Iterable[bytes], request_id: str) -> list[bytes]:
        salt = self._salt + self.adapter_salts.of(request_id)
        return [salt + key for key in keys]

    def _mark_used(self, req_context: Any) -> None:
        """vLLM stores a prefix piece by piece, which would leave its head to be evicted first."""
        groups = collections.defaultdict(list)
        for key in req_context.get_prefix_keys(None):
            groups[base.get_offload_group_idx(key)].append(key)
        for keys in groups.values():
            salted = self._salted(keys, req_context.req_id)
            self._used += [salted[batch] for batch in reversed(batches_of(salted))]

    def _end_lookups(self, request_id: str) -> None:
        self._unsent.pop(request_id, None)
        if request := self._requests.pop(request_id, None):
            self._ended += request.ids
            for lookup_id in request.ids:
                self._open.pop(lookup_id, None)
