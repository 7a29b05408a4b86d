"""A local stand-in for a model's folder that is at a URI.

transformers and vLLM choose a model's files by looking at a local folder. The mirror has the real
content of the small files that they parse, and an empty placeholder for every other file. So they
choose as they always do, and a library that reads a placeholder by itself fails.
"""

import contextlib
import errno
import functools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gpuio

MAX_COPIED_BYTES = 100_000_000


def is_uri(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source))


class FolderMirror:
    """Use it in a `with` block, whose end removes the local folder."""

    def __init__(self, ctx: gpuio.BlockingContext, uri: str) -> None:
        self._ctx = ctx
        self.name = gpuio.masked(uri)
        self._uri = ctx.resolve_branch(uri)  # All the files must be of one commit.
        self._temporary = tempfile.TemporaryDirectory(prefix="gpuio-")
        # transformers names the module of a model's own code after the model's folder.
        self.path = Path(self._temporary.name, "model")

    def __enter__(self) -> "FolderMirror":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            error.add_note(
                f"{self.path} stood for {self.name}. It had only that folder's configuration, and "
                "its other files were empty."
            )
        self._temporary.cleanup()

    def fill(self, subfolder: str, copied: Sequence[str], expected: Sequence[str]) -> None:
        """Mirror the folder, or one of its subfolders.

        Args:
            subfolder: Its path in the folder, or "".
            copied: Patterns for the files whose content is needed. Indexes of shards always are.
            expected: The names to try on a web server, which cannot list a folder.
        """
        folder = self._within(self.path / subfolder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, stat in self._entries(folder, expected):
            path = self._within(folder / name)
            if stat.is_dir:
                path.mkdir(exist_ok=True)
            elif path.match("*.index*.json"):
                self._copy(path, stat.size)
                self._add_shards(path)
            elif any(map(path.match, copied)):
                self._copy(path, stat.size)
            else:
                path.touch()

    def has(self, name: str, subfolder: str = "") -> bool:
        """Return whether the folder at the URI has a file."""
        try:
            self._ctx.stat(self.source_of(self.path / subfolder / name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def source_of(self, path: str | Path) -> str:
        """Return the URI of a file of the mirror. Any other path is returned as it is."""
        if not Path(path).is_relative_to(self.path):
            return str(path)
        return functools.reduce(gpuio.join, Path(path).relative_to(self.path).parts, self._uri)

    def _entries(
        self, folder: Path, expected: Sequence[str]
    ) -> Iterator[tuple[str, gpuio.DirEntry | gpuio.Stat]]:
        try:
            entries = self._ctx.scandir(self.source_of(folder))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        else:
            yield from ((entry.name, entry) for entry in entries)
            return
        for name in expected:
            with contextlib.suppress(FileNotFoundError):
                yield name, self._ctx.stat(self.source_of(folder / name))

    def _copy(self, path: Path, size: int) -> None:
        if size > MAX_COPIED_BYTES:
            raise gpuio.FormatError(
                f"{self.name}: {path.name} has {size:,} bytes, and may have {MAX_COPIED_BYTES:,}"
            )
        self._ctx.read(self.source_of(path), content := bytearray(size))
        path.write_bytes(content)

    def _add_shards(self, index: Path) -> None:
        """Add the placeholders that no listing has shown. The library reports a damaged index."""
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            shards = [index.parent / name for name in names]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return
        for shard in map(self._within, shards):
            shard.parent.mkdir(parents=True, exist_ok=True)
            shard.touch()

    def _within(self, path: Path) -> Path:
        if ".." in path.parts or not path.is_relative_to(self.path):
            raise gpuio.FormatError(f"{self.name}: {path.name!r} is outside the model's folder")
        return path
