"""The marker files that let two jobs save to one folder without harm.

A save removes every data file that the folder held when it began, since failed saves leave some.
But those may belong to an earlier save that is still under way. So each coordinator keeps
`.save-ID.writing` in the folder from before the first data file, and adds `.save-ID.publishing`
while it replaces `.metadata`.

A save writes its `.publishing`, and then checks that it still has its `.writing`. A later save
removes that `.writing`, and then looks for the `.publishing`. Each side changes one file before it
reads the other, so either the earlier save fails, or the later one removes nothing.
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
_CONTENT = b"A gpuio save has this file while it runs. The next save removes a stale one.\n"


class CoordinatorMarkers:
    """The markers of one save. It holds no context, so that its writer can be pickled."""

    def __init__(
        self, ctx: gpuio.BlockingContext, folder: str | os.PathLike[str], listed: Iterable[str]
    ) -> None:
        """Begin a save to a folder that has just been listed."""
        self._folder, self._own = folder, f".save-{uuid.uuid4().hex}"
        self._earlier = {found[1] for found in map(_MARKER.fullmatch, listed) if found}
        ctx.write(self._markers_of(self._own)[0], _CONTENT)

    @contextlib.contextmanager
    def publishing(self, ctx: gpuio.BlockingContext) -> Iterator[bool]:
        """Enclose the replacement of `.metadata`. Yield whether all the earlier saves have ended.

        Raise FileNotFoundError if a later save has finished first.
        """
        writing, publishing = self._markers_of(self._own)
        try:
            ctx.write(publishing, _CONTENT)
            now_ns = ctx.stat(publishing).mtime_ns
            if _mtime_ns(ctx, writing) is None:
                problem = "A later save to the folder has finished first, and has removed this file"
                raise FileNotFoundError(errno.ENOENT, problem, gpuio.masked(writing))
            have_ended = [_end(ctx, *self._markers_of(save), now_ns) for save in self._earlier]
            yield all(have_ended)
        finally:
            for source in (writing, publishing):
                with contextlib.suppress(OSError):  # The next save tries again.
                    ctx.remove(source)

    def _markers_of(self, save: str) -> tuple[str, str]:
        folder = self._folder
        return gpuio.join(folder, f"{save}.writing"), gpuio.join(folder, f"{save}.publishing")


def _end(ctx: gpuio.BlockingContext, writing: str, publishing: str, now_ns: int) -> bool:
    """Make a save fail unless it is publishing, and return whether it can no longer publish."""
    with contextlib.suppress(FileNotFoundError):
        ctx.remove(writing)
    if (then_ns := _mtime_ns(ctx, publishing)) is None:
        return True
    if is_stale := now_ns - then_ns >= MAX_PUBLISHING_NS:
        with contextlib.suppress(FileNotFoundError):
            ctx.remove(publishing)
    return is_stale


def _mtime_ns(ctx: gpuio.BlockingContext, source: str) -> int | None:
    try:
        return ctx.stat(source).mtime_ns
    except FileNotFoundError:
        return None
