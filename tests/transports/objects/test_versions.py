"""A read gives the stored bytes of one version, or an error."""

import dataclasses
import errno
import gzip

import numpy as np
import pytest

from gpuio.transports.objects._versions import parse_http_date
from tests.support import KiB, MiB, blank, noise, same
from tests.transports.objects.proxy import (
    LONG_AGO,
    Reply,
    cut,
    status,
    with_headers,
    without_request_headers,
)

LATER = "Mon, 07 Nov 1994 08:49:37 GMT"


async def fails_with(code, awaitable):
    with pytest.raises(OSError) as caught:
        await awaitable
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]


@pytest.mark.parametrize("change", ["replaced", "shortened", "removed"])
@pytest.mark.parametrize("heeds_conditions", [True, False])
async def test_a_handle_takes_no_byte_of_another_version(
    ctx, proxy, url, content, change, heeds_conditions
):
    if not heeds_conditions:
        proxy.inject(without_request_headers("if-match"), times=None)
    async with ctx.open(url) as handle:
        await handle.read(blank(100))
        assert proxy.seen[-1].headers["if-match"].startswith('"')
        proxy.put("/data", ~content if change == "replaced" else b"short")
        if change == "removed":
            proxy.objects.clear()
        await fails_with(errno.ESTALE, handle.read(out := blank(5 * MiB), 100))
        assert (await handle.stat()).size == content.size
    assert (out == 0xEE).all()


@pytest.mark.parametrize("changed_range", [0, 3])
async def test_a_read_by_name_never_mixes_versions(ctx, proxy, url, content, changed_range):
    def replace(seen, forward):
        proxy.put("/data", ~content)
        return forward()

    await ctx.read(url, blank(1))
    for _ in range(10):
        proxy.put("/data", content)
        proxy.inject(replace, when=lambda seen: seen.range[0] == changed_range * MiB)
        try:
            await ctx.read(url, out := blank(8 * MiB))
        except OSError as error:
            assert error.errno == errno.ESTALE
        else:
            assert same(out, content[: 8 * MiB]) or same(out, ~content[: 8 * MiB])


async def test_a_body_is_not_resumed_from_another_version(ctx, proxy, url, content):
    def cut_and_replace(seen, forward):
        reply = cut(1000)(seen, forward)
        proxy.put("/data", ~content)
        return reply

    proxy.inject(cut_and_replace)
    await fails_with(errno.ESTALE, ctx.read(url, blank(64 * KiB)))


@pytest.mark.parametrize("etag", ['W/"same"', None])
async def test_without_a_strong_etag_the_time_tells_versions_apart(ctx, proxy, url, content, etag):
    proxy.inject(with_headers(etag=etag), times=None)
    async with ctx.open(url) as handle:
        await handle.read(out := blank(5 * MiB))
        proxy.inject(with_headers(last_modified=LATER), times=None)
        await fails_with(errno.ESTALE, handle.read(out, 1))
    assert same(out, content[: 5 * MiB])
    assert not any("if-match" in seen.headers for seen in proxy.seen)


async def test_mirrors_may_differ_in_their_times_if_their_etags_agree(ctx, proxy, url, content):
    await ctx.read(url, blank(1))
    proxy.inject(with_headers(last_modified=LATER), None, lambda seen: seen.range[0] // MiB % 2)
    await ctx.read(url, out := blank(8 * MiB))
    assert same(out, content[: 8 * MiB])


async def test_a_time_is_not_trusted_until_its_second_is_over(ctx, proxy, url):
    proxy.inject(with_headers(etag=None), times=None)
    proxy.inject(with_headers(date=LONG_AGO))
    began = ctx.time()
    async with ctx.open(url):
        assert len(proxy.seen) == 2 and ctx.time() - began > 0.9


@pytest.mark.parametrize("etag", ['W/"same"', None])
@pytest.mark.parametrize("is_known_server", [True, False])
async def test_without_a_validator_all_bytes_come_from_one_response(
    ctx, proxy, url, content, etag, is_known_server
):
    def never_the_same(_, forward):
        reply = forward()
        return dataclasses.replace(reply, body=bytes([next(numbers)]) * len(reply.body))

    if is_known_server:
        await ctx.read(url, blank(1))
    numbers = iter(range(200))
    proxy.inject(with_headers(etag=etag, last_modified=None), times=None)
    proxy.inject(never_the_same, times=None)
    proxy.inject(cut(MiB), when=lambda seen: seen.range[1] - seen.range[0] > 2 * MiB)
    assert await ctx.read(url, out := blank(12 * MiB), partial=True) == content.size
    assert np.ptp(out[: content.size]) == 0
    await ctx.read_many(url, rows := blank(2, 9), [8 * MiB, 0])
    assert np.ptp(rows) == 0

    await fails_with(errno.ENOTSUP, ctx.read_many(url, rows, [4, 0]))  # They overlap.
    await fails_with(errno.ENOTSUP, ctx.open(url))


@pytest.mark.parametrize("is_known_server", [True, False])
async def test_a_server_that_ignores_ranges_is_asked_for_few_copies(
    ctx, proxy, url, content, is_known_server
):
    if is_known_server:
        await ctx.read(url, blank(1))
    proxy.inject(cut(4 * MiB), when=lambda seen: seen.range[1] - seen.range[0] > 2 * MiB)
    proxy.inject(without_request_headers("range"), times=None)
    await (request := ctx.read(url, out := blank(6 * MiB), 2 * MiB + 1))
    assert request.route.path == "sequential" and "ignores Range" in request.route.reason
    assert same(out, content[2 * MiB + 1 :][: 6 * MiB])
    assert sum(seen.range[1] - seen.range[0] > MiB for seen in proxy.seen) == 2


async def test_a_server_that_begins_to_ignore_ranges_gives_the_right_bytes(
    ctx, proxy, url, content
):
    async with ctx.open(url) as handle:
        proxy.inject(without_request_headers("range"), None, lambda seen: seen.range[0] > 3 * MiB)
        await handle.read(out := blank(8 * MiB), 5)
    assert same(out, content[5:][: 8 * MiB])


async def test_a_server_may_send_less_than_it_is_asked_for(ctx, proxy, url, content):
    def at_most_300_kib(seen, forward):
        first, last = seen.range
        headers = {**seen.headers, "range": f"bytes={first}-{min(last, first + 300 * KiB)}"}
        return forward(dataclasses.replace(seen, headers=headers))

    proxy.inject(at_most_300_kib, times=None)
    await ctx.read(url, out := blank(content.size))
    assert same(out, content)


@pytest.mark.parametrize(
    "headers",
    [
        {"content_range": "bytes 11-110/{size}"},
        {"content_range": "bytes 0-99/{size}"},
        {"content_range": "bytes 10-110/{size}", "content_length": "101"},
        {"content_range": "bytes 10-109/*"},
        {"content_range": "bytes 10-109/109"},
        {"content_range": "bytes 10-109/99999999999999999999999"},
        {"content_range": "items 10-109/{size}"},
        {"content_range": None},
        {"content_length": "99"},
    ],
)
async def test_no_byte_of_a_wrong_range_is_used(ctx, proxy, url, content, headers):
    headers = {name: value and value.format(size=content.size) for name, value in headers.items()}
    proxy.inject(with_headers(**headers), times=None)
    await fails_with(errno.EPROTO, ctx.read(url, out := blank(100), 10))
    assert (out == 0xEE).all()


def in_chunks(change):
    def fault(_, forward):
        reply = forward()
        body = change(bytes(reply.body))
        chunked = b"%x\r\n%s\r\n0\r\nTrailer: 1\r\n\r\n" % (len(body), body)
        return Reply(reply.status, reply.headers | {"transfer-encoding": "chunked"}, chunked)

    return fault


async def test_a_chunked_range_is_held_to_its_length(ctx, proxy, url, content):
    proxy.inject(in_chunks(lambda body: body[:50]))
    proxy.inject(in_chunks(bytes), when=lambda seen: seen.range[0] == 60)
    await ctx.read(url, out := blank(100), 10)
    assert same(out, content[10:110])
    proxy.inject(in_chunks(lambda body: b"extra" + body))
    await fails_with(errno.EPROTO, ctx.read(url, out, 10))


async def test_an_object_of_unknown_length_is_refused(ctx, proxy, url):
    proxy.inject(without_request_headers("range"), times=None)
    proxy.inject(in_chunks(bytes), times=None)
    await fails_with(errno.ENOTSUP, ctx.read(url, blank(100)))


@pytest.mark.parametrize("code", [201, 204, 304])
async def test_another_status_is_no_data(ctx, proxy, url, code):
    proxy.inject(status(code), times=None)
    await fails_with(errno.EIO, ctx.read(url, blank(100)))
    await fails_with(errno.EIO, ctx.stat(url))


@pytest.mark.parametrize("can_send_stored", [True, False])
async def test_a_server_that_inflates_gives_the_stored_bytes_or_an_error(
    ctx, proxy, can_send_stored
):
    def as_google_does(seen, forward):
        marks = {"x-goog-stored-content-encoding": "gzip"}
        if "gzip" in seen.headers["accept-encoding"] and can_send_stored:
            reply = forward()
            return dataclasses.replace(
                reply, headers=reply.headers | marks | {"content-encoding": "gzip"}
            )
        return Reply(200, marks | {"etag": 'W/"1"', "last-modified": LONG_AGO}, plain)

    plain = bytes(noise(3 * MiB) & 15)
    url = proxy.put("/x.gz", stored := gzip.compress(plain, 1))
    proxy.inject(as_google_does, times=None)
    for nbytes in (100, len(stored) - 5):
        out = blank(nbytes)
        if can_send_stored:
            await ctx.read(url, out, 5)
            assert same(out, stored[5:][:nbytes]) and (await ctx.stat(url)).size == len(stored)
        else:
            await fails_with(errno.ENOTSUP, ctx.read(url, out, 5))
            assert (out == 0xEE).all()


async def test_a_range_of_an_inflated_object_is_not_kept(ctx, proxy, url, content):
    def inflate(seen, forward):
        reply = forward()
        headers = reply.headers | {"x-goog-stored-content-encoding": "gzip"}
        if seen.headers["accept-encoding"] == "gzip":
            return Reply(206, headers | {"content-encoding": "gzip"}, reply.body)
        return Reply(206, headers, bytes(len(reply.body)))

    proxy.inject(inflate, times=None)
    await ctx.read(url, out := blank(100), 5)
    assert same(out, content[5:105])


def test_a_date_may_have_any_of_the_three_forms_of_http():
    forms = "Sun, 06 Nov 1994 {} GMT", "Sunday, 06-Nov-94 {} GMT", "Sun Nov  6 {} 1994"
    assert {parse_http_date(form.format("08:49:37")) for form in forms} == {784111777}
    for bad in ("", "soon", "06 anF 1994 08:49:37 GMT", f"06 Nov {10**30} 08:49:37 GMT"):
        assert parse_http_date(bad) is None
