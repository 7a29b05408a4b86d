"""The `File` that builds a replacement for an object.

Each slice is a coroutine on the client's thread, which copies its bytes into the upload's parts. It
is done once they are there, as a write to a file is once it is in the page cache. But near the end
of an object whose size is known, it also waits until its parts have been sent, so that the
request's progress does not reach the end long before the bytes do.

Writes have another `Target` than reads, of the same name, and so another queue.
"""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from gpuio._base.source import file_in
from gpuio.device import status_error
from gpuio.transports import File, Route, Slice, Soon, Source, Stat, Target, Transfer
from gpuio.transports.objects import _upload_protocols
from gpuio.transports.objects._bucket_store import BucketStore
from gpuio.transports.objects._bucket_uri import names_folder
from gpuio.transports.objects._call import StoreCall, start_call
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._part_layout import PartLayout
from gpuio.transports.objects._parts import Part
from gpuio.transports.objects._reader import SORT_AT_ONCE_PIECES, UNPINNED, by_offset
from gpuio.transports.objects._store import ObjectStore
from gpuio.transports.objects._unfinished_uploads import abort_unfinished
from gpuio.transports.objects._upload import Upload, UploadResources
from gpuio.transports.objects._write_order import WriteOrder

SMALL_WINDOW_BYTES, BULK_WINDOW_BYTES = 256 << 20, 1 << 30
"""These differ from the windows of reads, so the context gives a target's writes a queue of their
own. There, slices that wait for memory take no read's place."""
SLICES_PER_LANE = 256
MAX_CHUNK_PIECES = 8192


class Uploader:
    """Opens one store's replacements. It is used under the context's lock."""

    def __init__(self, client: HttpClient, store: ObjectStore) -> None:
        self.client, self.store = client, store
        self.queues: dict[tuple[str, str], dict[UploadFile, None]] = {}
        """For each name, the files that take turns because they would discard each other's parts.

        A handle takes no turn, since it may stay open for as long as it likes."""
        self.open_tokens: dict[tuple[str, str], set[str]] = {}
        """For each name, the tokens of the uploads that have not been closed."""
        self._protocol: type[_upload_protocols.UploadProtocol]
        self._protocol = getattr(_upload_protocols, store.upload_protocol)
        self._resources = UploadResources(client.host.options.threads)

    def open(self, target: str, source: Source, size: int) -> File:
        if names_folder(source):
            raise status_error(errno.EISDIR)
        protocol = self._protocol(self.store)
        upload = Upload(self.client, self.store, protocol, self._resources, target, source, size)
        file = UploadFile(self, upload, target, source)
        self.open_tokens.setdefault(file.name, set()).add(upload.token)
        if protocol.shares_parts and size:
            queue = self.queues.setdefault(file.name, {})
            file.order.is_paused, queue[file] = bool(queue), None
        return file

    def discard_unfinished(
        self, target: str, folder: Source, is_leftover: Callable[[str], bool]
    ) -> Soon[None]:
        """As `Transport.discard_unfinished`."""
        store = self.store
        if not issubclass(self._protocol, _upload_protocols.MultipartProtocol):
            return None
        assert isinstance(store, BucketStore)

        def may_abort(name: str) -> bool:
            return (target, file_in(folder, name).path) not in self.open_tokens and is_leftover(
                name
            )

        return start_call(
            self.client, store, folder, lambda call: abort_unfinished(store, call, may_abort)
        )

    def close(self) -> None:
        """Call this without the lock, once the client has been closed."""
        self._resources.close()


class UploadFile(File):
    """A replacement. Nothing of it can be seen in the store before `commit`."""

    def __init__(self, uploader: Uploader, upload: Upload, target: str, source: Source) -> None:
        self.target = Target(target, SMALL_WINDOW_BYTES, BULK_WINDOW_BYTES, SLICES_PER_LANE)
        self.name = target, source.path
        self._uploader, self._upload, self._source = uploader, upload, source
        self._host = uploader.client.host
        self._route = Route(source.scheme, "libcurl", "upload")
        self.order = WriteOrder(uploader.client)

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        if not transfer.write:
            raise OSError(errno.ENOTSUP, "A store cannot read an object that is being uploaded")
        self._upload.layout.check_fit(transfer.end_offset())
        admitted = self.order.admit(self._host.caller)
        if transfer.count <= SORT_AT_ONCE_PIECES:
            route = self._sort(transfer)
            return _after(admitted, route) if admitted else route

        async def sort_and_wait(call: StoreCall) -> Route:
            route = await call.blocking(self._sort, transfer)
            if admitted:
                await asyncio.wrap_future(admitted)
            return route

        return self._new_call().start(sort_and_wait)

    def start(self, slice_: Slice) -> None:
        host, upload, transfer = self._host, self._upload, slice_.transfer
        write = slice_.state = _SliceWrite(self._new_call(), upload, slice_)

        def report(done: Future[None]) -> None:
            error = done.exception()
            assert error is None or isinstance(error, Exception)
            slice_.state = None
            if upload.is_unpinned:
                transfer.route = transfer.route._replace(reason=UNPINNED)
            # After a stop, the upload's failure comes up again in the next slice or the commit.
            host.finished(slice_, write.copied_bytes, False, None if write.is_stopped else error)
            self.order.on_slice_finished()

        running = write.call.start(write.run)
        running.add_done_callback(lambda done: host.post(lambda: report(done)))

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _SliceWrite):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _SliceWrite) else 0

    def stat(self) -> Stat:
        return Stat(self._upload.size, time.time_ns(), False)

    def sync(self) -> None:
        """There is nothing to do: a store makes an object durable before it confirms the commit."""
        self._upload.raise_if_failed()

    def commit(self, durable: bool) -> Future[None]:
        return self._commit(must_be_new=False)

    def commit_new(self, durable: bool) -> Future[None]:
        return self._commit(must_be_new=True)

    def close(self) -> Soon[None]:
        self.order.clear()
        self._end_turn()
        upload, open_tokens = self._upload, self._uploader.open_tokens
        open_tokens.get(self.name, set()).discard(upload.token)
        if not open_tokens.get(self.name):
            open_tokens.pop(self.name, None)
        if upload.is_committed:
            return None
        client, store = self._uploader.client, self._uploader.store
        return StoreCall(client, store, self._source, None).start(lambda _: upload.close())

    def _commit(self, must_be_new: bool) -> Future[None]:
        call, upload = self._new_call(), self._upload

        def stop() -> None:
            asyncio.get_running_loop().call_later(upload.delay_before_stop(), call.interrupt)

        running = call.start(lambda _: upload.commit(call.priority, must_be_new))
        return _CommitFuture(running, lambda: call.client.call_soon(stop))

    def _end_turn(self) -> None:
        queue = self._uploader.queues.get(self.name, {})
        if self not in queue:
            return
        del queue[self]
        if not queue:
            del self._uploader.queues[self.name]
            return
        following = next(iter(queue)).order
        following.is_paused = False
        following.admit_waiting()

    def _new_call(self) -> StoreCall:
        uploader = self._uploader
        return StoreCall(uploader.client, uploader.store, self._source, self._host.caller)

    def _sort(self, transfer: Transfer) -> Route:
        """Put the pieces in the object's order, so that they fill one part after another."""
        if transfer.table is None:
            transfer.state = np.array([[transfer.offset], [transfer.address], [transfer.nbytes]])
        else:
            transfer.state = by_offset(transfer.table)
        return self._route


class _CommitFuture(Future[None]):
    """A cancel only asks the commit to stop. The future ends once the outcome is known."""

    def __init__(self, running: Future[None], stop: Callable[[], object]) -> None:
        super().__init__()
        self._stop: Callable[[], object] | None = stop
        running.add_done_callback(self._end)

    def cancel(self) -> bool:
        if stop := self._stop:
            self._stop = None
            stop()
        return False

    def _end(self, running: Future[None]) -> None:
        self._stop = None
        if error := running.exception():
            self.set_exception(error)
        else:
            self.set_result(None)


class _SliceWrite:
    """One slice. Its positions are those of the transfer's sorted table."""

    def __init__(self, call: StoreCall, upload: Upload, slice_: Slice) -> None:
        transfer, gpus = slice_.transfer, call.client.host.gpus
        assert isinstance(transfer.state, np.ndarray)
        self.call, self._upload, self._table = call, upload, transfer.state
        self.is_stopped = False
        self.copied_bytes = 0
        """How many of its first bytes are in parts, once `run` has ended."""
        self._start, self._end, self._is_small = slice_.start, slice_.end, slice_.urgent
        self._staging = gpus.staging(transfer.device) if transfer.device >= 0 else None
        self._chunks: list[tuple[int, Part | None]] = []
        """Each chunk's size, and its part if the slice will wait for that to be sent."""

    # Under the context's lock

    def stop(self) -> None:
        self.is_stopped = True
        self.call.interrupt()

    def moved(self) -> int:
        return sum(
            nbytes * part.sent_bytes() // part.nbytes if part else nbytes
            for nbytes, part in self._chunks[:]
        )

    # On the client's thread

    async def run(self, call: StoreCall) -> None:
        upload, copies = self._upload, []
        try:
            async with upload.writing:
                for index, table in _chunks_of(self._table, self._start, self._end, upload.layout):
                    arguments = self._staging, self._is_small, call.priority
                    part, copied = await upload.write(index, table, *arguments)
                    copies.append(copied)
                    self.copied_bytes += (nbytes := int(table[2, -1]))
                    self._chunks.append((nbytes, part if self._waits_for(part) else None))
        finally:
            # This is the buffer guarantee: no cancel ends the slice while a copy reads its memory.
            while not all(copied.done() for copied in copies):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait(copies)
        sending = [part.sending for _, part in self._chunks if part and part.sending]
        if sending and not self.is_stopped:
            await asyncio.wait(sending)
        upload.raise_if_failed()

    def _waits_for(self, part: Part) -> bool:
        size, limit_bytes = self._upload.layout.size, self._upload.sending_limit(part.nbytes)
        return bool(size) and part.is_full and size - part.start <= limit_bytes


def _after(admitted: Future[None], route: Route) -> Future[Route]:
    """Return a future of the route, which ends once the other has. It can be cancelled."""
    chosen = Future[Route]()

    def end(_: object) -> None:
        if chosen.set_running_or_notify_cancel():
            chosen.set_result(route)

    admitted.add_done_callback(end)
    return chosen


def _chunks_of(
    table: NDArray[np.int64], start: int, end: int, layout: PartLayout
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Cut the positions from `start` to `end` of a sorted `Transfer.table` into chunks.

    Yield the index of each chunk's part, and its own table, with offsets from that part's start.
    """
    offsets, _, ends = table
    while start < end:
        first = int(ends.searchsorted(start, "right"))
        skipped = start - (int(ends[first - 1]) if first else 0)
        index = layout.index_at(int(offsets[first]) + skipped)
        part_start, part_end = layout.extent(index)
        past = min(offsets.searchsorted(part_end), ends.searchsorted(end) + 1)
        chunk = table[:, first : min(int(past), first + MAX_CHUNK_PIECES)].copy()
        chunk[:2, 0] += skipped
        chunk[0] -= part_start
        chunk[2] -= start
        before_last = int(chunk[2, -2]) if chunk.shape[1] > 1 else 0
        room = part_end - part_start - int(chunk[0, -1])
        chunk[2, -1] = nbytes = min(int(chunk[2, -1]), before_last + room, end - start)
        yield index, chunk
        start += nbytes
