"""What a server does when its disk, or the application's logging, fails."""

import errno
import logging
import os

import pytest

import gpuio
from gpuio.transports import Mode
from gpuio.transports.remote.wire import Kind
from tests.remote import RawClient, transfer_frame


@pytest.fixture
def fsync_fails_once(monkeypatch):
    """Fail once, as Linux does, which then treats the pages as written."""
    fsync = os.fsync

    def fail(fd):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)


async def test_a_failed_sync_sticks_to_a_remote_handle(ctx, server, path, fsync_fails_once):
    handle = await ctx.open(f"{server.url}/{path.name}", "r+")
    for _ in range(2):
        with pytest.raises(OSError, match="No space left"):
            await handle.write(b"new", durable=True)
    with pytest.raises(OSError, match="No space left"):
        await handle.aclose()


async def test_the_server_remembers_it_for_a_client_that_missed_the_answer(
    server, path, content, fsync_fails_once
):
    async with RawClient(server.url) as raw:
        handle, conn = await raw.open(path.name.encode(), Mode.REPLACE), await raw.data_connection()
        conn.post(transfer_frame(Kind.WRITE, handle, (0, 3)), b"new")
        assert (await conn.receive()).kind is Kind.DONE
        for kind in (Kind.SYNC, Kind.SYNC, Kind.COMMIT):
            reply = await raw.request(kind, handle=handle)
            assert (reply.kind, reply.count) == (Kind.ERROR, errno.ENOSPC)
    assert path.read_bytes() == content.tobytes()


async def test_a_refused_client_hears_why_though_logging_raises(ctx, tmp_path, caplog, monkeypatch):
    def broken(record):
        raise RuntimeError("a faulty filter")

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(logging.getLogger("gpuio.server"), "filters", [broken])
    async with gpuio.serve(ctx, tmp_path, token="word") as server:
        with pytest.raises(PermissionError, match="needs a token"):
            await ctx.list(server.url)
