"""An open block store: its tiers' lifetime, and the operation behind each call."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuio._base.errors import ClosedError, with_source_name
from gpuio._base.options import parse_size
from gpuio._base.source import SourceLike
from gpuio._core import Core, CoroutineFunction, Operation, Outcome, Resource
from gpuio._runtime.signals import DeferSignals
from gpuio.blocks import _stats
from gpuio.blocks._block_memory import BlockMemory, plan_buffers, plan_rows
from gpuio.blocks._contents import StoreContents
from gpuio.blocks._folder_tier import FolderTier
from gpuio.blocks._format import DIGEST, PROBATION, BlockFormat, Digests, Flags, as_records
from gpuio.blocks._get import Get, GetByLayer
from gpuio.blocks._lease import Everything
from gpuio.blocks._object_tier import ObjectTier
from gpuio.blocks._put import Put
from gpuio.blocks._region_tier import RegionTier
from gpuio.blocks._requests import GetOp, PutOp
from gpuio.blocks._tier import Tier, TierSettings
from gpuio.device import HOST
from gpuio.transports import Capability

SLOTS_PER_TURN = 2048
_FILE_FOR_EACH_BLOCK = {Capability.REPLACE, Capability.SCAN, Capability.REMOVE}


class TieredStore(Resource):
    """What is behind a `BlockStore`, which documents the calls. `options` are an `Operation`'s."""

    def __init__(
        self,
        core: Core,
        tiers: Mapping[SourceLike, int | str],
        layers: Any,
        namespace: str,
        is_private: bool,
        options: Mapping[str, Any],
    ) -> None:
        """Check the arguments, and begin to open the tiers."""
        if not isinstance(tiers, Mapping):
            raise TypeError('tiers is a dict of sources and capacities, as in {"/kv": "1TiB"}')
        if not tiers:
            raise ValueError("a block store needs at least one tier")
        super().__init__(core, core.resolve(next(iter(tiers)))[0])
        op = self.new_operation("open", **options)
        with self._naming_errors():
            if not isinstance(namespace, str):
                raise TypeError(f"namespace is text, not {type(namespace).__name__}")
            self._layers = _as_layers(layers)
            self.format = BlockFormat(namespace, self._layers or _as_size(layers))
            first_row = self._layers and plan_rows(op, True, self.format, self._layers, [0], 1)
        op.sync_points = ()
        gpus = sorted(set(first_row.devices.tolist()) - {HOST}) if first_row else []
        settings = TierSettings(core, self.operations, self.format, gpus, is_private)
        self._tiers = [_make_tier(settings, *each) for each in tiers.items()]
        if len({each.source.key for each in self._tiers}) < len(self._tiers):
            raise ValueError(f"{self.source.text}: two tiers have the same source")
        self._contents = StoreContents(self.format, self._tiers)
        self._holds: dict[bytes, collections.deque[tuple[Tier, bytes]]] = {}
        """By digest, the tier and the slot that each `hold` has pinned."""
        self._begun: list[Tier] = []
        """The tiers that need to be closed."""
        self._is_open = False
        self.opening = core.launch(op, self._open, first_row if gpus else None)

    # The calls

    def put(self, keys: Iterable[Any], rows: Any, options: Mapping[str, Any]) -> Outcome:
        op = PutOp(self.core, self.source.text, options)
        digests, memory = self._plan(op, keys, rows)
        return self.core.launch(op, lambda _: Put(op, self._contents, digests, memory).run())

    def get(
        self,
        keys: Iterable[Any],
        rows: Any,
        by_layer: bool,
        skip_misses: bool,
        options: Mapping[str, Any],
    ) -> Outcome:
        op = GetOp(self.core, "get", self.source.text, options)
        digests, memory = self._plan(op, keys, rows)
        op.restored, op.layer_count = np.zeros(len(digests), np.bool_), self.format.layer_count
        kind = GetByLayer if by_layer and op.layer_count > 1 else Get
        work = kind(op, self._contents, digests, memory, skip_misses)
        return self.core.launch(op, lambda _: work.run())

    def match(self, keys: Iterable[Any], options: Mapping[str, Any]) -> Outcome:
        return self._launch("match", self._match, keys, options)

    def contains(self, keys: Iterable[Any], options: Mapping[str, Any]) -> Outcome:
        return self._launch("contains", self._contains, keys, options)

    def hold(self, keys: Iterable[Any], options: Mapping[str, Any]) -> Outcome:
        return self._launch("hold", self._hold, keys, options)

    def remove(self, keys: Iterable[Any], options: Mapping[str, Any]) -> Outcome:
        return self._launch("forget", self._remove, keys, options)

    def clear(self, options: Mapping[str, Any]) -> Outcome:
        return self._launch("clear", self._clear, (), options)

    def release(self, keys: Iterable[Any]) -> None:
        digests = self._digests_of(keys).tolist()
        with DeferSignals(), self.core.lock:
            for digest in reversed(digests):
                if pins := self._holds.get(digest):
                    tier, slot = pins.popleft()
                    tier.index.unpin(slot)
                    if not pins:
                        del self._holds[digest]

    def stats(self) -> dict[str, _stats.TierStats]:
        with DeferSignals(), self.core.lock:
            is_open = self._is_open
            return _stats.add_up((t.name, t.stats() if is_open else t.counts) for t in self._tiers)

    def _launch(
        self,
        verb: str,
        function: CoroutineFunction,
        keys: Iterable[Any],
        options: Mapping[str, Any],
    ) -> Outcome:
        self._check_open()
        return self.core.launch(
            self.new_operation(verb, **options), function, self._digests_of(keys)
        )

    def _plan(self, op: Operation, keys: Iterable[Any], rows: Any) -> tuple[Digests, BlockMemory]:
        self._check_open()
        digests, is_put = self._digests_of(keys), op.verb == "put"
        with self._naming_errors():
            if isinstance(keys, set | frozenset):
                raise TypeError("keys is a set, which has no order to pair them with the rows by")
            if self._layers:
                memory = plan_rows(op, is_put, self.format, self._layers, rows, len(digests))
            else:
                memory = plan_buffers(op, is_put, self.format, rows, len(digests))
        op.inflight = self.operations
        return digests, memory

    def _digests_of(self, keys: Iterable[Any]) -> Digests:
        try:
            return np.frombuffer(self.format.digests_of(keys), DIGEST)
        except (TypeError, ValueError) as error:
            raise with_source_name(self.source.text, error) from None

    def _check_open(self) -> None:
        if self.core.is_inherited:
            raise ClosedError(f"{self.source.text} was opened before the fork: open it again")
        if self.closed or not self._is_open:
            why = "closed" if self.closed else "not open yet: await it, or use `async with`"
            raise ClosedError(f"{self.source.text}: the block store is {why}")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise with_source_name(self.source.text, error) from None

    # Lookups

    async def _match(self, op: Operation, digests: Digests) -> int:
        op.raise_if_stopped()
        await self._contents.refresh(op)
        packed, found = digests.tobytes(), np.zeros(len(digests), np.bool_)
        for tier in self._tiers:
            found |= np.frombuffer(tier.touch(packed), np.bool_)
        if found.all():
            return len(digests)
        if not (pending := self._contents.pending):
            return int(found.argmin())
        absent = np.flatnonzero(~found)
        missing = (int(place) for place in absent if digests[place].tobytes() not in pending)
        return next(missing, len(digests))

    async def _contains(self, op: Operation, digests: Digests) -> list[bool]:
        op.raise_if_stopped()
        await self._contents.refresh(op)
        found: Flags = self._contents.are_stored(digests)
        if pending := self._contents.pending:
            found |= np.fromiter(map(pending.__contains__, digests.tolist()), np.bool_, len(found))
        flags: list[bool] = found.tolist()
        return flags

    async def _hold(self, op: Operation, digests: Digests) -> list[bool]:
        await self._contents.refresh(op)
        op.raise_if_stopped()
        is_held = np.zeros(len(digests), np.bool_)
        for tier in self._tiers:
            slots = tier.find(digests.tobytes())
            is_new = (slots >= 0) & ~is_held
            is_held |= is_new
            tier.index.pin(slots[is_new].tobytes())
            packed_slots = slots[is_new].view("V4").tolist()
            for digest, slot in zip(digests[is_new].tolist(), packed_slots, strict=True):
                self._holds.setdefault(digest, collections.deque()).append((tier, slot))
        flags: list[bool] = is_held.tolist()
        return flags

    # Removals

    async def _remove(self, op: Operation, digests: Digests) -> None:
        op.raise_if_stopped()
        contents, packed = self._contents, digests.tobytes()
        removed = dict.fromkeys(digests.tolist())
        contents.note_removal(removed, list(filter(contents.pending.__contains__, removed)))
        forgotten = [tier.forget_digests(packed) for tier in self._tiers]
        for tier, blocks in zip(self._tiers, forgotten, strict=True):
            op.source = tier.name
            await tier.remove(op, packed, blocks)

    async def _clear(self, op: Operation, _: Digests) -> None:
        op.raise_if_stopped()
        self._contents.note_removal(Everything(), list(self._contents.pending))
        for tier in reversed(self._tiers):  # A get could otherwise promote a block to a clear tier.
            await tier.refresh_all(op)
            for first in range(0, tier.index.slot_count, SLOTS_PER_TURN):
                last = min(first + SLOTS_PER_TURN, tier.index.slot_count)
                slots = np.arange(first, last, dtype=np.int32)
                records = as_records(tier.index.records(slots.tobytes()))
                await self._remove(op, records["digest"][records["state"] >= PROBATION])
                if not tier.index.block_count:
                    break
                await op.next_turn()

    # Opening and closing

    async def _open(self, op: Operation, first_row: BlockMemory | None) -> None:
        self._register()
        try:
            for tier in self._tiers:
                op.source = tier.name
                op.raise_if_stopped()
                self._begun.append(tier)
                await tier.open(op)
            if first_row:  # This loads the kernel, which the first get should not wait for.
                await first_row.crcs(op)
            op.raise_if_stopped()
        except Exception:
            self._on_open_failed()
            await self._close_tiers(op, ())
            raise
        op.source, self._is_open = self.source.text, True
        _stats.tiers_of(self.core).open.update(self._tiers)

    def _on_closing(self) -> None:
        for tier in self._begun:
            tier.on_closing()

    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        counted = _stats.tiers_of(self.core)
        for tier in self._tiers if self._is_open else ():
            counted.open.discard(tier)
            counted.closed[tier.name].update(tier.counts)
        self._is_open, self._layers = False, []
        self._holds.clear()
        if failure and any(self.operations):  # A tier's close is about to wait for a stuck user.
            self.core.complete(op, None, failure)
        await self._close_tiers(op, list(self.operations))
        if failure:
            raise failure

    async def _close_tiers(self, op: Operation, users: Iterable[Operation]) -> None:
        async with contextlib.AsyncExitStack() as closing:  # Each closes even if another fails.
            while self._begun:
                closing.push_async_callback(self._begun.pop().close, op, list(users))


def _as_layers(given: Any) -> list[Any]:
    """Return the arrays, or none if a size was given in their place."""
    if isinstance(given, int | str | np.integer):
        return []
    if not isinstance(given, list | tuple):
        raise TypeError(f"layers is a list of arrays, or a size, not {type(given).__name__}")
    if not given:
        raise ValueError("layers is empty")
    return list(given)


def _as_size(given: Any) -> int | str:
    return given if isinstance(given, str) else int(given)


def _make_tier(settings: TierSettings, given: SourceLike, capacity: int | str) -> Tier:
    source, transport = settings.core.resolve(given)
    try:
        nbytes = parse_size(capacity)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source.text}: bad capacity: {error}") from None
    capabilities = transport.capabilities
    if transport.fixed_size and Capability.DURABLE not in capabilities:
        return RegionTier(settings, source, transport, nbytes)
    if not transport.fixed_size and transport.local_path(source):
        return FolderTier(settings, source, transport, nbytes)
    if not transport.fixed_size and capabilities >= _FILE_FOR_EACH_BLOCK:
        return ObjectTier(settings, source, transport, nbytes)
    raise ValueError(f"{source.text}: a tier is a region, or a folder that can be written to")
