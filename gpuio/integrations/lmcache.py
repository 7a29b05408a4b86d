"""An L2 adapter for LMCache, on a block store. LMCache loads it as an adapter of type `plugin`.

LMCache's objects may have any size, and a store has one size of block. So an object is stored as
several blocks, and counts as present only if all of them are. Each block's key has every field of
LMCache's key, the object's size and dtypes, and the block's place in the object.
"""

import bisect
import collections
import functools
import itertools
import logging
import math
import operator
import threading
import urllib.parse
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import AdapterUsage, L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

import gpuio
from gpuio.integrations._key_batches import batches_of

__all__ = ["GpuioL2Adapter"]

DEFAULT_BLOCK_BYTES = 256 << 10
_FORMAT = "lmcache/1"
_PARAMETERS = ("tiers", "namespace", "block_bytes")
_KEY_STEM = b"(%a, %a, %a, %a, %a, "
_KEY_FIELDS = "model_name", "kv_rank", "object_group_id", "cache_salt", "chunk_hash"
_key_fields = operator.attrgetter(*(f"identity.{name}" for name in _KEY_FIELDS))
_log = logging.getLogger("gpuio")

T = TypeVar("T")
_Task: TypeAlias = Generator[gpuio.Request[Any], None, T]
"""A generator that yields each request that it must wait for, and returns its result."""


class GpuioL2Adapter(L2AdapterInterface):
    """An L2 adapter for LMCache, on a block store. It was tested with LMCache 0.5.7.post1.

    You do not make one. Give LMCache an adapter with `"type": "plugin"`,
    `"module_path": "gpuio.integrations.lmcache"` and `"class_name": "GpuioL2Adapter"`.

    | Key of `adapter_params` | Default | Meaning |
    |---|---|---|
    | `tiers` | | Each tier's source and capacity, the fastest first. All models share them |
    | `namespace` | `""` | Any text. Adapters with different namespaces share no objects |
    | `block_bytes` | 262144 | The size of the blocks that an object is cut into, from 4096 on |

    An object's last block takes a whole block's room. If your objects have one size, give that as
    `block_bytes`, which makes the index smaller.

    **Keys** hold every field of LMCache's key, which are the chunk's hash, the model's name, the
    rank, the object group and `cache_salt`. They also hold the object's size and dtypes. LMCache
    tells an adapter nothing else. So change `namespace` when a model's weights change under the
    same name. LMCache's connector for vLLM hashes images but not the LoRA adapter, so give each
    LoRA adapter's requests their own `cache_salt`.

    **A lookup** locks its objects against eviction until LMCache unlocks them. **A failed load**
    finishes, and its bitmap lacks only the objects that were missing or corrupt.

    The store evicts by itself, so leave out LMCache's `eviction` settings. Quotas for each salt, L2
    cache events and the listing of keys are not supported. Nor is a `serde` whose output varies in
    size, because an object is found only at the size that it was stored with. After a restart, a
    model's objects can be deleted once LMCache has looked up or stored one of them.
    """

    def __init__(self, parameters: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        super().__init__()
        _check_parameters(parameters)
        self._tiers = parameters["tiers"]
        self._block_bytes = parameters.get("block_bytes", DEFAULT_BLOCK_BYTES)
        self._ctx = gpuio.Context(blocking=True, device="cpu")
        try:
            self._store = self._ctx.block_store(
                self._tiers,
                self._block_bytes,
                namespace=f"{_FORMAT}/{parameters.get('namespace', '')}",
            )
        except BaseException:
            self._ctx.close()
            raise
        self._stores, self._lookups, self._loads = map(_L2Tasks, ("store", "lookup", "load"))
        # A lookup and a delete come without objects, so they use the last layout of the group.
        self._layouts: dict[tuple[str, int], _ObjectLayout] = {}
        # For each locked object, the keys of the blocks that each of its locks holds.
        self._locks: dict[ObjectKey, list[list[bytes]]] = collections.defaultdict(list)
        self._locks_mutex = threading.Lock()

    def get_store_event_fd(self) -> int:
        return self._stores.fileno()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fileno()

    def get_load_event_fd(self) -> int:
        return self._loads.fileno()

    def submit_store_task(self, keys: list[ObjectKey], objects: list[Any]) -> int:
        return self._stores.submit(self._put(keys, objects), L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: Mapping[int, Any]
    ) -> int:
        return self._lookups.submit(self._lock(keys, group_layout_descs), Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        for key in keys:
            with self._locks_mutex:
                if key not in self._locks:
                    continue
                blocks = self._locks[key].pop()
                if not self._locks[key]:
                    del self._locks[key]
            self._store.release(blocks)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[Any]) -> int:
        return self._loads.submit(self._get(keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.pop(task_id)

    def submit_touch(self, keys: list[ObjectKey]) -> None:
        # A match stops at a miss, so each object has its own. The first is to be evicted last.
        for key in reversed(keys):
            self._store.match(self._block_keys(key))

    def delete(self, keys: list[ObjectKey]) -> None:
        for key in keys:
            self._store.remove(self._block_keys(key))

    def get_memory_tags(self) -> MemoryTags:
        schemes = {urllib.parse.urlsplit(str(tier)).scheme for tier in self._tiers}
        is_local = schemes <= {"", "file", "nvme", "mem"}
        residency = MemoryResidency.LOCAL if is_local else MemoryResidency.REMOTE
        return MemoryTags(MemorySegment.STORAGE, residency)

    def get_usage(self) -> AdapterUsage:
        tiers = self._store.stats().values()
        capacity = sum(tier["capacity_blocks"] for tier in tiers) * self._block_bytes
        return AdapterUsage(sum(tier["bytes"] for tier in tiers), capacity)

    def report_status(self) -> dict[str, Any]:
        return {"is_healthy": True, "type": "gpuio", "tiers": self._store.stats()}

    def close(self) -> None:
        for queue in (self._stores, self._lookups, self._loads):
            queue.close()
        try:
            self._store.close()
        finally:
            self._ctx.close()

    def _put(self, keys: list[ObjectKey], objects: list[Any]) -> _Task[L2StoreResult]:
        blocks, buffers, _ = self._split(keys, objects)
        stored = 0
        for each in batches_of(blocks):
            yield (put := self._store.put(blocks[each], buffers[each], wait=False))
            stored += put.result()
        nbytes = sum(map(len, buffers)) * stored // max(len(blocks), 1)
        return L2StoreResult(True, nbytes)

    def _get(self, keys: list[ObjectKey], objects: list[Any]) -> _Task[Bitmap]:
        blocks, buffers, ends = self._split(keys, objects)
        loaded = Bitmap(len(keys), len(keys))
        for each in batches_of(blocks):
            get = self._store.get(blocks[each], buffers[each], skip_misses=True, wait=False)
            yield get
            if get.result() < len(blocks[each]):
                for place, is_restored in enumerate(get.restored, each.start):
                    if not is_restored:
                        loaded.clear(bisect.bisect_right(ends, place))
        return loaded

    def _lock(self, keys: list[ObjectKey], descriptions: Mapping[int, Any]) -> _Task[Bitmap]:
        for model, group in {(key.model_name, key.object_group_id) for key in keys}:
            if group in descriptions and descriptions[group].shapes:
                layout = _described_layout(descriptions[group], self._block_bytes)
                self._layouts.setdefault((model, group), layout)
        blocks = [self._block_keys(key) for key in keys]
        every = list(itertools.chain.from_iterable(blocks))
        flags: list[bool] = []
        for each in batches_of(every):
            yield (hold := self._store.hold(every[each], wait=False))
            flags += hold.result()
        held, found = iter(flags), Bitmap(len(keys))
        for index, (key, own) in enumerate(zip(keys, blocks, strict=True)):
            present = list(itertools.compress(own, list(itertools.islice(held, len(own)))))
            if own and len(present) == len(own):
                found.set(index)
                with self._locks_mutex:
                    self._locks[key].append(own)
            elif present:
                self._store.release(present)
        return found

    def _block_keys(self, key: ObjectKey) -> list[bytes]:
        """Return the keys of an object's blocks, or none if the object's layout is not known."""
        layout = self._layouts.get((key.model_name, key.object_group_id))
        return list(
            map((_KEY_STEM % _key_fields(key)).__add__, layout.key_suffixes if layout else ())
        )

    def _split(
        self, keys: list[ObjectKey], objects: list[Any]
    ) -> tuple[list[bytes], list[memoryview], list[int]]:
        """Return each block's key and memory, and the place at which each object's blocks end."""
        blocks: list[bytes] = []
        buffers: list[memoryview] = []
        ends: list[int] = []
        last_kind = None
        for fields, each in zip(map(_key_fields, keys), objects, strict=True):
            memory, metadata = memoryview(each.byte_array), each.metadata
            dtypes = metadata.dtypes or [metadata.dtype]
            if (kind := (fields[0], fields[2], memory.nbytes, dtypes)) != last_kind:
                layout = _layout_of(memory.nbytes, tuple(dtypes), self._block_bytes)
                self._layouts[kind[:2]], last_kind = layout, kind
            blocks += map((_KEY_STEM % fields).__add__, layout.key_suffixes)
            buffers += map(memory.cast("B").__getitem__, layout.parts)
            ends.append(len(blocks))
        return blocks, buffers, ends


class _ObjectLayout(NamedTuple):
    """How the objects of one size and one list of dtypes are cut into blocks."""

    parts: list[slice]
    key_suffixes: list[bytes]
    """How the key of each block ends."""


@functools.lru_cache(256)
def _layout_of(nbytes: int, dtypes: tuple[Any, ...], block_bytes: int) -> _ObjectLayout:
    parts = [slice(start, start + block_bytes) for start in range(0, nbytes, block_bytes)]
    suffixes = [b"%d, %a)%d" % (nbytes, str(list(dtypes)), n) for n in range(len(parts))]
    return _ObjectLayout(parts, suffixes)


def _described_layout(description: Any, block_bytes: int) -> _ObjectLayout:
    """Return the layout of the objects that LMCache allocates for a `MemoryLayoutDesc`."""
    pairs = zip(description.shapes, description.dtypes, strict=True)
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs)
    return _layout_of(nbytes, tuple(description.dtypes), block_bytes)


class _L2Tasks:
    """Runs one kind of task, keeps the results, and signals each on an event fd.

    A task has no thread. It runs in the call that submits it until it yields a request, and goes on
    in that request's done callback.
    """

    def __init__(self, kind: str) -> None:
        self._kind, self._ids = kind, itertools.count()
        self._notifier = create_event_notifier()
        self._results: dict[int, Any] = {}
        self._running_count = 0
        self._has_ended = threading.Condition()

    def fileno(self) -> int:
        return int(self._notifier.fileno())

    def submit(self, task: _Task[Any], failure: Any) -> int:
        """Start a task and return its id. Its result is `failure` if it raises."""
        with self._has_ended:
            task_id = next(self._ids)
            self._running_count += 1
        self._resume(task_id, task, failure)
        return task_id

    def pop(self, task_id: int) -> Any:
        return self._results.pop(task_id, None)

    def pop_all(self) -> dict[int, Any]:
        return {task_id: self._results.pop(task_id) for task_id in list(self._results)}

    def close(self) -> None:
        with self._has_ended:
            self._has_ended.wait_for(lambda: not self._running_count)
            self._notifier.close()

    def _resume(self, task_id: int, task: _Task[Any], failure: Any) -> None:
        try:
            request = next(task)
        except StopIteration as end:
            self._finish(task_id, end.value)
        except Exception:
            _log.exception("A %s for LMCache failed", self._kind)
            self._finish(task_id, failure)
        except BaseException:  # After Ctrl-C, `close` must not wait for this task.
            self._finish(task_id, failure)
            raise
        else:
            request.add_done_callback(lambda _: self._resume(task_id, task, failure))

    def _finish(self, task_id: int, result: Any) -> None:
        with self._has_ended:
            self._results[task_id] = result
            self._running_count -= 1
            self._has_ended.notify_all()
            self._notifier.notify()


def _check_parameters(parameters: Mapping[str, Any]) -> None:
    if unknown := sorted(set(parameters) - set(_PARAMETERS)):
        raise ValueError(f"adapter_params has {unknown}, but takes only {', '.join(_PARAMETERS)}")
    if not isinstance(parameters.get("tiers"), Mapping):
        raise ValueError('adapter_params needs "tiers", such as {"/nvme/kv": "2TiB"}')
    size = parameters.get("block_bytes", DEFAULT_BLOCK_BYTES)
    if type(size) is not int or size < 4096:
        raise ValueError(f"block_bytes must be an integer of at least 4096, not {size!r}")
