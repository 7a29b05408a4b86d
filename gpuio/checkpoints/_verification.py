"""A load verifies the CRC-32 of each tensor of a run's step, before any cast or use of it.

A mismatch is a `FormatError` that names the file and the tensor. `Context.load` verifies a step's
file as `Checkpoints.load` does. `verify=False` skips this, and `Context.array` never verifies.

The bytes are checksummed where each read has put them: in a tensor on its device, or in the buffer
on the host from which they are cast or scattered. An NVIDIA GPU does that for its own tensors, and
the context's threads do it for the others, including an AMD GPU's. If a slice has left some of a
tensor's bytes unread, those are then read to the host, only for this.

A `.npz` member has a CRC-32 too, which is verified before its tensor is ready. So all of the member
is read through the host, even for a slice or for a GPU. In a file of `torch.save` the pickle's is
verified. As with `torch.load`, those of the storages are not, unless the archive is compressed.
`.npy`, GGUF and other safetensors files have none, and `Context.inspect` verifies no tensor.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping, Sequence

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Checksums, Operation, terms_of
from gpuio.checkpoints._checksums import (
    PIECES_PER_ITEM,
    in_messages,
    name_at,
    pieces_of,
)
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, make_transfer
from gpuio.device import HOST, Crc32Pieces, crc32_parts
from gpuio.formats import Column, TensorLayout, checksums, safetensors
from gpuio.formats.checksums import SectionChecksums
from gpuio.transports import Transfer

HEADER_BYTES_PER_ITEM = 8 << 10
"""Verifying this much of a header takes about 3 us, as an item of `CompositeOp.compute` does."""


async def read_verified_header(
    op: Operation, parent: CompositeOp, opened: CheckpointFile, prefix: bytes
) -> tuple[bytes, SectionChecksums]:
    """Read and verify the header of a file that has checksums. Return it, and those."""
    nbytes = safetensors.header_bytes(prefix, opened.stat.size)
    (rest,) = await opened.read(op, [(len(prefix), max(nbytes - len(prefix), 0))])

    def parse() -> tuple[bytes, SectionChecksums]:
        header = b"".join((prefix[:nbytes], rest.data))
        return header, checksums.parse(header)

    return await parent.compute(op, parse, nbytes // HEADER_BYTES_PER_ITEM)


@contextlib.asynccontextmanager
async def verifying(
    op: Operation,
    parent: CompositeOp,
    opened: CheckpointFile,
    expected: SectionChecksums | None,
    tensors: Mapping[str, TensorLayout],
) -> AsyncIterator[CheckpointFile]:
    """Give the file to read through. On leaving, verify each tensor of which any byte was read."""
    if not expected:
        yield opened
        return
    yield (file := _SummingFile(parent, opened, expected.ends))
    if (wrong := await file.wrong_sections(op, expected.crcs)).size:
        start = expected.ends.item(wrong.item(0) - 1)
        name = await parent.offload(op, functools.partial(name_at, tensors, start))
        raise FormatError(
            f"{opened.source.text}: the tensor {name} does not match its checksum, so the file is "
            "damaged. To load it all the same, pass verify=False"
        )


class _SummingFile(CheckpointFile):
    """An open file that checksums whatever is read through it."""

    def __init__(self, parent: CompositeOp, opened: CheckpointFile, ends: Column) -> None:
        super().__init__(opened.transport, opened.source, opened.file)
        self.stat = opened.stat
        self._parent, self._opened, self._ends = parent, opened, ends
        self._reads: list[tuple[Column, Column, Checksums]] = []
        """For each transfer: where its pieces start and end, their sections, and their terms."""

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        keeps = [each.keep for each in transfers]
        await self._opened.transfer(op, transfers)
        for transfer, keep in zip(transfers, keeps, strict=True):
            locate = functools.partial(self._locate, transfer)
            found = await self._parent.compute(op, locate, transfer.count // PIECES_PER_ITEM)
            bounds, sections, pieces = found
            self._reads.append(
                (bounds, sections, await terms_of(op, transfer.device, pieces, keep))
            )

    async def wrong_sections(self, op: Operation, expected: Checksums) -> Column:
        """Finish the sections that have been begun, and return those that are not as expected."""

        async def compare() -> Column:
            items = sum(terms.size for *_, terms in self._reads) // PIECES_PER_ITEM
            return await self._parent.compute(op, lambda: self._differing(expected), items)

        if not self._reads or not (unsure := await compare()).size:
            return np.empty(0, np.int64)
        unread = await self._parent.offload(op, functools.partial(self._unread, unsure))
        for _, part in crc32_parts(HOST, unread):
            offsets, sizes, _ = part.T
            ends = sizes.cumsum()
            buffer = np.empty(ends.item(-1), np.uint8)
            table = np.stack((offsets, buffer.ctypes.data + ends - sizes, sizes))
            await self.transfer(op, [make_transfer(False, HOST, table, [buffer])])
        return await compare()

    def _locate(self, transfer: Transfer) -> tuple[Column, Column, Crc32Pieces]:
        table = pieces_of(transfer)
        sections, pieces = in_messages(table, self._ends)
        if pieces[:, 2].min() < 0:
            source = self.source.text
            raise FormatError(
                f"{source}: its header is damaged: its checksums are of other tensors"
            )
        return np.stack((table[0], table[0] + table[2])), sections, pieces

    def _differing(self, expected: Checksums) -> Column:
        _, sections, terms = self._reads[0]
        if len(self._reads) == 1 and (terms == expected[sections]).all():
            return sections[:0]  # As is usual, each piece was a whole tensor.
        _, sections, terms = (np.concatenate(each, -1) for each in zip(*self._reads, strict=True))
        order = sections.argsort(kind="stable")
        sections = sections[order]
        firsts = np.flatnonzero(np.diff(sections, prepend=-1))
        begun, sums = sections[firsts], np.bitwise_xor.reduceat(terms[order], firsts)
        differing: Column = begun[sums != expected[begun]]
        return differing

    def _unread(self, sections: Column) -> Crc32Pieces:
        """Return the ranges that the sums of these sections lack, with offsets for addresses.

        A range that was read twice is among them, since its terms have cancelled. So those are the
        ranges between every other pair of bounds.
        """
        bounds = [bounds[:, np.isin(of, sections)].ravel() for bounds, of, _ in self._reads]
        bounds += self._ends[sections - 1], self._ends[sections]
        starts, ends = np.sort(np.concatenate(bounds)).reshape(-1, 2).T
        return np.stack((starts, ends - starts, np.zeros_like(starts)), axis=1)[ends > starts]
