"""The checksums of a save describe exactly the bytes that it writes.

What the host must checksum is checksummed in the save's own copy, after the capture. Any other
bytes are checksummed in their tensor, both before and after they are copied. If the two differ, the
application has changed the tensor before `captured` was done. The step then holds some of the later
values, the copy decides the checksum, and the log has a warning. If there is no copy, as for what
exceeds `capture_bytes`, the save fails with `RuntimeError`, because no load would accept its file.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuio._core import Checksums, Operation, WaitingFor, terms_of
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._checksums import (
    PIECES_PER_ITEM,
    in_messages,
    name_at,
    pieces_of,
)
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import TransferTarget
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST, Crc32Pieces, Pages, uses_crc32_kernel
from gpuio.formats import Column, checksums, safetensors
from gpuio.transports import Transfer

RANGES_PER_SPAN = 8
"""Checksumming each range by itself would keep the event loop too busy to feed the bus."""

_CHANGED = "{} changed before it was captured: wait for `captured` before changing a tensor"


class _Noted(NamedTuple):
    """Some pieces on one device, and their terms as they were before the copy."""

    device: int
    sections: Column
    pieces: Crc32Pieces
    terms: Checksums


class ChecksumSpan:
    """Neighbouring captured ranges, for all of which a kernel runs once before and once after."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.uncopied_bytes = end - start
        self.noted: list[_Noted] | None = None
        self.noter: Operation | None = None
        """The capture that is computing `noted` now."""
        self.is_checked = self.has_changed = False


class SaveChecksums:
    """Adds up the checksums of a safetensors file, whose header has a placeholder for them."""

    def __init__(self, parent: CompositeOp, layout: CheckpointLayout) -> None:
        self._parent, self._layout = parent, layout
        self._header, self._ends = layout.framing, layout.starts[1:]
        self.header_bytes = layout.framing.size
        self._sums: Checksums = np.zeros(self._ends.size, np.uint32)
        self._has_warned = False

    async def write_tensors(
        self, op: Operation, file: TransferTarget, transfers: Sequence[Transfer]
    ) -> None:
        """Run transfers straight from the tensors to the file."""
        keep = [each.keep for each in transfers]
        noted = [await self._note(op, each.device, pieces_of(each), keep) for each in transfers]
        await file.transfer(op, transfers)
        if change := await self._add_unless_changed(op, noted, keep):
            raise RuntimeError(f"{self._parent.source}: {change}")

    async def before_capture(
        self, op: Operation, span: ChecksumSpan, transfers: Sequence[Transfer]
    ) -> list[tuple[int, PieceTable]]:
        """Wait until a range of the span may be copied. Return what `add_from_segment` needs."""
        with op.waiting(WaitingFor.OPERATIONS):
            while span.noter:
                op.raise_if_stopped()
                await op.watch(span.noter)
        if span.noted is None:
            span.noter = op
            try:
                span.noted = await self._note_span(op, span)
            finally:
                span.noter = None
                op.wake_watchers()
        return [(each.device, pieces_of(each)) for each in transfers]

    async def after_capture(self, op: Operation, span: ChecksumSpan, nbytes: int) -> int:
        """Count a range as copied. Return how many bytes no longer depend on the tensors."""
        span.uncopied_bytes -= nbytes
        if span.uncopied_bytes:
            return 0
        noted, span.noted = span.noted or [], None
        change = await self._add_unless_changed(op, noted, self._layout.table.keep)
        if change and not self._has_warned:
            self._has_warned = True
            op.core.log.add(logging.WARNING, "%r: %s", self._parent.source, change)
        span.is_checked, span.has_changed = True, bool(change)
        return span.end - span.start

    async def add_from_segment(
        self,
        op: Operation,
        span: ChecksumSpan,
        copied: list[tuple[int, PieceTable]],
        start: int,
        segment: Pages,
    ) -> None:
        """Add what no kernel has, from a segment that holds the file from `start` on."""
        for device, (offsets, _, sizes) in copied:
            if span.has_changed or not uses_crc32_kernel(device):
                table = np.stack((offsets + start, offsets + segment.address, sizes))
                self._add(await self._note(op, HOST, table, segment))

    async def write_header(self, op: Operation, file: TransferTarget) -> None:
        """Write the header, once every tensor's bytes have been added."""
        header, sections = self._header, checksums.SectionChecksums(self._ends, self._sums)
        fill_in = functools.partial(checksums.fill_in, header.data, sections)
        await self._parent.compute(op, fill_in, header.size >> 10)
        await file.transfer(op, [Transfer(True, HOST, header, header.size, 0, header.ctypes.data)])

    async def _note_span(self, op: Operation, span: ChecksumSpan) -> list[_Noted]:
        def by_gpu() -> list[tuple[int, PieceTable]]:
            devices, table = self._layout.direct_pieces(span.start, span.end)
            gpus = filter(uses_crc32_kernel, np.unique(devices).tolist())
            return [(gpu, table[:, devices == gpu]) for gpu in gpus]

        first, last = self._ends.searchsorted((span.start, span.end)).tolist()
        tables = await self._parent.compute(op, by_gpu, (last - first) // PIECES_PER_ITEM)
        return [await self._note(op, *each, self._layout.table.keep) for each in tables]

    async def _note(self, op: Operation, device: int, table: PieceTable, keep: object) -> _Noted:
        place = functools.partial(in_messages, table, self._ends)
        sections, pieces = await self._parent.compute(op, place, table.shape[1] // PIECES_PER_ITEM)
        return _Noted(device, sections, pieces, await terms_of(op, device, pieces, keep))

    async def _add_unless_changed(self, op: Operation, noted: list[_Noted], keep: object) -> str:
        """Checksum the pieces again. If any differs, add none of them, and describe the change."""
        for device, sections, pieces, before in noted:
            if (differs := await terms_of(op, device, pieces, keep) != before).any():
                return await self._describe(op, sections.item(differs.argmax()))
        for each in noted:
            self._add(each)
        return ""

    def _add(self, noted: _Noted) -> None:
        self._sums[noted.sections] ^= noted.terms  # No two of the pieces are of one section.

    async def _describe(self, op: Operation, section: int) -> str:
        def name() -> str:
            header = safetensors.parse(self._header.tobytes(), self._ends.item(-1))
            return name_at(header.tensors, self._ends.item(section - 1))

        return _CHANGED.format(await self._parent.offload(op, name))
