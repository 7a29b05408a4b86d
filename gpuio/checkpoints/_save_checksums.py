"""The checksums of a save, which describe exactly the bytes that it writes.

A segment is the save's own, so what the host must checksum is checksummed there, after the capture.
Any other bytes are checksummed in their tensor, both before and after they are copied. If the two
differ, the application has changed the tensor too early. A segment then still tells what was
copied. Without one the save fails, because no load would accept its file.
"""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from gpuio._core import Operation
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._checksums import Checksums, in_messages, name_at, pieces_of, terms_of
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import TransferTarget
from gpuio.checkpoints._strides import PieceTable
from gpuio.device import HOST, uses_crc32_kernel
from gpuio.formats import checksums, safetensors
from gpuio.transports import Transfer

_CHANGED = "{} changed before it was captured: wait for `captured` before changing a tensor"


class SaveChecksums:
    """Adds up the checksums of a safetensors file, whose header has a placeholder for them."""

    def __init__(self, parent: CompositeOp, layout: CheckpointLayout) -> None:
        self._parent, self._header, self._ends = parent, layout.frame, layout.starts[1:]
        self.header_bytes = layout.frame.size
        self._sums: Checksums = np.zeros(self._ends.size, np.uint32)
        self._has_warned = False

    async def write_tensors(
        self, op: Operation, file: TransferTarget, transfers: Sequence[Transfer]
    ) -> None:
        """Run transfers straight from the tensors to the file."""
        if changed := await self._copy_and_add(op, file, transfers, transfers, 0):
            raise RuntimeError(f"{self._parent.source}: {await self._describe(op, changed[0][1])}")

    async def capture(
        self, op: Operation, segment: TransferTarget, transfers: Sequence[Transfer], start: int
    ) -> list[PieceTable]:
        """Run transfers to a segment that holds the file from `start` on.

        Return the pieces that are left for `add_from_segment`.
        """
        by_kernel = [each for each in transfers if uses_crc32_kernel(each.device)]
        left = [pieces_of(each) for each in transfers if not uses_crc32_kernel(each.device)]
        changed = await self._copy_and_add(op, segment, transfers, by_kernel, start)
        if changed and not self._has_warned:
            self._has_warned = True
            text = await self._describe(op, changed[0][1])
            op.core.log.add(logging.WARNING, "%r: %s", self._parent.source, text)
        return left + [table for table, _ in changed]

    async def add_from_segment(
        self, op: Operation, tables: list[PieceTable], start: int, address: int, keep: object
    ) -> None:
        """Add what `capture` has left, from the segment at this address."""
        for offsets, _, sizes in tables:
            in_file = np.stack((offsets + start, offsets + address, sizes))
            sections, pieces = in_messages(in_file, self._ends)
            terms = await terms_of(op, HOST, pieces, keep)
            self._sums[sections] ^= terms

    async def write_header(self, op: Operation, file: TransferTarget) -> None:
        """Write the header, once every tensor's bytes have been added."""
        header, sections = self._header, checksums.SectionChecksums(self._ends, self._sums)
        fill_in = functools.partial(checksums.fill_in, header.data, sections)
        await self._parent.compute(op, fill_in, header.size >> 10)
        await file.transfer(op, [Transfer(True, HOST, header, header.size, 0, header.ctypes.data)])

    async def _copy_and_add(
        self,
        op: Operation,
        to: TransferTarget,
        transfers: Sequence[Transfer],
        to_add: Sequence[Transfer],
        start: int,
    ) -> list[tuple[PieceTable, int]]:
        """Run the transfers, and add the bytes of some of them, whose offsets count from `start`.

        Leave out each whose bytes have changed meanwhile. Return its pieces, and such a section.
        """
        noted, changed = [], []
        for transfer in to_add:
            table = pieces_of(transfer)
            sections, pieces = in_messages(table, self._ends, start)
            terms = functools.partial(terms_of, op, transfer.device, pieces, transfer.keep)
            noted.append((table, sections, terms, await terms()))
        await to.transfer(op, transfers)
        for table, sections, terms, before in noted:
            if (differs := await terms() != before).any():
                changed.append((table, sections.item(differs.argmax())))
            else:
                self._sums[sections] ^= before  # A transfer has at most one piece of a section.
        return changed

    async def _describe(self, op: Operation, section: int) -> str:
        def name() -> str:
            header = safetensors.parse(self._header.tobytes(), self._ends.item(-1))
            return name_at(header.tensors, self._ends.item(section - 1))

        return _CHANGED.format(await self._parent.offload(op, name))
