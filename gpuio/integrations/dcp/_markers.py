"""The marker files that let two jobs save to one folder without harm.

A save removes every data file that the folder held when it began, since failed saves leave some.
But those may belong to an earlier save that is still under way. So each coordinator keeps
`.save-ID.writing` in the folder from before the first data file, and adds `.save-ID.publishing`
while it replaces `.metadata`. After a line of explanation, that has the names of the save's data
files, one on each line.

A save writes its `.publishing`, and then checks that it still has its `.writing`. A later save
removes that `.writing`, and then looks for the `.publishing`. Each side changes one file before it
reads the other, so either the earlier save fails, or the later one leaves its files alone.
"""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator

import gpuio

MAX_PUBLISHING_NS = 3600 * 10**9
"""A `.publishing` that is this old, by the storage's own clock, is that of a killed process."""
_MARKER = re.compile(r"(\.save-[0-9a-f]{32})\.(?:writing|publishing)")
_EXPLANATION = "A gpuio save has this file while it runs. A later save removes a stale one."


class CoordinatorMarkers:
    """The markers of one save. It holds no context, so that its writer can be pickled."""

    def __init__(
        self, ctx: gpuio.BlockingContext, folder: str | os.PathLike[str], listed: Iterable[str]
    ) -> None:
        """Begin a save to a folder that has just been listed."""
        self._folder, self._own = folder, f".save-{uuid.uuid4().hex}"
        self._earlier = {found[1] for found in map(_MARKER.fullmatch, listed) if found}
        ctx.write(self._markers_of(self._own)[0], _content([]))

    @contextlib.contextmanager
    def publishing(self, ctx: gpuio.BlockingContext, files: Iterable[str]) -> Iterator[set[str]]:
        """Enclose the writing of a `.metadata` that names these data files.

        Yield the files that earlier saves may yet publish. Raise FileNotFoundError if a later save
        has finished first.
        """
        writing, publishing = self._markers_of(self._own)
        try:
            ctx.write(publishing, _content(files))
            now_ns = ctx.stat(publishing).mtime_ns
            try:
                ctx.stat(writing)
            except FileNotFoundError:
                problem = "A later save to the folder has finished first, and has removed this file"
                raise FileNotFoundError(errno.ENOENT, problem, gpuio.masked(writing)) from None
            earlier = map(self._markers_of, self._earlier)
            yield {name for markers in earlier for name in _end(ctx, *markers, now_ns)}
        finally:
            for source in (writing, publishing):
                with contextlib.suppress(OSError):  # The next save tries again.
                    ctx.remove(source)

    def _markers_of(self, save: str) -> tuple[str, str]:
        folder = self._folder
        return gpuio.join(folder, f"{save}.writing"), gpuio.join(folder, f"{save}.publishing")


def _content(files: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in (_EXPLANATION, *files)).encode()


def _end(ctx: gpuio.BlockingContext, writing: str, publishing: str, now_ns: int) -> list[str]:
    """Make a save fail unless it is publishing, and return the files that it may yet publish."""
    with contextlib.suppress(FileNotFoundError):
        ctx.remove(writing)
    with contextlib.suppress(FileNotFoundError):
        if now_ns - ctx.stat(publishing).mtime_ns < MAX_PUBLISHING_NS:
            with ctx.open(publishing) as handle:
                handle.read(content := bytearray(handle.stat().size))
            return content.decode(errors="replace").splitlines()[1:]
        ctx.remove(publishing)
    return []
