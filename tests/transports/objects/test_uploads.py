"""Writes, handles and saves on the real server of each store, with faults on the way."""

import asyncio
import dataclasses
import errno
import itertools
import mmap
import random
import re
import threading
import time
import weakref

import numpy as np
import pytest
import safetensors.numpy

import gpuio
from gpuio.transports.objects import (
    _client,
    _part_layout,
    _parts,
    _upload,
    _upload_protocols,
    _write_order,
    _writer,
)
from gpuio.transports.objects._messages import HttpRequest
from gpuio.transports.objects._writer import UploadFile
from tests.gpu import GpuArray
from tests.support import (
    LONG_S,
    MiB,
    blank,
    noise,
    pass_deadlines,
    run_python,
    same,
    threads_and_descriptors,
    until,
)
from tests.transports.objects.proxy import Reply, cut, drop, status

pytestmark = pytest.mark.objects

PART = 5 * MiB
DATA = noise(3 * PART + 77)
TWO_PARTS = DATA[: PART + 1000]
SMALL = DATA[:100_000]


def only(*schemes):
    return pytest.mark.parametrize("bucket", schemes, indirect=True)


whole_and_in_parts = pytest.mark.parametrize("data", [SMALL, TWO_PARTS], ids=["whole", "parts"])


@pytest.fixture(autouse=True)
def _least_parts(monkeypatch):
    monkeypatch.setattr(_part_layout, "PART_BYTES", PART)


@pytest.fixture(autouse=True)
def _patient_cleanup(monkeypatch):
    """An abort that takes longer goes on in the background, while a test looks for its effect."""
    monkeypatch.setattr(_upload, "CLEANUP_S", 5)


@pytest.fixture
async def ctx(bucket, proxy):
    async with gpuio.Context(**bucket.behind(proxy)) as context:
        yield context


@pytest.fixture
def uri(bucket):
    return bucket.put("x", b"old")


@pytest.fixture
def live_parts(monkeypatch):
    """The memory of every part that has not been freed. `most` is the most that there have been."""
    alive, real = weakref.WeakSet(), _parts.Part.__init__
    alive.most = 0

    def make(part, *arguments):
        real(part, *arguments)
        alive.add(part.data.base.base.obj)
        alive.most = max(alive.most, len(alive))

    monkeypatch.setattr(_parts.Part, "__init__", make)
    return alive


def is_creation(seen):
    return "?uploads" in seen.target


def is_part(seen):
    return "partNumber=" in seen.target or "blockid=" in seen.target


def is_last(seen):
    """Whether this is the request that replaces the object."""
    return seen.method in ("PUT", "POST") and not is_part(seen) and not is_creation(seen)


def count(proxy, kind):
    return sum(map(kind, proxy.seen[:]))


def hold(proxy, when, times=None):
    """Keep requests from the server until the event that this returns is set."""
    released = threading.Event()

    def fault(_, forward):
        while not released.wait(0.05):
            if proxy.closing.is_set():
                return Reply(0, sent_bytes=-1)
        return forward()

    proxy.inject(fault, times, when)
    return released


def silence_the_commit(proxy, has_arrived):
    """Never answer the last request. Return an event that is set once the silence begins."""
    is_silent = threading.Event()

    def fault(seen, forward):
        reply = (cut(then="stall") if has_arrived else drop("stall"))(seen, forward)
        is_silent.set()
        return reply

    proxy.inject(fault, None, is_last)
    return is_silent


def discard_parts(proxy):
    """Accept an upload to S3 without storing it, which is much quicker."""
    proxy.inject(lambda *_: proxy.seen.clear() or Reply(200, {"etag": "e"}), None, is_part)
    proxy.inject(status(200, body=b"</CompleteMultipartUploadResult>"), None, is_last)


def unfinished(bucket):
    """Return the uploads of "x" that are neither completed nor aborted. Azure has no such thing."""
    if bucket.scheme == "s3":
        # Without a key, MinIO answers from a cache that all of its buckets share.
        listed = bucket.server.client.list_multipart_uploads(Bucket=bucket.name, Prefix="x")
        return listed.get("Uploads", [])
    pending = bucket.server.front.uploads.values() if bucket.scheme == "gs" else ()
    return [upload for upload in list(pending) if upload[0] == bucket.name]


def is_untouched(bucket):
    return bucket.keys() == ["x"] and bucket.get("x") == b"old" and not unfinished(bucket)


async def failure_of(request):
    with pytest.raises(OSError) as caught:
        await request
    return caught.value


def is_in_doubt(error):
    return _upload.UNKNOWN_OUTCOME in getattr(error, "__notes__", ())


# Bytes


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, DATA.size])
async def test_a_write_is_one_request_or_else_parts(bucket, ctx, proxy, uri, size):
    request = ctx.write(uri, DATA[:size], durable=True)
    assert await request == request.transferred == size
    assert same(bucket.get("x"), DATA[:size]) and not unfinished(bucket)
    assert count(proxy, is_last) == 1
    assert count(proxy, is_part) == (-(-size // PART) if size > PART else 0)
    assert size > PART or len(proxy.seen) == 1
    assert not size or request.route == (bucket.scheme, "libcurl", "upload", None)


async def test_a_gpu_buffer_is_written(bucket, ctx, uri):
    await ctx.write(uri, GpuArray(TWO_PARTS))
    assert same(bucket.get("x"), TWO_PARTS)
    assert 0 < ctx.stats()["memory"]["staging_bytes"] <= 128 * MiB


@whole_and_in_parts
async def test_an_awkward_key_is_written(bucket, ctx, data):
    await ctx.write(bucket.uri(key := "a b/+=%41&<é>?#"), data)
    assert bucket.keys() == [key] and same(bucket.get(key), data)


async def test_parts_go_at_once(ctx, proxy, uri):
    released, request = hold(proxy, is_part), ctx.write(uri, DATA)
    await until(lambda: count(proxy, is_part) == 4)
    released.set()
    await request


async def test_what_a_store_cannot_do_is_refused_before_any_request(bucket, ctx, proxy, uri):
    assert (await failure_of(ctx.write(uri, b"new", 0))).errno == errno.ENOTSUP
    assert (await failure_of(ctx.write(bucket.uri("folder/"), b"x"))).errno == errno.EISDIR
    assert (await failure_of(ctx.open(bucket.uri(), "w"))).errno == errno.EISDIR
    with pytest.raises(OSError, match="up to"):
        async with ctx.open(uri, "w") as handle:
            await handle.write(b"x", 1 << 50)
    with pytest.raises(OSError, match="cannot read"):
        async with ctx.open(uri, "w") as handle:
            await handle.read(blank(1))
    with pytest.raises(OSError, match="in place"):
        await ctx.array(uri, mode="w+", shape=(4,), dtype="u1", device="cpu")
    assert not proxy.seen and is_untouched(bucket)


@only("s3")
async def test_an_object_that_is_too_large_is_refused_at_once(ctx, proxy, uri, monkeypatch):
    limits = _upload_protocols.S3Protocol.limits._replace(object_bytes=PART)
    monkeypatch.setattr(_upload_protocols.S3Protocol, "limits", limits)
    assert (await failure_of(ctx.write(uri, TWO_PARTS))).errno == errno.EFBIG
    assert (await failure_of(ctx.save(uri, {"a": TWO_PARTS}))).errno == errno.EFBIG
    assert not proxy.seen


@whole_and_in_parts
async def test_a_missing_bucket_is_not_found(bucket, ctx, data):
    error = await failure_of(ctx.write(f"{bucket.scheme}://no-such-bucket/x", data))
    assert isinstance(error, FileNotFoundError) and not is_in_doubt(error)


@only("s3")
async def test_a_list_of_sources_creates_objects_but_patches_none(bucket, ctx):
    uris, rows = [bucket.uri("a"), bucket.uri("b")], DATA[:200].reshape(2, 100)
    await ctx.write_many(uris, rows, [0, 3])
    assert (await failure_of(ctx.write_many(uris, rows, [0, 0]))).errno == errno.ENOTSUP
    assert (bucket.get("a"), bucket.get("b")) == (bytes(rows[0]), bytes(3) + bytes(rows[1]))


@whole_and_in_parts
async def test_a_list_keeps_an_object_that_another_has_just_made(bucket, ctx, proxy, data):
    released, request = hold(proxy, is_last), ctx.write_many([bucket.uri("x")], data[None], [0])
    await until(lambda: count(proxy, is_last))
    bucket.put("x", b"old")
    released.set()
    if bucket.scheme == "gs" and data is TWO_PARTS:  # Google takes no condition for that.
        assert await request == data.size
    else:
        assert (await failure_of(request)).errno in (errno.ENOTSUP, errno.ESTALE)
        assert is_untouched(bucket)


@whole_and_in_parts
async def test_a_list_knows_its_own_object_after_a_lost_answer(bucket, ctx, proxy, data):
    proxy.inject(cut(then="reset"), 1, is_last)
    await ctx.write_many([bucket.uri("x")], data[None], [0])
    assert same(bucket.get("x"), data)


@only("s3")
async def test_a_list_works_on_a_store_without_conditions(bucket, ctx, proxy):
    refusal = status(501, body=b"<Error><Code>NotImplemented</Code></Error>")
    proxy.inject(refusal, None, lambda seen: "if-none-match" in seen.headers)
    await ctx.write_many([bucket.uri("x")], SMALL[None], [0])
    assert same(bucket.get("x"), SMALL)


@only("gs")
@whole_and_in_parts
async def test_google_is_told_not_to_serve_an_object_from_its_cache(ctx, proxy, uri, data):
    await ctx.write(uri, data)
    assert proxy.seen[0].headers["cache-control"] == "no-cache"


# Handles


@pytest.mark.parametrize("seed", range(2))
async def test_a_handle_writes_in_any_order_and_leaves_holes(bucket, ctx, uri, seed):
    rng, expected = random.Random(seed), np.zeros(DATA.size, np.uint8)
    cuts = sorted({0, DATA.size, *rng.sample(range(DATA.size), 30)})
    ranges = list(itertools.pairwise(cuts))
    ranges = [each for each in ranges[:-1] if not seed or rng.random() < 0.7] + ranges[-1:]
    rng.shuffle(ranges)
    async with ctx.open(uri, "w") as handle:
        for start, end in ranges:
            expected[start:end] = DATA[start:end]
            request = handle.write(rng.choice([GpuArray, np.array])(DATA[start:end]), start)
            if rng.random() < 0.5:
                await request
        assert bucket.get("x") == b"old"
    assert same(bucket.get("x"), expected)


async def test_a_hole_may_be_whole_parts_and_a_header_may_come_last(bucket, ctx, uri):
    async with ctx.open(uri, "w", durable=True) as handle:
        await handle.write(TWO_PARTS)
        await handle.write(b"end", 3 * PART, durable=True)
        await handle.write(b"header", 0)
        assert (await handle.stat()).size == 3 * PART + 3
    expected = b"header" + bytes(TWO_PARTS[6:]) + bytes(2 * PART - 1000) + b"end"
    assert same(bucket.get("x"), expected)


@only("s3")
@pytest.mark.parametrize("put", [np.array, GpuArray])
async def test_scattered_rows_are_written(bucket, ctx, uri, put):
    rows = DATA[: 30_000 * 400].reshape(30_000, 400)
    places = np.random.default_rng(0).permutation(len(rows))
    async with ctx.open(uri, "w") as handle:
        await handle.write_many(put(rows), places * 400)
    assert same(bucket.get("x"), rows[places.argsort()])


async def test_overwriting_an_uploaded_part_is_an_error(bucket, ctx, uri):
    with pytest.raises(OSError, match=f"Byte {PART + 5} has been written") as caught:
        async with ctx.open(uri, "w") as handle:
            await handle.write(DATA[: 2 * PART])
            await failure_of(handle.write(b"late", PART + 5))
    assert caught.value.errno == errno.ENOTSUP and is_untouched(bucket)


@only("s3")
async def test_writes_that_are_too_scattered_are_an_error(bucket, ctx, uri, live_parts):
    with pytest.raises(OSError, match="too scattered") as caught:
        async with ctx.open(uri, "w") as handle:
            await handle.write_many(blank(1000, 1), np.arange(1000) * PART)
    assert caught.value.errno == errno.ENOTSUP and is_untouched(bucket)
    assert live_parts.most * PART <= _upload.UNFILLED_BYTES + 2 * PART


@only("s3")
async def test_writes_in_order_are_never_too_scattered(bucket, ctx, proxy, uri, monkeypatch):
    """The context would let all the small ones pass the large ones."""
    monkeypatch.setattr(_upload, "UNFILLED_BYTES", 0)
    monkeypatch.setattr(_write_order, "SPAN_BYTES", 2 * PART)
    monkeypatch.setattr(_writer, "BULK_WINDOW_BYTES", PART)
    discard_parts(proxy)
    async with ctx.open(uri, "w") as handle:
        for start in range(0, 20 * TWO_PARTS.size, TWO_PARTS.size):
            handle.write(TWO_PARTS[:10], start)
            handle.write(TWO_PARTS[10:], start + 10)


@only("s3")
async def test_no_write_waits_for_one_that_was_cancelled(ctx, proxy, uri, monkeypatch):
    monkeypatch.setattr(_write_order, "SPAN_BYTES", 1)
    with pytest.raises(RuntimeError, match="a write was stopped"):
        async with ctx.open(uri, "w") as handle:
            writes = [handle.write(SMALL, n * SMALL.size) for n in range(4)]
            writes[1].cancel()
            await asyncio.wait_for(writes[3], 10)


@only("s3")
@pytest.mark.usefixtures("no_collector")
async def test_a_handle_lets_go_of_a_buffer_once_it_is_written(ctx, uri):
    async with ctx.open(uri, "w") as handle:
        alive = weakref.ref(buffer := TWO_PARTS.copy())
        await handle.write(buffer)
        del buffer
        await until(lambda: alive() is None)


@only("s3")
async def test_permuted_rows_are_written(bucket, ctx, uri, monkeypatch):
    monkeypatch.setattr(_write_order, "SPAN_BYTES", 1)
    rows = DATA[: 12 * MiB].reshape(-1, 64, 256).transpose(0, 2, 1)
    async with ctx.open(uri, "w") as handle:
        await handle.write_many(rows, np.arange(len(rows)) * 64 * 256, timeout=20)
    assert same(bucket.get("x"), rows.tobytes())


@only("s3")
async def test_a_handle_outlives_the_deadline_of_a_write(bucket, ctx, proxy, uri):
    released = hold(proxy, is_part)
    await ctx.stat(uri)
    async with ctx.open(uri, "w") as handle:
        buffer = DATA.copy()
        await handle.write(buffer, timeout=(seconds := 3.0))
        buffer[:] = 0
        await asyncio.sleep(seconds)
        released.set()
    assert same(bucket.get("x"), DATA)


# Checksums


def corrupt(seen, forward):
    reply = forward(dataclasses.replace(seen, body=bytes([seen.body[0] ^ 1]) + seen.body[1:]))
    if b"contentMD5 doesn't match" in reply.body:  # Azurite has another code for this than Azure.
        return Reply(reply.status, {}, reply.body.replace(b"InvalidOperation", b"Md5Mismatch"))
    return reply


@pytest.fixture(params=["md5", "crc32"])
def _checksum(request, bucket, monkeypatch):
    if request.param == "crc32":
        if bucket.scheme != "s3":
            pytest.skip("only AWS gets a CRC-32")
        monkeypatch.setattr(_upload_protocols.S3Protocol, "AWS_HOST", re.compile("127.0.0.1"))


@pytest.mark.parametrize(
    ("host", "is_aws"),
    [
        ("b.s3.amazonaws.com", True),
        ("s3-fips.us-east-1.amazonaws.com", True),
        ("b.s3.dualstack.cn-north-1.amazonaws.com.cn", True),
        ("ec2-192-0-2-1.compute-1.amazonaws.com", False),
        ("s3-lab-1.us-east-1.elb.amazonaws.com", False),
        ("s3.lab.test", False),
    ],
)
def test_only_s3_itself_gets_the_checksum_that_others_may_ignore(host, is_aws):
    """This sends nothing."""
    headers = _upload_protocols.S3Protocol(None).checksum(
        HttpRequest("GET", f"https://{host}"), b""
    )
    assert ("Content-MD5" not in headers) == is_aws


@whole_and_in_parts
@pytest.mark.usefixtures("_checksum")
async def test_the_store_refuses_a_corrupted_body_and_it_is_sent_again(
    bucket, ctx, proxy, uri, data
):
    def is_small_body(seen):
        return seen.method == "PUT" and 1000 <= len(seen.body) < PART

    proxy.inject(corrupt, None, is_small_body)
    assert (await failure_of(ctx.write(uri, data))).errno == errno.EIO
    assert is_untouched(bucket)
    proxy.heal()
    proxy.inject(corrupt, 2, is_small_body)
    await ctx.write(uri, data)
    assert same(bucket.get("x"), data)


# Failures, cancels and closes


async def test_each_step_is_retried(bucket, ctx, proxy, uri):
    for step in (is_creation, is_part, is_last):
        for fault in (status(503), drop(), status(500)):
            proxy.inject(fault, 1, step)
    proxy.inject(cut(), 1, is_part)
    await ctx.write(uri, TWO_PARTS)
    assert same(bucket.get("x"), TWO_PARTS) and not unfinished(bucket)


@pytest.mark.parametrize("step", [is_part, is_last])
async def test_a_write_that_is_refused_is_aborted(bucket, ctx, proxy, uri, step):
    proxy.inject(status(403, body=b"<Error><Code>NotForYou</Code></Error>"), 1, step)
    error = await failure_of(ctx.write(uri, TWO_PARTS))
    assert isinstance(error, PermissionError) and "NotForYou" in str(error)
    assert error.filename == uri and not is_in_doubt(error) and is_untouched(bucket)


@only("s3")
async def test_a_part_that_fails_after_its_write_fails_the_handle(bucket, ctx, proxy, uri):
    proxy.inject(status(403), 1, is_part)
    with pytest.raises(PermissionError):
        async with ctx.open(uri, "w") as handle:
            await handle.write(DATA[: 2 * PART])
    assert is_untouched(bucket)


@pytest.mark.parametrize("end", ["cancel", "deadline", "close"])
async def test_a_write_that_is_stopped_is_aborted(bucket, ctx, proxy, uri, end):
    await ctx.stat(uri)
    hold(proxy, lambda seen: is_part(seen) and len(seen.body) < PART)
    request = ctx.write(uri, TWO_PARTS, timeout=LONG_S if end == "deadline" else None)
    await until(lambda: count(proxy, is_part) == 2)
    if end == "cancel":
        request.cancel()
    elif end == "deadline":
        pass_deadlines(ctx)
    else:
        await ctx.__aexit__(KeyError, KeyError(), None)
    with pytest.raises(gpuio.DeadlineError if end == "deadline" else asyncio.CancelledError):
        await request
    assert is_untouched(bucket)


@only("s3", "gs")
@pytest.mark.parametrize("is_slow", [False, True])
async def test_a_cancel_during_the_creation_aborts(bucket, ctx, proxy, uri, monkeypatch, is_slow):
    monkeypatch.setattr(_upload, "CLEANUP_S", 0.05 if is_slow else 5)
    proxy.inject(cut(then=(answer := threading.Event())), 1, is_creation)
    request = ctx.write(uri, TWO_PARTS)
    await until(lambda: unfinished(bucket))
    request.cancel()
    await (until(request.done) if is_slow else asyncio.sleep(0.1))
    assert request.done() == is_slow
    answer.set()
    await ctx.aclose()
    assert is_untouched(bucket) and not count(proxy, is_part)


async def test_a_handle_that_is_left_open_is_aborted(bucket, ctx, proxy, uri):
    handle = await ctx.open(uri, "w")
    await handle.write(DATA[: 2 * PART])
    await until(lambda: count(proxy, is_part))
    with pytest.raises(RuntimeError, match="was not replaced"):
        await ctx.aclose()
    assert is_untouched(bucket)


@only("s3")
@pytest.mark.parametrize("is_late", [False, True])
async def test_an_abort_comes_after_a_part_that_was_arriving(ctx, proxy, uri, monkeypatch, is_late):
    def is_abort(seen):
        return seen.method == "DELETE"

    monkeypatch.setattr(_upload, "ANSWER_GRACE_S", 0.01 if is_late else 5)
    monkeypatch.setattr(_upload, "CLEANUP_S", 2 if is_late else 5)
    monkeypatch.setattr(_client, "CLOSE_WAITS_S", 20)
    released, request = hold(proxy, is_part), ctx.write(uri, TWO_PARTS)
    await until(lambda: count(proxy, is_part) == 2)
    request.cancel()
    await (until(request.done) if is_late else asyncio.sleep(0.1))
    assert count(proxy, is_abort) == is_late
    released.set()
    await ctx.aclose()
    assert count(proxy, is_abort) == 1 + is_late


@only("s3")
async def test_a_deadline_does_not_wait_long_for_a_silent_store(ctx, proxy, uri, monkeypatch):
    monkeypatch.setattr(_upload, "CLEANUP_S", 0.05)
    released, request = hold(proxy, lambda _: True), ctx.write(uri, TWO_PARTS, timeout=0.5)
    await until(request.done)
    assert isinstance(request.exception(), gpuio.DeadlineError)
    released.set()


@only("s3")
async def test_an_abort_that_fails_is_logged(bucket, ctx, proxy, uri, caplog):
    proxy.inject(status(403), None, lambda seen: not is_creation(seen))
    assert isinstance(await failure_of(ctx.write(uri, TWO_PARTS)), PermissionError)
    assert f"{uri}: an upload was not aborted" in caplog.text


@only("s3")
async def test_deadlines_at_any_moment_give_the_true_outcome(bucket, ctx, uri, monkeypatch):
    monkeypatch.setattr(_upload, "ANSWER_GRACE_S", 5)
    began = time.monotonic()
    await ctx.write(uri, TWO_PARTS)
    await ctx.write(uri, TWO_PARTS)
    seconds, versions = (time.monotonic() - began) / 2, {bytes(TWO_PARTS)}
    for number in range(12):
        request = ctx.write(uri, data := DATA[number:][: PART + 1], timeout=seconds * number / 8)
        try:
            await request
            versions = {bytes(data)}
        except gpuio.DeadlineError as error:
            versions |= {bytes(data)} if is_in_doubt(error) else set()
        is_expected = bucket.get("x") in versions
        assert is_expected
    await ctx.aclose()
    assert not unfinished(bucket)


# The outcome of the last request


@whole_and_in_parts
@pytest.mark.parametrize("times", [1, None])
async def test_a_commit_whose_answer_is_lost_has_succeeded(bucket, ctx, proxy, uri, data, times):
    proxy.inject(cut(then="reset"), times, is_last)
    await ctx.write(uri, data)
    assert same(bucket.get("x"), data) and not unfinished(bucket)


@whole_and_in_parts
async def test_a_commit_that_never_arrives_has_failed(bucket, ctx, proxy, uri, data):
    await ctx.write(uri, b"old")  # Another upload's token must not be taken for this one's.
    proxy.inject(drop(), None, is_last)
    error = await failure_of(ctx.write(uri, data))
    assert error.errno == errno.ECONNRESET and is_untouched(bucket)
    # Only an abort rules out that a request is still on its way.
    assert is_in_doubt(error) == (data is SMALL or bucket.scheme == "az")


@whole_and_in_parts
async def test_an_outcome_that_cannot_be_learnt_is_said_to_be_unknown(ctx, proxy, uri, data):
    proxy.inject(cut(), None, is_last)
    proxy.inject(status(403), None, lambda seen: seen.method == "HEAD")
    assert is_in_doubt(await failure_of(ctx.write(uri, data)))


@only("gs")
async def test_a_cache_s_answer_does_not_tell_the_outcome(ctx, proxy, uri):
    proxy.inject(cut(), 1, is_last)
    proxy.inject(status(200, {"Age": "9"}), None, lambda seen: seen.method == "HEAD")
    assert is_in_doubt(await failure_of(ctx.write(uri, TWO_PARTS)))


@only("s3")
async def test_a_store_gets_time_to_join_a_large_object(bucket, proxy, uri, monkeypatch):
    """The silence outlasts both a request's usual patience and that of a close."""
    monkeypatch.setattr(_upload, "JOINED_BYTES_PER_S", TWO_PARTS.size / 20)
    proxy.inject(lambda _, forward: time.sleep(2.5) or forward(), None, is_last)
    async with gpuio.Context(stall_timeout=1, **bucket.behind(proxy)) as ctx:
        saving = ctx.save(uri, TWO_PARTS)
        await until(lambda: count(proxy, is_last))
    assert await saving == len(bucket.get("x")) and count(proxy, is_last) == 1


@only("s3", "gs")
async def test_an_error_inside_a_200_is_an_error(bucket, ctx, proxy, uri):
    def inside_200(code):
        return status(200, body=f" \n <Error><Code>{code}</Code></Error>".encode())

    proxy.inject(inside_200("InvalidPart"), 1, is_last)
    error = await failure_of(ctx.write(uri, TWO_PARTS))
    assert "InvalidPart" in str(error) and not is_in_doubt(error) and is_untouched(bucket)
    for fault in (inside_200("InternalError"), status(200, body=b"  ")):
        proxy.inject(fault, 1, is_last)
    await ctx.write(uri, TWO_PARTS)
    assert same(bucket.get("x"), TWO_PARTS)


@only("s3")
async def test_an_upload_that_another_has_aborted_is_stale(bucket, ctx, proxy, uri):
    released, request = hold(proxy, is_last), ctx.write(uri, TWO_PARTS)
    await until(lambda: count(proxy, is_last))
    upload_id = unfinished(bucket)[0]["UploadId"]
    bucket.server.client.abort_multipart_upload(Bucket=bucket.name, Key="x", UploadId=upload_id)
    released.set()
    assert (await failure_of(request)).errno == errno.ESTALE and is_untouched(bucket)


@whole_and_in_parts
@pytest.mark.parametrize("has_arrived", [True, False])
async def test_a_deadline_during_the_commit_gives_the_true_outcome(
    bucket, ctx, proxy, uri, data, has_arrived, monkeypatch
):
    monkeypatch.setattr(_upload, "ANSWER_GRACE_S", 0.05)
    is_silent = silence_the_commit(proxy, has_arrived)
    request = ctx.write(uri, data, timeout=LONG_S)
    await until(is_silent.is_set)
    pass_deadlines(ctx)
    if has_arrived:
        assert await request == data.size and same(bucket.get("x"), data)
    else:
        error = await failure_of(request)
        assert isinstance(error, gpuio.DeadlineError) and is_untouched(bucket)
        assert is_in_doubt(error) == (data is SMALL or bucket.scheme == "az")


# Several writers


async def test_two_writers_never_mix_their_parts(bucket, ctx, proxy, uri):
    async with gpuio.Context(**bucket.options) as other:
        released, first = hold(proxy, is_last), ctx.write(uri, TWO_PARTS)
        await until(lambda: count(proxy, is_last))
        await other.write(uri, second := TWO_PARTS[::-1].copy())
        released.set()
    if bucket.scheme == "az":
        error = await failure_of(first)
        assert error.errno == errno.ESTALE and "another writer" in str(error)
        assert same(bucket.get("x"), second)
    else:
        await first
        assert same(bucket.get("x"), TWO_PARTS)


async def test_the_first_to_commit_has_none_of_a_later_writers_parts(bucket, ctx, proxy, uri):
    released, first = hold(proxy, is_last, 1), ctx.write(uri, TWO_PARTS)
    await until(lambda: count(proxy, is_last))
    proxy.inject(status(403), 1, is_last)
    with pytest.raises(PermissionError):
        async with ctx.open(uri, "w") as handle:
            await handle.write(TWO_PARTS[::-1].copy())
    released.set()
    await first
    assert same(bucket.get("x"), TWO_PARTS)


async def test_writes_of_one_context_to_one_key_all_succeed(bucket, ctx, uri):
    versions = [TWO_PARTS, SMALL, DATA[9:][: PART + 1], DATA[5:][: PART + 1]]
    requests = [ctx.write(uri, data) for data in versions]
    await asyncio.sleep(0.01)
    requests.pop(2).cancel()
    await asyncio.gather(*requests)
    assert any(same(bucket.get("x"), data) for data in versions)


# Saves


@pytest.mark.parametrize("capture_bytes", [0, 8 * MiB, 64 * MiB])
async def test_a_checkpoint_loads_again(bucket, proxy, capture_bytes):
    arrays = {f"t{n}": DATA[n:][: 1 + n * 9973] for n in range(50)}
    arrays |= {"wide": np.arange(1000.0), "strided": DATA[:1000:2]}
    state = {k: GpuArray(v) if k.endswith(("1", "4", "7")) else v for k, v in arrays.items()}
    uri = bucket.uri("run/c.safetensors")
    async with gpuio.Context(capture_bytes=capture_bytes, **bucket.behind(proxy)) as ctx:
        size = await ctx.save(uri, state)
        loaded = await ctx.load(uri, device="cpu", framework="numpy")
    stored = bucket.get("run/c.safetensors")
    assert size == len(stored) > 2 * PART
    for found in (loaded, safetensors.numpy.load(stored)):
        assert found.keys() == arrays.keys()
        assert all(np.array_equal(found[name], array) for name, array in arrays.items())


async def test_saves_are_captured_early_and_keep_their_order(bucket, ctx, proxy):
    uri, tensor = bucket.uri("c.npy"), TWO_PARTS.copy()
    released, first = hold(proxy, is_part, 2), ctx.save(uri, tensor)
    await first.captured
    tensor[:] = 7
    later = [ctx.save(uri, tensor), ctx.save(uri, np.arange(3))]
    await asyncio.gather(*(each.captured for each in later))
    await asyncio.sleep(0.2)
    assert not bucket.keys()
    released.set()
    await asyncio.gather(first, *later)
    assert (await ctx.load(uri, device="cpu", framework="numpy")).tolist() == [0, 1, 2]


@only("s3")
async def test_progress_waits_for_the_store(ctx, proxy, uri):
    released, reports = hold(proxy, is_creation), []
    saving = ctx.save(uri, {"a": DATA}, progress=lambda done, total: reports.append(done))
    await saving.captured
    await until(lambda: count(proxy, is_creation))
    await asyncio.sleep(0.3)
    assert not any(reports)
    released.set()
    size = await saving
    await until(lambda: reports[-1] == size)
    assert reports == sorted(reports)


@only("s3")
async def test_a_close_waits_for_an_upload_that_is_slow_but_moving(bucket, proxy, uri, monkeypatch):
    monkeypatch.setattr(_upload, "SENDING_BYTES", 1)
    monkeypatch.setattr(_upload, "MIN_SENDING_PARTS", 1)
    proxy.inject(lambda _, forward: time.sleep(0.3) or forward(), None, is_part)
    async with gpuio.Context(stall_timeout=1.5, **bucket.behind(proxy)) as ctx:
        handle = await ctx.open(uri, "w")
        await handle.write(b"x", 7 * PART)
        closing = asyncio.ensure_future(handle.__aexit__(None, None, None))
        await until(lambda: count(proxy, is_part))
    await closing
    assert len(bucket.get("x")) == 7 * PART + 1


@only("s3")
async def test_a_close_waits_for_the_retry_of_a_part_that_hangs(bucket, proxy, uri):
    proxy.inject(drop("stall"), 1, is_part)
    async with gpuio.Context(stall_timeout=2, **bucket.behind(proxy)) as ctx:
        saving = ctx.save(uri, TWO_PARTS)
    assert await saving == len(bucket.get("x"))


@only("s3")
@pytest.mark.parametrize("has_arrived", [True, False])
async def test_a_deadline_during_a_saves_commit_gives_the_true_outcome(
    ctx, proxy, uri, has_arrived
):
    is_silent = silence_the_commit(proxy, has_arrived)
    saving = ctx.save(uri, SMALL, timeout=LONG_S)
    await until(is_silent.is_set)
    pass_deadlines(ctx)
    if has_arrived:
        assert await saving > SMALL.size
    else:
        error = await failure_of(saving)
        assert isinstance(error, gpuio.DeadlineError) and is_in_doubt(error)


@only("s3")
async def test_a_close_gives_up_a_save_to_a_silent_store(bucket, proxy, uri):
    hold(proxy, is_part)
    ctx = gpuio.Context(stall_timeout=1, **bucket.behind(proxy))
    await ctx.stat(uri)
    saving = ctx.save(uri, {"a": TWO_PARTS})
    await until(lambda: count(proxy, is_part))
    await asyncio.gather(ctx.aclose(), return_exceptions=True)
    with pytest.raises(gpuio.StalledError, match="no progress"):
        await saving
    assert is_untouched(bucket)


# Memory and sharing


@only("s3")
@pytest.mark.parametrize("way", ["write", "handle", "save"])
@pytest.mark.usefixtures("no_collector")
async def test_memory_is_a_few_parts(bucket, proxy, uri, live_parts, monkeypatch, way):
    sending, threads = 2, 2
    monkeypatch.setattr(_upload, "SENDING_BYTES", 1)
    monkeypatch.setattr(_upload, "MIN_SENDING_PARTS", sending)
    discard_parts(proxy)
    data = np.zeros(40 * PART + 1, np.uint8)
    async with gpuio.Context(**bucket.behind(proxy), threads=threads) as ctx:
        if way == "handle":
            async with ctx.open(uri, "w") as handle:
                await asyncio.gather(*(handle.write(data[:MiB], n * MiB) for n in range(200)))
        else:
            await (ctx.write(uri, data) if way == "write" else ctx.save(uri, data))
        await until(lambda: not live_parts)
    # Besides those being sent, there are the first part and one that is being filled. A thread that
    # loses its core keeps one more, and the copier has an extra thread for small writes.
    copying, checksumming = threads + 1, threads
    assert live_parts.most <= sending + 2 + copying + checksumming


@only("s3")
@pytest.mark.usefixtures("no_collector")
async def test_a_failed_upload_leaves_nothing_behind(bucket, proxy, uri, live_parts):
    async with gpuio.Context(**bucket.behind(proxy)) as ctx:
        await ctx.write(uri, SMALL)
    await asyncio.sleep(0.1)
    before = threads_and_descriptors()
    async with gpuio.Context(**bucket.behind(proxy)) as ctx:
        for data, step in ((DATA, is_part), (TWO_PARTS, is_last), (SMALL, is_last)):
            proxy.inject(status(403), 1, step)
            await failure_of(ctx.write(uri, data))
            await until(lambda: not live_parts)
    await until(lambda: all(map(int.__le__, threads_and_descriptors(), before)))


@only("s3")
async def test_nothing_else_waits_behind_an_upload(bucket, ctx, proxy, uri, monkeypatch):
    monkeypatch.setattr(_upload, "SENDING_BYTES", 1)
    monkeypatch.setattr(_upload, "MIN_SENDING_PARTS", 1)
    hold(proxy, is_part)
    large, huge = bucket.put("large", TWO_PARTS), mmap.mmap(-1, 6 << 30, prot=mmap.PROT_READ)
    upload, handle = ctx.write(bucket.uri("huge"), huge), await ctx.open(bucket.uri("h"), "w")
    await until(lambda: count(proxy, is_part))
    small_writes = [handle.write(SMALL, n * SMALL.size) for n in range(300)]
    for priority in ("urgent", "normal"):
        await ctx.read(uri, blank(3), priority=priority, timeout=10)
        await ctx.read(large, blank(TWO_PARTS.size), priority=priority, timeout=10)
    await ctx.write(uri, b"new", priority="urgent", timeout=10)
    assert not upload.done() and not small_writes[0].done()
    upload.cancel()
    await handle.__aexit__(KeyError, KeyError(), None)


@only("s3")
async def test_slices_that_are_preempted_are_taken_up_again(bucket, ctx, proxy, uri, monkeypatch):
    monkeypatch.setattr(_upload, "SENDING_BYTES", 1)
    monkeypatch.setattr(_upload, "MIN_SENDING_PARTS", 1)
    starts, real = [], UploadFile.start
    monkeypatch.setattr(UploadFile, "start", lambda f, s: starts.append(s.start) or real(f, s))
    released, request = hold(proxy, is_part), ctx.write(uri, DATA)
    await until(lambda: count(proxy, is_part))
    earlier = ctx.write(bucket.uri("y"), TWO_PARTS, timeout=60)
    await until(lambda: PART in starts)
    released.set()
    await asyncio.gather(request, earlier)
    assert same(bucket.get("x"), DATA) and same(bucket.get("y"), TWO_PARTS)
    assert count(proxy, is_part) == 6


@only("s3")
def test_a_first_save_outlives_its_program_though_no_thread_can_start(bucket):
    """Python 3.12 refuses a thread at exit. Here the import of the client ends only then."""
    server = bucket.server
    run_python(
        """
        import atexit, sys, threading, numpy as np, gpuio
        from gpuio._runtime.background_import import BackgroundImport

        def refuse(_):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        def begin_exit():
            threading.Thread.start = refuse
            is_exiting.set()

        is_exiting, real = threading.Event(), BackgroundImport._import_all
        BackgroundImport._import_all = lambda self: (
            "calendar" in self.names and is_exiting.wait(), real(self)
        )
        atexit.register(begin_exit)
        ctx = gpuio.Context(blocking=True)
        ctx.save(sys.argv[1], np.ones(9 << 20, "u1"), wait=False).captured.result()
        """,
        bucket.uri("saved"),
        AWS_ENDPOINT_URL=server.url,
        AWS_ACCESS_KEY_ID=server.ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=server.SECRET_KEY,
    )
    assert bucket.keys() == ["saved"]


async def test_a_context_that_never_needs_its_client_leaves_no_thread():
    async with gpuio.Context() as ctx:
        with pytest.raises(ValueError, match="bucket's name"):
            ctx.stat("s3:///x")
        started = [each for each in threading.enumerate() if each.name == "gpuio-objects"]
    assert started and not started[-1].is_alive()


@only("s3")
def test_a_forked_child_writes_and_a_save_outlives_its_program(bucket, uri):
    server = bucket.server
    run_python(
        """
        import os, sys, numpy as np, gpuio
        ctx = gpuio.Context(blocking=True)
        with ctx.open(sys.argv[1] + "parent", "w") as handle:
            handle.write(np.ones(17 << 20, "u1"))
            if not os.fork():
                with gpuio.Context(blocking=True) as own:
                    own.write(sys.argv[1] + "child", bytes(9 << 20))
                os._exit(0)
            assert os.wait()[1] == 0
        ctx.save(sys.argv[1] + "saved", np.ones(9 << 20, "u1"), wait=False).captured.result()
        """,
        bucket.uri(),
        AWS_ENDPOINT_URL=server.url,
        AWS_ACCESS_KEY_ID=server.ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=server.SECRET_KEY,
    )
    assert bucket.keys() == ["child", "parent", "saved", "x"]
    assert same(bucket.get("parent"), b"\1" * (17 << 20))
