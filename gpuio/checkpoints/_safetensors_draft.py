"""Checks a state within the application's call, and later makes its safetensors header."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuio._base.caching import cached_property
from gpuio._runtime.gil import paced, share_gil
from gpuio.checkpoints._file_draft import FileDraft, Framing
from gpuio.checkpoints._save_table import SaveTable
from gpuio.device import HOST
from gpuio.formats import (
    Column,
    checksums,
    column_of,
    complex128,
    items_at,
    safetensors_writer,
    state,
)
from gpuio.formats.safetensors_writer import SavedKind
from gpuio.formats.state_writer import EncodedState

Metadata = dict[str, Iterable[str]]
"""The metadata of a header. Each value is given in parts."""
PYTORCH_FORMAT: Metadata = {"format": ["pt"]}
"""Hugging Face's libraries accept a file with no metadata, but not one with no "format"."""


class SafetensorsState:
    """A state that has been taken apart, and that safetensors files can hold."""

    def __init__(self, given: Any, metadata: Mapping[str, str]) -> None:
        """Raise TypeError or ValueError if the state or the metadata cannot be saved."""
        if not isinstance(metadata, Mapping) or not all(
            isinstance(text, str) for pair in metadata.items() for text in pair
        ):
            raise TypeError("metadata maps text to text")
        for key in state.RESERVED_KEYS:
            if key in metadata:
                raise ValueError(f"gpuio keeps the metadata {key} for itself")

        self.encoded = encoded = EncodedState(given)
        self.table = table = SaveTable(keeps_byte_order=False)
        table.add_all(encoded)
        self._is_on_host = np.frombuffer(table.devices, np.int64) == HOST
        encoded.finish(self._is_on_host)
        safetensors_writer.check_text(
            encoded.names if encoded.may_have_bad_names() else (), metadata
        )
        self._descriptions = list(map(self._describe, paced(table.kinds), table.first_rows))
        self._metadata = dict(metadata)
        self.text_length = encoded.text_length + sum(map(len, metadata.values()))

    def as_one_file(self, has_checksums: bool = False) -> FileDraft:
        """With `has_checksums`, the header gets a placeholder for them."""
        make_framing = functools.partial(self._framing_of_one_file, has_checksums)
        return FileDraft(self.table, make_framing, self.text_length)

    def given_metadata(self) -> Metadata:
        return {key: [text] for key, text in paced(self._metadata.items())}

    def state_metadata(self, sizes: Column) -> Metadata:
        """Return the metadata that holds whatever the state has besides its tensors."""
        encoded, metadata = self.encoded, Metadata()
        if encoded.has_modules:
            metadata[state.MODULES_KEY] = encoded.modules_text()
        if encoded.has_tree:
            metadata[state.TREE_KEY] = encoded.tree_text(self._is_on_host, sizes == 0)
        return metadata

    def framing_of(self, rows: slice, sizes: Column, metadata: Metadata) -> Framing:
        """Return the framing of a file that holds these rows. `sizes` has every row."""
        numbers, sizes = np.frombuffer(self.table.kind_numbers, np.int64)[rows], sizes[rows]
        # The format allows no gaps, so the widest dtypes go first. Then every tensor is aligned.
        order = np.argsort(-self._widths[numbers], kind="stable")
        share_gil()
        ends = np.empty_like(sizes)
        ends[order] = sizes[order].cumsum()
        starts, by_row = ends - sizes, map(self._descriptions.__getitem__, numbers)
        names = map(self.encoded.names.__getitem__, range(rows.start, rows.stop))
        if (complex_rows := np.flatnonzero(self._is_complex128[numbers]) + rows.start).size:
            text = complex128.metadata_text(items_at(self.encoded.names, complex_rows))
            metadata = {**(metadata or PYTORCH_FORMAT), complex128.DTYPES_KEY: [text]}
        header = safetensors_writer.header_for(names, by_row, starts, ends, metadata)
        return Framing(header, starts + len(header))

    def _describe(self, kind: SavedKind, first_row: int) -> str:
        return safetensors_writer.describe(kind, lambda: self.encoded.names[first_row])

    @cached_property
    def _is_complex128(self) -> Column:
        return column_of(kind.dtype_name == "complex128" for kind in paced(self.table.kinds))

    @cached_property
    def _widths(self) -> Column:
        return column_of(kind.itemsize for kind in paced(self.table.kinds))

    def _framing_of_one_file(self, has_checksums: bool, sizes: Column) -> Framing:
        metadata, encoded = self.given_metadata(), self.encoded
        is_mixed_and_flat = encoded.is_flat and encoded.has_tree
        if (encoded.has_modules or has_checksums or is_mixed_and_flat) and not metadata:
            metadata = PYTORCH_FORMAT
        if has_checksums:
            count = int(np.count_nonzero(sizes))
            metadata = {checksums.KEY: [checksums.placeholder(count)], **metadata}
        framing = self.framing_of(
            slice(0, sizes.size), sizes, metadata | self.state_metadata(sizes)
        )
        self.encoded.free()
        return framing
