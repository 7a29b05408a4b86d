"""A worker's side: it runs vLLM's loads and stores, and the scheduler's lookups, on its store."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from vllm.v1.kv_offload import base

import gpuio
from gpuio.integrations._key_batches import batches_of
from gpuio.integrations._shared_context import retrieved
from gpuio.integrations.vllm_kv._messages import BlockKeys

_log = logging.getLogger("gpuio")


@dataclasses.dataclass
class _TransferJob:
    requests: list[Any]
    rows: Any
    is_load: bool
    started: float
    ended: float = 0.0


class StoreWorker(base.OffloadingWorker):
    """vLLM lays the KV cache groups of a hybrid model over the same tensors, and a block belongs to
    one group at a time. So one store, whose block is a row of every tensor, serves all groups."""

    def __init__(
        self, kv_caches: Any, groups: Any, tiers: Mapping[str, Any], namespace: str, salt: bytes
    ) -> None:
        """`salt` is put before every key."""
        self._salt = salt
        self._layers = [each.tensor for each in kv_caches.tensors]
        self._group_refs = kv_caches.group_data_refs
        # A pipeline stage may have no layer of some group.
        pairs = zip(groups, self._group_refs, strict=True)
        self._absent_groups = {group.group_id for group, refs in pairs if not refs}
        self._jobs: dict[int, _TransferJob] = {}
        self._lookups: dict[int, tuple[list[bytes], Any]] = {}
        self._unanswered: set[int] = set()
        self._bad_rows: set[int] = set()
        self._ctx = gpuio.Context(blocking=True)
        try:
            self.store = self._ctx.block_store(tiers, self._layers, namespace=namespace)
        except BaseException:
            self._ctx.close()
            raise

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: BlockKeys) -> bool:
        return self._start(job_id, self.store.put, dst_spec, device_ptrs, is_load=False)

    def submit_load(
        self, job_id: int, src_spec: BlockKeys, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        # vLLM's whole step waits for an expedited load, but only one request waits for another.
        get = functools.partial(self.store.get, priority="urgent" if expedited else "normal")
        return self._start(job_id, get, src_spec, device_ptrs, is_load=True)

    def get_finished(self) -> list[Any]:
        done = [
            job_id
            for job_id, job in self._jobs.items()
            if all(each.done() for each in job.requests)
        ]
        return [self._result_of(job_id, self._jobs.pop(job_id)) for job_id in done]

    def wait(self, job_ids: set[int]) -> None:
        for request in self._hurry(job_ids):
            request.exception()

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """Wait until vLLM may overwrite these jobs' blocks. A put need not have reached a disk."""
        for request in self._hurry(job_ids):
            (request.captured if isinstance(request, gpuio.Putting) else request).exception()

    def shutdown(self) -> None:
        try:
            self.store.close()
        finally:
            self._ctx.close()

    def take_bad_rows(self) -> set[int]:
        """Return the rows that were not restored, of the failed loads that have been reported."""
        rows, self._bad_rows = self._bad_rows, set()
        return rows

    def begin_lookups(self, lookups: Mapping[int, list[bytes]]) -> None:
        for lookup_id, given in lookups.items():
            keys = self._salted(given)
            self._lookups[lookup_id] = keys, retrieved(self.store.hold(keys, wait=False))
            self._unanswered.add(lookup_id)

    def take_answers(self) -> list[tuple[int, bytes]]:
        done = [each for each in self._unanswered if self._lookups[each][1].done()]
        self._unanswered.difference_update(done)
        return [(each, self._answer(*self._lookups[each])) for each in done]

    def end_lookups(self, lookup_ids: list[int]) -> None:
        for lookup_id in lookup_ids:
            self._unanswered.discard(lookup_id)
            keys, hold = self._lookups.pop(lookup_id)
            hold.add_done_callback(functools.partial(self._release, keys))

    def mark_used(self, prefixes: list[list[bytes]]) -> None:
        for keys in prefixes:
            retrieved(self.store.match(self._salted(keys), wait=False))

    def _salted(self, keys: list[bytes]) -> list[bytes]:
        return [self._salt + key for key in keys] if self._salt else keys

    def _answer(self, keys: list[bytes], hold: Any) -> bytes:
        """Return a byte for each key: 1 if this worker has its block, or has no part in it."""
        found = _found(keys, hold)
        if not self._absent_groups:
            return found
        groups = map(base.get_offload_group_idx, keys)
        return bytes(hit or n in self._absent_groups for hit, n in zip(found, groups, strict=True))

    def _release(self, keys: list[bytes], hold: Any) -> None:
        self.store.release(list(itertools.compress(keys, _found(keys, hold))))

    def _start(
        self, job_id: int, call: Callable[..., Any], spec: BlockKeys, pointers: Any, is_load: bool
    ) -> bool:
        keys, rows = self._blocks_of(self._salted(spec.keys), pointers)
        self._jobs[job_id] = job = _TransferJob([], rows, is_load, time.perf_counter())
        for batch in batches_of(keys):
            job.requests.append(request := retrieved(call(keys[batch], rows[batch], wait=False)))
            request.add_done_callback(lambda _: setattr(job, "ended", time.perf_counter()))
        return True

    def _blocks_of(self, keys: list[bytes], pointers: Any) -> tuple[list[bytes], Any]:
        """Return the keys and the rows of a job's blocks, from the addresses that vLLM gives."""
        own_keys, rows, first_key, first_pointer = [], [np.empty(0, np.int64)], 0, 0
        for count, refs in zip(pointers.group_block_counts, self._group_refs, strict=True):
            if refs:
                layer = self._layers[refs[0].tensor_idx]
                addresses = pointers.ptrs[first_pointer : first_pointer + count].astype(np.int64)
                rows.append((addresses - layer.data_ptr()) // layer.stride(0))
                own_keys += keys[first_key : first_key + count]
            first_key += count
            first_pointer += count * len(refs)
        return own_keys, np.concatenate(rows)

    def _hurry(self, job_ids: set[int]) -> list[Any]:
        """Return the jobs' requests, which are now urgent since the engine is about to wait."""
        requests = [
            each for job in job_ids & self._jobs.keys() for each in self._jobs[job].requests
        ]
        for request in requests:
            request.promote("urgent")
        return requests

    def _result_of(self, job_id: int, job: _TransferJob) -> Any:
        if job.is_load:
            for batch, get in zip(batches_of(job.rows), job.requests, strict=True):
                restored = 0 if get.exception() else get.result()
                self._bad_rows.update(job.rows[batch][restored:].tolist())
        if errors := [error for each in job.requests if (error := each.exception())]:
            _log.warning("vLLM's KV transfer %d failed: %s", job_id, errors[0])
            # Only a stalled request may still touch its rows.
            is_fatal = any(isinstance(error, gpuio.StalledError) for error in errors)
            return base.TransferResult(job_id, False, fatal=is_fatal)
        moved = sum(each.result() for each in job.requests)
        if job.is_load and moved < len(job.rows):
            return base.TransferResult(job_id, False)
        seconds = (job.ended or time.perf_counter()) - job.started
        return base.TransferResult(job_id, True, moved * self.store.block_bytes, seconds)


def _found(keys: list[bytes], hold: Any) -> bytes:
    """Return a byte for each key of a finished lookup. One that failed found nothing."""
    return bytes(len(keys) if hold.exception() else hold.result())
