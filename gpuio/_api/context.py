"""`Context`: the calls by which an application makes requests.

Each call has the same steps. It resolves its source to a transport, makes an `Operation` of its
keywords, and has the dispatcher launch that with a coroutine function. `read` shows them all.

The results are annotated for an async context. `blocking` has the types for a blocking one.
"""

# `launch` returns a request or a result, as the context's kind decides, so its type is Any.
# mypy: warn-return-any=False

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

import numpy as np

from gpuio import checkpoints
from gpuio._api import allocation, context_stats
from gpuio._api.base_context import BaseContext
from gpuio._api.block_store import BlockStore, Tiers
from gpuio._api.context_ref import ContextReference
from gpuio._api.context_stats import ContextStats
from gpuio._api.handle import MODES, Handle
from gpuio._api.keywords import request_keywords
from gpuio._api.training_run import Checkpoints
from gpuio._base.priority import Priority
from gpuio._base.source import Source, SourceLike, Sources
from gpuio._core import (
    Core,
    OpenFile,
    Operation,
    Outcome,
    Progress,
    Request,
    file_sets,
    io_ops,
    list_ops,
)
from gpuio._core.observe.trace import Trace
from gpuio._core.source_list import SourceList
from gpuio._runtime.signals import defers_signals
from gpuio.arrays import Array
from gpuio.checkpoints import Contents, Loading, Saving
from gpuio.device import Placement, parse_spec
from gpuio.pipelines import Stream
from gpuio.transports import DirEntry, Mode, Stat, Transport, iovec

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingContext, ContextKeywords

_LISTS = list, tuple


class Context(BaseContext):
    """Schedules IO between sources, such as files, and buffers on a GPU or the host.

    In an *async* context, a call returns a `Request` that is already queued, and you await that for
    the result. The context serves one event loop at a time, which may be asyncio's or uvloop.

    ```python
    async with gpuio.Context() as ctx:
        count = await ctx.read("data.bin", bytearray(4096))
    ```

    In a *blocking* context, a call waits and returns the result itself. Any thread may call, even
    one on which a loop is running. To annotate such a context, use `BlockingContext`.

    ```python
    with gpuio.Context() as ctx:
        count = ctx.read("data.bin", bytearray(4096))
    ```

    Without a block, `Context()` is async and ends with `await ctx.aclose()`, while
    `Context(blocking=True)` ends with `ctx.close()` or with the program. A context that is dropped
    closes itself once its requests are done. An async one needs its loop to run for that.

    Leaving a context waits for its requests. It then raises the first *unretrieved* failure, which
    is one that nobody has awaited, or taken with `result()` or `exception()`. If the block raises,
    the requests are cancelled first, except for [captured saves][captured-saves]. A context that
    has used a GPU also waits for that GPU's running kernels, because the driver does so when it
    unpins memory.

    A bad argument raises from the call, and a failure of IO raises where the result is taken.
    Offsets and counts are in bytes.
    """

    if TYPE_CHECKING:  # This tells a type checker which kind of context `Context(...)` makes.

        @overload
        def __new__(
            cls, *, blocking: Literal[False] = False, **options: Unpack[ContextKeywords]
        ) -> Self: ...
        @overload
        def __new__(  # type: ignore[misc]
            cls, *, blocking: Literal[True], **options: Unpack[ContextKeywords]
        ) -> BlockingContext: ...
        @overload
        def __new__(  # type: ignore[misc]
            cls, *, blocking: bool, **options: Unpack[ContextKeywords]
        ) -> Self | BlockingContext: ...
        def __new__(cls, **options: Any) -> Any: ...

    # Transfers

    @defers_signals
    def read(
        self,
        source: SourceLike,
        buffer: Any,
        offset: int = 0,
        *,
        partial: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Fill a buffer with a source's bytes, from an offset on.

        The read sees the file that has the name now. Requests that are under way together may run
        in any order, which [their keywords][request-keywords] steer.

        A cancel, a deadline or Ctrl-C only asks the read to stop. A read that is stopped ends once
        nothing touches the buffer, whose content is then unspecified.

        Args:
            source: [A path or a URI][sources], such as "/data/x", "nvme:///data/x",
                "mem://localhost/name", "rdma://host:port/path" or "s3://bucket/key".
            buffer: A writable, C-contiguous [array][buffers] on a GPU or the host, such as CuPy's,
                PyTorch's or NumPy's. Its size is how much is read.
            offset: Where in the source to begin, in bytes.
            partial: Whether the read may stop at the end of the source, with a shorter count.
            priority: "urgent", "normal" or "background", or that `Priority`. On a busy target,
                each class gets about eight times the share of the next.
            timeout: After how many seconds from now the request is stopped.
            deadline: When the request is stopped, by `Context.time()` and not by `time.time()`.
                Within a class, the earliest deadline or timeout goes first.
            after: The stream or event whose GPU work must be done before the buffer is touched, or
                "idle" if nothing is using the buffer. The default is the caller's current streams.
            user_data: Any value. It becomes the request's `user_data`, and shows in traces.
            wait: If this is false, a blocking context returns the `Request` at once. An async
                context always does.

        Returns:
            A request for the number of bytes that were read. A blocking context returns the number.

        Raises:
            ValueError: An argument is bad, such as a strided buffer, or the context is closed.
            TypeError: An argument has the wrong type.
            OSError: The source cannot be opened or read. The error has `errno` and `filename`.
            ShortReadError: The source ends before the buffer is full, and `partial` is false.
            DeadlineError: The timeout or the deadline has passed.
            UnavailableError: A package, a driver or a route that the read needs is missing.
            StalledError: The target does not answer, and may still touch the buffer. Do not use
                that buffer again.

        Example:
            ```python
            header = np.empty(4, np.uint8)
            await ctx.read("data.bin", header, offset=8, priority="urgent", timeout=30)
            assert header.tolist() == [8, 9, 10, 11]
            ```
        """
        dispatcher = self._dispatcher
        parsed, transport = dispatcher.resolve(source)
        op = Operation(
            dispatcher, "read", parsed.text, priority, timeout, deadline, user_data, wait, after
        )
        op.plan(iovec.plan_contiguous, False, buffer, offset)
        return _launch_transfer(op, transport, parsed, Mode.READ, partial=partial)

    @defers_signals
    def write(
        self,
        source: SourceLike,
        buffer: Any,
        offset: int | None = None,
        *,
        durable: bool = False,
        exclusive: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Replace a source with a buffer's bytes, atomically, or patch it in place at an offset.

        A replacement that fails or is cancelled leaves a whole file, which is the old one unless
        the new one had taken the name already. It leaves no temporary file. A patch may have
        created its file, and written some of its bytes, by then.

        **Crashes.** A replacement leaves the old file or the whole new one after any crash. For
        that it syncs the new bytes first, even without `durable`. A write to a new name does not.
        A writer that is killed can leave a file named `.gpuio-<hex>`, mostly where the file system
        lacks `O_TMPFILE`. A later replacement in that folder removes it, once its lock shows that
        the writer is dead. Any host can do so on NFS, SMB, CephFS and Lustre, if the server keeps
        the locks. On other network and FUSE file systems, only the mount that made the file can.

        **Permissions.** A replacement needs write permission on the file and on its folder. It
        keeps the file's mode, ACL and other extended attributes, and also its owner and group where
        that is allowed. It follows a symlink, and other hard links keep the old content. A new file
        obeys the umask and its folder's default ACL.

        A replacement is never open to more users than the old file was. If the ACL or a security
        label cannot be copied, only the owner has access. If the group cannot be kept, the new
        group and all others get only the access that both had. File capabilities, IMA and EVM
        signatures, and attributes that the writer may not read or set are dropped.

        Args:
            source: The path or URI to write to. A missing file is created, but no folder is.
            buffer: A C-contiguous array on a GPU or the host. Do not change it until this is done.
            offset: Where to patch the source, in bytes. A patch never truncates. With None, the
                source is replaced, unless its size is fixed, as a region's or a drive's is.
            durable: Whether to end only once the bytes, and a new name, would survive a power cut.
            exclusive: Whether to raise `FileExistsError`, and change nothing, if the name is taken.
                Of several such writers just one succeeds, if the storage can check that atomically.
                It cannot be used for a patch.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were written.

        Raises:
            OSError: The source cannot be written. For the other errors, see `Context.read`.

        Example:
            ```python
            await ctx.write("x.bin", b"old body", durable=True)  # The file now holds just this.
            await ctx.write("x.bin", b"new", offset=0)  # Only its first three bytes change.
            assert open("x.bin").read() == "new body"
            ```
        """
        dispatcher = self._dispatcher
        parsed, transport = dispatcher.resolve(source)
        op = Operation(
            dispatcher, "write", parsed.text, priority, timeout, deadline, user_data, wait, after
        )
        op.plan(iovec.plan_contiguous, True, buffer, 0 if offset is None else offset)
        mode = Mode.REPLACE if offset is None and not transport.fixed_size else Mode.PATCH
        if exclusive:
            if mode is not Mode.REPLACE:
                raise ValueError(f"{parsed.text}: exclusive=True is for a new file, not a patch")
            return _launch_transfer(op, transport, parsed, mode, False, durable, only_if_new=True)
        if mode is Mode.REPLACE and not durable and file_sets.can_replace(op, transport, parsed):
            return dispatcher.launch(op, file_sets.replace, transport, parsed)
        return _launch_transfer(op, transport, parsed, mode, durable=durable)

    @defers_signals
    def read_many(
        self,
        source: Sources,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Read many pieces of one source, or of many, in one request.

        The pieces can be given in three ways:

        - A list of buffers: `offsets[i]` fills `buffers[i]`.
        - One array: `offsets[i]` fills its row `rows[i]`.
        - A list of arrays, with offsets in two dimensions: `offsets[k, i]` fills
          `buffers[k][rows[i]]`.

        After a failure or a cancel, the content of every piece is unspecified.

        **Lists of sources.** With a list or a tuple of sources, column `i` of the offsets is read
        from `source[i]`. It is still one request, with one priority, deadline and cancel, and only
        a few of the sources are open at a time. The first failure stops it, and the error's
        `filename` is the source that failed. A deadline or a stall may name the whole list, as in
        "a.bin and 2 more". An offset plus the request's size may be at most `2**61` divided by the
        number of sources.

        [Plain paths are the quickest][files], and those on one mount count as one request in
        statistics and traces. Any other source counts as a request of its own, beside a record of
        the whole list in a trace.

        Args:
            source: The path or URI to read from, or a list of them. They may be of any schemes, and
                may repeat. A long list is checked after the call, but before any byte is moved.
            buffers: One array, or a list of them. There may be gaps between an array's rows, and a
                row's axes may be permuted in memory, as in `cache.transpose(0, 2, 1, 3)`. In the
                source each row is in C order, so a writer and a reader may have different layouts.
                Buffers that are one piece each must be C-contiguous. See [many rows][many-rows].
            offsets: Where each piece begins in the source, in bytes. These integers are on the
                host, in a list or an array. The call copies them, so you may change them once it
                has returned. Give long ones as an int64 array, which needs no converting.
            rows: The row that each piece fills, given likewise. The default is 0, 1, 2 and so on.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were read in all.

        Raises:
            ValueError: The shapes do not agree, or two pieces have the same destination.
            ShortReadError: A piece reaches past the end of the source. For the other errors, see
                `Context.read`.

        Example:
            ```python
            table = np.zeros((8, 4), np.uint8)
            await ctx.read_many("data.bin", table, [160, 16], rows=[5, 2])
            assert table[5].tolist() == [160, 161, 162, 163]
            assert table[2].tolist() == [16, 17, 18, 19]
            ```
        """
        dispatcher = self._dispatcher
        if isinstance(source, _LISTS):
            keywords = priority, timeout, deadline, user_data, wait, after
            return _launch_list(dispatcher, "read", source, buffers, (offsets, rows), keywords)
        parsed, transport = dispatcher.resolve(source)
        op = Operation(
            dispatcher, "read", parsed.text, priority, timeout, deadline, user_data, wait, after
        )
        op.plan(iovec.plan_vectored, False, buffers, (offsets, rows))
        return _launch_transfer(op, transport, parsed, Mode.READ)

    @defers_signals
    def write_many(
        self,
        source: Sources,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        durable: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Patch many pieces of one source, or of many, in one request.

        After a failure or a cancel, any part of the pieces may have been written. But with a list
        of sources, a file that was missing appears only once it has all its pieces. A file that
        exists is patched in place, and so is a region or a drive.

        If another writer creates a missing file meanwhile, that writer's file is patched. So two
        requests that fill different parts of new files keep each other's bytes. On a file system
        without hard links, this holds only among the requests of one context.

        Sources are told apart by their spelling, so give each file one name. Under two names, such
        as `a` and `./a`, it may appear with the pieces of one name before those of the other, and
        overlaps between them are not refused.

        Args:
            source: The path or URI to write to, or a list of them as for `Context.read_many`. A
                missing file is created, and none is truncated.
            buffers, offsets, rows: The pieces, given as for `Context.read_many`.
            durable: Whether to end only once the bytes, and a new name, would survive a power cut.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were written in all.

        Raises:
            ValueError: The shapes do not agree, or two pieces overlap in the source.
            OSError: The source cannot be written. For the other errors, see `Context.read`.

        Example:
            ```python
            # Each block of a paged KV cache gets a file, with that block's page of every layer.
            layers = [np.full((100, 4096), number, np.uint8) for number in range(4)]
            files = ["a.block", "b.block", "c.block"]
            offsets = [[layer * 4096] * len(files) for layer in range(4)]
            await ctx.write_many(files, layers, offsets, rows=[17, 3, 58])
            assert (await ctx.stat("b.block")).size == 4 * 4096
            ```
        """
        dispatcher = self._dispatcher
        if isinstance(source, _LISTS):
            keywords, where = (priority, timeout, deadline, user_data, wait, after), (offsets, rows)
            return _launch_list(dispatcher, "write", source, buffers, where, keywords, durable)
        parsed, transport = dispatcher.resolve(source)
        op = Operation(
            dispatcher, "write", parsed.text, priority, timeout, deadline, user_data, wait, after
        )
        op.plan(iovec.plan_vectored, True, buffers, (offsets, rows))
        return _launch_transfer(op, transport, parsed, Mode.PATCH, durable=durable)

    # Files and names

    @defers_signals
    def open(
        self,
        source: SourceLike,
        mode: Literal["r", "r+", "w"] = "r",
        *,
        durable: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Handle:
        """Open a source for many requests, which skip the lookup and stay on that version of it.

        If the opening is cancelled, the file is closed again, and a replacement is discarded.

        Args:
            source: The path or URI to open.
            mode: "r" reads. "r+" reads and patches a file that exists. "w" builds a replacement,
                which takes the name only if the handle is left cleanly and no write has failed.
            durable: Whether leaving the handle waits until its writes would survive a power cut.
            priority: The class of the opening, and of the final sync and commit.
            timeout, deadline, user_data: As for `Context.read`. They apply only to the opening.
            wait: This changes nothing, because a blocking context always waits for the opening.

        Returns:
            A `Handle`. Await it or enter it with `async with`; in a blocking context, use `with`.

        Raises:
            ValueError: There is no such mode.
            OSError: The source cannot be opened. For the other errors, see `Context.read`.

        Example:
            ```python
            async with ctx.open("model.bin", "w", durable=True) as handle:
                handle.write(b"body", offset=4)
                handle.write(b"head", offset=0)
            assert open("model.bin").read() == "headbody"
            ```
        """
        parsed, transport = self._dispatcher.resolve(source)
        if mode not in MODES:
            raise ValueError(f"{parsed.text}: unknown mode {mode!r}: use {', '.join(MODES)}")
        file = OpenFile(self._dispatcher, transport, parsed, MODES[mode], durable)
        op = file.new_operation(
            "open", priority=priority, timeout=timeout, deadline=deadline, user_data=user_data
        )
        return Handle(self, file, op)

    def stat(
        self,
        source: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[Stat]:
        """Look up a source's size and its time of change. A cancel only drops the answer.

        Args:
            source: The path or URI of a file, a folder or a region.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for a `Stat`, which has `size`, `mtime_ns` and `is_dir`.

        Raises:
            FileNotFoundError: There is no such source. For the other errors, see `Context.read`.

        Example:
            ```python
            assert (await ctx.stat("data.bin")).size == 1 << 20
            ```
        """
        return self._metadata_op("stat", [source], priority, timeout, deadline, user_data, wait)

    def resolve_branch(
        self,
        source: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[str]:
        """Put in place of a URI's branch or tag the commit that it has now.

        Several requests that use the result see the same files, even if someone pushes meanwhile.
        One load does this by itself. Of the built-in schemes, only `hf://` has branches. A cancel
        only drops the answer.

        Args:
            source: The path or URI of a file or a folder.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the URI with its commit. A source with no branch comes back as it is.

        Raises:
            FileNotFoundError: There is no such repository or branch. For the other errors, see
                `Context.read`.

        Example:
            <!-- not run: it needs the Hugging Face Hub -->
            ```python
            folder = await ctx.resolve_branch("hf://org/name")  # "hf://org/name@607a30d7..."
            ```
        """
        keywords = priority, timeout, deadline, user_data, wait
        return self._metadata_op("resolve_branch", [source], *keywords)

    def list(
        self,
        folder: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[builtins.list[str]]:
        """List the names in a folder. A cancel only drops the answer.

        Args:
            folder: The path or URI of the folder.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the names, sorted, and without the folder's own path.

        Raises:
            OSError: There is no such folder. For the other errors, see `Context.read`.

        Example:
            ```python
            assert "data.bin" in await ctx.list(".")
            ```
        """
        return self._metadata_op("list", [folder], priority, timeout, deadline, user_data, wait)

    def scandir(
        self,
        folder: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[builtins.list[DirEntry]]:
        """List a folder with each entry's size, time and kind. A cancel only drops the answer.

        It is one request, however many entries there are. A symlink is followed, as by `stat`. One
        that is broken, or leads to a forbidden place or out of a server's folder, shows as an empty
        file.

        Args:
            folder: The path or URI of the folder.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for a `DirEntry` of each name that `list` would give, in the same order.

        Raises:
            OSError: There is no such folder. For the other errors, see `Context.read`.

        Example:
            ```python
            sizes = {entry.name: entry.size for entry in await ctx.scandir(".") if not entry.is_dir}
            assert sizes["data.bin"] == 1 << 20
            ```
        """
        return self._metadata_op("scandir", [folder], priority, timeout, deadline, user_data, wait)

    def mkdir(
        self,
        folder: SourceLike,
        *,
        parents: bool = False,
        exist_ok: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Make a folder, as `pathlib.Path.mkdir` does, and sync its name against a power cut.

        The name is synced only if the folder above it may be read.
        A call that has begun cannot be stopped, so folders may have been made despite a cancel.

        Args:
            folder: The path or URI of the new folder.
            parents: Whether to make the missing folders above it too.
            exist_ok: Whether a folder that has this name already counts as success.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            FileExistsError: The name is taken by a file, or by a folder and `exist_ok` is false.
            FileNotFoundError: The folder above it is missing, and `parents` is false. For the other
                errors, see `Context.read`.

        Example:
            ```python
            await ctx.mkdir("checkpoints/run-7/step-100", parents=True, exist_ok=True)
            ```
        """
        keywords = priority, timeout, deadline, user_data, wait
        return self._metadata_op("mkdir", [folder], *keywords, flags=(parents, exist_ok))

    def rmdir(
        self,
        folder: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Remove an empty folder.

        A removal that has begun cannot be stopped, so it may have happened despite a cancel.

        Args:
            folder: The path or URI of the folder.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            OSError: The folder is missing, is not empty, or is a file or a symlink. For the other
                errors, see `Context.read`.

        Example:
            ```python
            await ctx.mkdir("scratch")
            await ctx.rmdir("scratch")
            ```
        """
        return self._metadata_op("rmdir", [folder], priority, timeout, deadline, user_data, wait)

    def rename(
        self,
        source: SourceLike,
        target: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Give a source another name, atomically, in place of any file that has that name.

        A rename onto a file first syncs the source's bytes, so that a crash leaves the old file or
        the whole new one. A rename that has begun cannot be stopped, so it may have happened
        despite a cancel.

        Args:
            source: The path or URI that it has now.
            target: Its new path or URI, on the same transport and the same file system.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            ValueError: The two names are on different transports.
            OSError: The source cannot be renamed. For the other errors, see `Context.read`.

        Example:
            ```python
            await ctx.rename("data.bin", "data.old")
            ```
        """
        sources = [source, target]
        return self._metadata_op("rename", sources, priority, timeout, deadline, user_data, wait)

    def remove(
        self,
        source: SourceLike,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Remove a file or a region.

        A removal that has begun cannot be stopped, so it may have happened despite a cancel.

        Args:
            source: The path or URI to remove.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            FileNotFoundError: There is no such source. For the other errors, see `Context.read`.

        Example:
            ```python
            await ctx.remove("data.bin")
            ```
        """
        return self._metadata_op("remove", [source], priority, timeout, deadline, user_data, wait)

    # Memory

    @defers_signals
    def empty(
        self,
        shape: Any,
        dtype: Any = np.uint8,
        *,
        device: object = None,
        framework: Literal["cupy", "numpy", "torch"] | None = None,
    ) -> Any:
        """Allocate an array that is aligned for direct IO. This is no request, and is not awaited.

        The array is aligned to 4 KiB, and stays valid after the context has closed. Its memory is
        used again only when no array, view or request refers to it, and the streams that were
        current when it was allocated and dropped have passed that point. One that is dropped while
        its stream is being captured is held until the capture has ended.

        GPU memory comes from the framework's current allocator, which is asked for 4 KiB more. So a
        new array is ready in the order of the current stream, like the framework's own: do not give
        it `after="idle"` while that stream is busy. Host memory is the context's own, which keeps
        up to 1 GiB of idle blocks. A new pinned block takes about 0.5 s a GiB, within the call.

        Args:
            shape: An integer, or a tuple of them.
            dtype: A dtype of NumPy's. One of PyTorch's makes the result a tensor.
            device: "cuda:N", "rocm:N", "cpu", or "pinned" for host memory that is page-locked if
                there is a GPU. The default is the context's `device`, or else the current GPU, or
                else the host.
            framework: Whose array to make. The default is NumPy on the host. On a GPU it is CuPy,
                or PyTorch if that is in use and CuPy is not installed. JAX's arrays cannot be
                changed, so there are none here.

        Returns:
            The array, whose content is unspecified.

        Raises:
            ValueError: There is no such device or framework, or the context is closed.
            UnavailableError: The device or the framework that was asked for is missing.

        Example:
            ```python
            buffer = ctx.empty((16, 1024), np.float32)
            assert await ctx.read("data.bin", buffer) == 65_536
            ```
        """
        self._check_open()
        return allocation.empty(self._dispatcher, parse_spec(shape, dtype, framework), device)

    @defers_signals
    def map(
        self,
        source: SourceLike,
        shape: Any = None,
        dtype: Any = np.uint8,
        *,
        create: bool = False,
        framework: Literal["cupy", "numpy", "torch"] | None = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[Any]:
        """Make an array that is a view of [a region of memory][regions]. Nothing is copied.

        The view stays valid for as long as it is referenced. With `create`, the region may have
        been made despite a cancel.

        Args:
            source: The region's URI, such as "mem://localhost/name". With "?pin=true", kernels can
                use the view directly.
            shape: The view's shape, from the start of the region. The default is all of it, flat.
            dtype: The view's dtype.
            create: Whether to make a region that is missing, of just that size and full of zeros.
            framework: Whose array to make. The default is CuPy with "?pin=true", and for a managed
                region or an exposed GPU array. Otherwise, and without a GPU, it is NumPy. "numpy"
                gives the host's view of a pinned or managed region.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the array.

        Raises:
            ValueError: The shape does not fit in the region, or `create` is given without a shape.
            FileNotFoundError: There is no such region, and `create` is false.
            UnavailableError: The region cannot be pinned, or the framework cannot reach it. For
                the other errors, see `Context.read`.

        Example:
            ```python
            region = "mem://localhost/example-of-map"
            view = await ctx.map(region, (4, 8), create=True)
            await ctx.write(region, b"\\1\\2", offset=8)
            assert view[1, :3].tolist() == [1, 2, 0]
            ```
        """
        dispatcher = self._dispatcher
        parsed, transport = dispatcher.resolve(source)
        if create and shape is None:
            raise ValueError(f"{parsed.text}: to create a region, give its shape")
        spec = parse_spec(shape, dtype, framework)
        op = Operation(dispatcher, "map", parsed.text, priority, timeout, deadline, user_data, wait)
        return dispatcher.launch(op, allocation.map_region, transport, parsed, spec, create)

    @defers_signals
    def expose(self, source: SourceLike, array: Any) -> None:
        """Make an array [a region][regions] of this process. It is no request, and is not awaited.

        The region keeps the array alive, until it is removed or the context is closed. Other
        processes can reach it only through [a server][gpuio.serve]. A managed array counts as
        memory of its GPU, and a write to a tensor raises its autograd version.

        Once a tensor has been resized, new requests fail with `ESTALE`. Do not resize it while a
        request or a view is using it. If the array maps a file that is then truncated, requests for
        the lost pages fail with `ESTALE` too.

        Args:
            source: The region's URI, such as "mem://localhost/name", with no options.
            array: A contiguous array on a GPU or the host. If it is read-only, writes to the region
                fail with `EACCES`.

        Raises:
            ValueError: The name is no region's, the array is strided, or the context is closed.
            FileExistsError: A region has that name already.

        Example:
            ```python
            ctx.expose("mem://localhost/example-of-expose", array := np.zeros(4, np.uint8))
            await ctx.write("mem://localhost/example-of-expose", b"abcd")
            assert array.tobytes() == b"abcd"
            ```
        """
        self._check_open()
        allocation.expose(self._dispatcher, *self._dispatcher.resolve(source), array)

    # Arrays and streams

    @defers_signals
    def array(
        self,
        source: Sources,
        shape: Any = None,
        dtype: Any = None,
        offset: int | None = None,
        *,
        name: str | None = None,
        mode: Literal["r", "r+", "w+"] = "r",
        framework: Literal["cupy", "numpy", "torch", "jax"] | None = None,
        device: object = None,
        check_changes: bool = True,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Array:
        """Open a source as an array whose bytes are fetched, and cached, as they are indexed.

        Only a header is read now. If the opening is cancelled, the array is closed again.
        [`gpuio.open`][gpuio.open] takes the same arguments, and says what each format needs.

        Args:
            source: The path or URI of raw bytes, or of a .npy, safetensors, .pt or GGUF file.
                Or that of a zarr folder, or of an HDF5 or NetCDF-4 file, which can only be read.
                A list of them is one read-only array, joined along the first axis.
            shape: The shape of raw bytes, or of a new array. The default is all the rest, flat.
            dtype: The dtype of raw bytes, or of a new array. The default is uint8.
            offset: Where raw bytes begin. If this is given, any file is taken as raw.
            name: The tensor to open, in a file that has several.
            mode: "r" reads, "r+" allows writes too, and "w+" replaces the source with zeros first.
            framework: Whose arrays the results are. The default is CuPy on a GPU and NumPy on the
                host.
            device: Where the results are: "cuda:N", "rocm:N" or "cpu". The default is the
                context's `device`.
            check_changes: Whether every fetch and store checks if another writer has changed the
                source.
            priority, timeout, deadline, user_data: As for `Context.read`. They apply only to the
                opening.
            wait: This changes nothing, because a blocking context always waits for the opening.

        Returns:
            An `Array`. Await it or enter it with `async with`; in a blocking context, use `with`.

        Raises:
            FormatError: The header is wrong, the shape is larger than the file, or the file has
                another format.
            OSError: The source cannot be opened. For the other errors, see `Context.read`.

        Example:
            ```python
            async with ctx.array("features.npy") as features:
                rows = await features.fetch([7, 99])
            assert rows.shape == (2, 64)
            ```
        """
        return Array(
            ContextReference(self),
            source,
            shape,
            dtype,
            offset,
            name,
            mode,
            framework,
            device,
            request_keywords(priority, timeout, deadline, user_data),
            check_changes,
        )

    @defers_signals
    def stream(
        self,
        sources: SourceLike | Iterable[SourceLike],
        *,
        chunk_bytes: int | str = 64 << 20,
        depth: int = 4,
        framework: Literal["cupy", "numpy", "torch", "jax"] | None = None,
        device: object = None,
        progress: Progress = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
    ) -> Stream:
        """Make an iterable of the sources' bytes, in order, whose reads run ahead of its loop.

        Leaving the loop, or a cancel of its task, stops the IO. A failure of IO is raised by the
        loop, in its turn.

        Args:
            sources: One path or URI, or any iterable of them. No chunk spans two sources.
            chunk_bytes: The most bytes in a chunk, as a count or as text such as "64MiB".
            depth: How many chunks are read ahead.
            framework, device: The kind of each chunk's array, as for `Context.array`.
            progress: True for a bar, or a function of the bytes that are done and of their total.
            priority, user_data: As for `Context.read`. They go to every request of the stream.
            timeout, deadline: As for `Context.read`, but for the whole stream, from this call on.

        Returns:
            A [`Stream`][gpuio.Stream] of `Chunk`s. Use `async for`, or in a blocking context `for`.

        Raises:
            ValueError: An argument is bad, or the context is closed.

        Example:
            ```python
            async for chunk in ctx.stream(["data.bin", "features.npy"], chunk_bytes="256KiB"):
                assert len(chunk.data) <= 256 * 1024
            ```
        """
        self._check_open()
        placement = Placement.choose(framework, device, self._dispatcher.options.device)
        options = request_keywords(priority, timeout, deadline, user_data)
        return Stream(
            ContextReference(self), sources, chunk_bytes, depth, placement, progress, options
        )

    # Checkpoints

    @defers_signals
    def load(
        self,
        source: SourceLike | Iterable[SourceLike],
        *,
        names: Iterable[str] | None = None,
        slices: Any = None,
        into: Any = None,
        strict: bool = True,
        cast: bool = False,
        verify: bool = True,
        variant: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        framework: Literal["cupy", "numpy", "torch", "jax"] | None = None,
        device: object = None,
        progress: Progress = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Loading:
        """Load the tensors of a checkpoint into new arrays, or in place into your own.

        Names, shapes and dtypes are checked before any array of `into` changes. After a later
        failure, or a cancel, the content of those arrays is unspecified. Nothing in a file is ever
        run. There are further rules for [sources][load-sources], [folders][model-folders],
        [`into`][loading-in-place] and [memory][load-memory].

        Args:
            source: A .npy, .npz, safetensors or GGUF file, one of `torch.save`, an index of
                shards, a model's folder, a list of files, or a zarr, HDF5 or NetCDF-4 source.
                Or a dict with a `FileRange` for each tensor.
            names: The only tensors to read. The default is all of them. Shards that hold none of
                them are not opened. With `into`, only these of its arrays are filled, and the name
                of a module or a container chooses all that is in it.
            slices: A NumPy index for some of the names, such as `{"w": np.s_[:, :1024]}`, so that
                only that part of the tensor is read. It may hold integers, slices and `...`.
            into: A PyTorch module, or dicts and lists of arrays, modules, optimizers and plain
                values. Each array is filled in place, and must have its tensor's dtype, and the
                shape of that tensor or of the part that `slices` chooses. Plain values and meta
                tensors are replaced.
            strict: Whether the file and `into` must have the same names, unless `names` chooses a
                part. If not, the request's `missing` and `unexpected` list the differences.
            cast: Whether to convert to the dtypes of `into`.
            verify: Whether to verify the checksums of a step that `Checkpoints.save` has written.
                All of a tensor is then read, even for a slice of it.
            variant: Which copy of a folder's weights to read, such as "fp16".
            subfolder: The folder within `source` that holds the model, such as "unet".
            framework, device: The kind of the new arrays, as for `Context.array`. With `into`,
                `device` is where its meta tensors get real ones. It may also be spelled as in
                PyTorch: `0`, `"cpu:0"`, a `torch.device`, or `"meta"`, which reads no tensor.
            progress: True for a bar in a terminal or a notebook, or a function of the bytes that
                are done and of their total. The function must not block. If it raises, that is
                logged, and the request goes on without it.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Loading`, whose `ready(name)` gives one tensor early. Its result is the array of a
            .npy file, or `into`, or else a dict of arrays or the nested state that was saved.

        Raises:
            FormatError: The file is damaged, or has another format.
            KeyError: A name is missing from the file or from `into`, or nothing would be filled.
            ValueError: An array of `into` has another shape or dtype than its tensor.
            OSError: A file cannot be read. For the other errors, see `Context.read`.

        Example:
            ```python
            tensors = await ctx.load("model.safetensors")
            assert tensors["weight"].shape == (4, 8)

            mine = {"weight": np.empty((2, 8), np.float32), "bias": np.empty(4, np.float32)}
            await ctx.load("model.safetensors", into=mine, slices={"weight": np.s_[:2]})
            assert (mine["weight"] == 1).all()
            ```
        """
        return checkpoints.launch_load(
            self._dispatcher,
            source,
            names=names,
            slices=slices,
            into=into,
            strict=strict,
            cast=cast,
            verify=verify,
            variant=variant,
            subfolder=subfolder,
            framework=framework,
            device=device,
            progress=progress,
            options=request_keywords(
                priority, timeout, deadline, user_data, wait=wait, after=after
            ),
        )

    @defers_signals
    def inspect(
        self,
        source: SourceLike | Iterable[SourceLike],
        *,
        variant: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[Contents]:
        """Describe a checkpoint's tensors, from its headers alone. A cancel only drops the answer.

        Args:
            source: Anything that `Context.load` takes.
            variant, subfolder: As for `Context.load`.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the `Contents`: the `metadata`, and a `TensorInfo` for each of `tensors`.

        Raises:
            FormatError: The file is damaged, or has another format.
            OSError: A file cannot be read. For the other errors, see `Context.read`.

        Example:
            ```python
            contents = await ctx.inspect("model.safetensors")
            assert contents.tensors["weight"].shape == (4, 8)
            ```
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return checkpoints.launch_inspect(
            self._dispatcher, source, variant=variant, subfolder=subfolder, options=options
        )

    @defers_signals
    def save(
        self,
        target: SourceLike,
        state: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_bytes: int | str | None = None,
        overwrite: bool = False,
        capture: bool = True,
        progress: Progress = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Saving:
        """Write a checkpoint durably, and either whole or not at all.

        The save first captures the tensors, by copying them to host memory. It builds the new
        checkpoint beside the old one, which a failure or a cancel leaves as it was.

        Once it has captured, only its own `cancel()`, its own deadline and a second Ctrl-C stop it.
        A task that is cancelled while it awaits the save first waits for the save to finish.

        The call takes the state apart, so everything but the tensors' bytes may change as soon as
        it returns. A context's saves to one file take effect in the order of their calls. There are
        further rules for [what a state may hold][nested-state], [shards][sharded-saves] and
        [drives][saving-in-place].

        Args:
            target: The path or URI to write to. With the suffix .pt or .pth, the file is as
                `torch.save` writes it. So is a PyTorch state with the suffix .ckpt or .bin.
            state: One array, which is written as .npy. Or a dict or list of arrays, which may be
                nested and hold numbers and text too, and is written as safetensors. Or a
                `Concatenation`.
            metadata: Text by name, which `inspect` gives back.
            max_shard_bytes: A size, such as "5GB". With it, `target` is a folder, which is made if
                need be. It gets safetensors files with at most so many bytes of tensors each, and
                an index, as transformers writes them. They replace the folder's old weights at
                once. A larger tensor gets a file to itself.
            overwrite: Whether to write over a checkpoint where nothing can be built beside it, as
                on a raw drive. The old one is then lost even if the save fails. Elsewhere this
                changes nothing.
            capture: If this is false, the tensors are written from where they are, and `captured`
                waits for those writes. That suits tensors that are copies already. It also holds
                for whatever does not fit in the context's `capture_bytes`.
            progress: As for `Context.load`.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Saving`, whose `captured` is done once the tensors may change. Its result is the
            size of the file, or of all the files.

        Raises:
            TypeError: `state` holds something that cannot be saved.
            FileExistsError: The save must be in place, over a checkpoint, and `overwrite` is false.
            OSError: The target cannot be written. It is ESTALE if another process has begun to
                save shards to the same folder. For the other errors, see `Context.read`.
            Exception: The failure of an earlier save that nobody has retrieved. This save has then
                not begun, so call again.

        Example:
            ```python
            weights = {"weight": np.ones((4, 8), np.float32)}
            saving = ctx.save("step-1.safetensors", weights)
            await saving.captured
            weights["weight"] += 1  # Training may go on.
            await saving  # The checkpoint is durable.
            ```
        """
        return checkpoints.launch_save(
            self._dispatcher,
            target,
            state,
            metadata=metadata,
            max_shard_bytes=max_shard_bytes,
            overwrite=overwrite,
            capture=capture,
            progress=progress,
            options=request_keywords(
                priority, timeout, deadline, user_data, wait=wait, after=after
            ),
        )

    @defers_signals
    def checkpoints(self, folder: SourceLike, *, keep: int | None = 3) -> Checkpoints:
        """Take a folder as the checkpoints of a training run. This is no request, and does no IO.

        Args:
            folder: Its path or URI. The first save makes it. Other files in it are left alone.
            keep: How many whole steps to keep, or None for all.

        Returns:
            The `Checkpoints`, which has `save`, `latest`, `load` and `roll_back`.

        Raises:
            ValueError: `keep` is less than 1, or the context is closed.

        Example:
            ```python
            run = ctx.checkpoints("run-7", keep=3)
            await run.save(100, {"weight": np.ones(4), "step": 100})
            assert (await run.load())["step"] == 100
            ```
        """
        self._check_open()
        return Checkpoints(ContextReference(self), folder, keep)

    # Blocks

    @defers_signals
    def block_store(
        self,
        tiers: Tiers,
        layers: Sequence[Any] | int | str,
        *,
        namespace: str,
        private: bool = True,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> BlockStore:
        """Open a cache of blocks by key, such as a server's KV cache, with the blocks that it had.

        [`BlockStore`][gpuio.BlockStore] describes the tiers, eviction and restarts. If the opening
        is cancelled, the store is closed again.

        Args:
            tiers: The capacity of each tier by its source, from the fastest to the slowest. A
                source is a region or a folder: local, on a server, or in a bucket. A capacity is
                a count of bytes, or text such as "16GiB".
            layers: A list of arrays on GPUs or the host. A block is the same row of each, and has
                up to 2 GiB. There may be gaps between rows, and a row's axes may be permuted. If
                this is a size instead, each block is given as one buffer of up to that size.
            namespace: Whatever else decides a block's bytes, such as the model, its revision and
                the rank. A store gets no hit from one with another namespace, or with rows of
                another dtype, shape or order of axes. The number of rows and the device may differ.
            private: Whether a local folder's files are for this user alone, because blocks reveal
                prompts. They then have the mode 0600, in a folder of 0700. Otherwise they obey the
                umask. A server or a bucket sets its own permissions.
            priority, timeout, deadline, user_data: As for [any request][request-keywords]. They
                apply only to the opening.
            wait: This changes nothing, because a blocking context always waits for the opening.

        Returns:
            A `BlockStore`. Await it or enter it with `async with`; in a blocking context, use
            `with`.

        Raises:
            ValueError: A source cannot be a tier, a capacity is too small for one block, or a
                layer's rows have gaps within them.
            OSError: A tier cannot be opened. For the other errors, see `Context.read`.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            tiers = {"mem://localhost/kv?pin=true": "1MiB", "kv": "1GiB"}
            async with ctx.block_store(tiers, layers, namespace="llama-8b/tp0") as store:
                await store.put([b"a", b"ab"], [5, 6])
                assert await store.get([b"a", b"ab"], [0, 1]) == 2
            ```
        """
        self._check_open()
        options = request_keywords(priority, timeout, deadline, user_data)
        return BlockStore(ContextReference(self), tiers, layers, namespace, private, options)

    # Time, statistics and traces

    def time(self) -> float:
        """Read the clock that `deadline` and traces use.

        Returns:
            Seconds since an arbitrary moment. The clock never goes back.

        Example:
            ```python
            deadline = ctx.time() + 30  # Both reads must be done by then.
            await ctx.read("data.bin", bytearray(16), deadline=deadline)
            await ctx.read("data.bin", bytearray(16), offset=4096, deadline=deadline)
            ```
        """
        return self._dispatcher.clock()

    def stats(self) -> ContextStats:
        """Take a snapshot of what the context has done, and of the memory that it holds.

        Returns:
            A new dict, which converts to JSON. `ContextStats` lists its keys.

        Example:
            ```python
            await ctx.read("data.bin", bytearray(4096))
            assert ctx.stats()["bytes"] == 4096
            ```
        """
        return context_stats.snapshot(self._dispatcher)

    def trace(self, *, limit: int = 100_000) -> Trace:
        """Record the context's requests, from now until the trace is left or stopped.

        While no trace is open, nothing is recorded and no tracing code is called.

        Args:
            limit: How many records to keep. Beyond that, the oldest are dropped.

        Returns:
            A `Trace`. Enter it with a plain `with`, in an async context too.

        Raises:
            ValueError: `limit` is less than 1.

        Example:
            ```python
            with ctx.trace() as trace:
                await ctx.read("data.bin", bytearray(4096))
            assert [request.verb for request in trace.requests] == ["read"]
            trace.save("trace.json")  # Open this at ui.perfetto.dev.
            ```
        """
        trace = Trace(limit)
        trace._attach(self._dispatcher)
        return trace

    @defers_signals
    def _metadata_op(
        self, verb: str, given: Iterable[SourceLike], *keywords: Any, flags: tuple[bool, ...] = ()
    ) -> Outcome:
        """Call the transport's method `verb` with the target, the sources and the `flags`.

        The keywords are in the order of `Operation`'s.
        """
        sources, transports = zip(*map(self._dispatcher.resolve, given), strict=True)
        source, transport = sources[0], transports[0]
        if transports[-1] is not transport:
            raise ValueError(f"{source.text} and {sources[-1].text} are on different transports")
        op = Operation(self._dispatcher, verb, source.text, *keywords)
        method = getattr(transport, verb)
        return self._dispatcher.launch(
            op,
            io_ops.metadata_op,
            transport,
            source,
            lambda target: method(target, *sources, *flags),
        )


def _launch_transfer(
    op: Operation,
    transport: Transport,
    source: Source,
    mode: Mode,
    partial: bool = False,
    durable: bool = False,
    only_if_new: bool = False,
) -> Outcome:
    """Queue a read or a write by name, whose transfers are planned."""
    for gpu in transport.backing_gpus(source):  # Kernels may still be using a region's memory.
        op.follow_gpu(gpu)
    return op.core.launch(
        op, io_ops.transfer_by_name, transport, source, mode, partial, durable, only_if_new
    )


def _launch_list(
    core: Core,
    verb: str,
    given: Sequence[SourceLike],
    buffers: Any,
    where: tuple[Any, Any],
    keywords: tuple[Any, ...],
    durable: bool = False,
) -> Outcome:
    """Plan and queue a transfer with a list of sources. The keywords are in `Operation`'s order."""
    sources = SourceList(core, given)
    op = list_ops.ListOperation(core, verb, sources.label, *keywords)
    op.plan(sources.plan, verb == "write", buffers, where)
    if sources.is_short:
        list(sources.parse())
        sources.index()
    for gpu in sources.backing_gpus:
        op.follow_gpu(gpu)
    return core.launch(op, list_ops.transfer, sources, durable)
