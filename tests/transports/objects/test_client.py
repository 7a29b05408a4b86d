"""Plain requests, the environment, the library, and the client's lifetime."""

import asyncio
import base64
import errno
import gc
import importlib.util
import re
import subprocess
import weakref

import pytest

import gpuio
from gpuio._base.source import parse
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.transports.objects import _attempts, _libcurl
from gpuio.transports.objects._call import StoreCall
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._environment import _bypasses_proxy
from gpuio.transports.objects._messages import HttpRequest
from gpuio.transports.objects._web import WebStore
from tests.support import (
    LONG_S,
    ROOT,
    MiB,
    blank,
    noise,
    pass_deadlines,
    run_python,
    same,
    threads_and_descriptors,
    until,
)
from tests.transports.objects.proxy import FaultProxy, Reply, cut, drop, status


@pytest.fixture
def new_call(ctx, proxy):
    client = HttpClient(ctx._dispatcher, ReservedThread("gpuio-objects"))
    yield lambda: StoreCall(client, WebStore(client.host), parse(proxy.url), None)
    client.close()


@pytest.fixture
def send(new_call):
    return lambda request: asyncio.wrap_future(new_call().start(lambda call: call.send(request)))


@pytest.mark.parametrize("nbytes", [0, 100, 5 * MiB])
@pytest.mark.parametrize("method", ["PUT", "POST"])
async def test_a_body_is_sent_whole_at_every_attempt(send, proxy, method, nbytes):
    for fault in (status(503), drop("close"), status(307, {"Location": "/y"})):
        proxy.inject(fault)
    proxy.inject(status(201, {"ETag": '"1"'}, b"made"))
    body = noise(nbytes)
    response = await send(HttpRequest(method, f"{proxy.url}/x", {"X-Empty": ""}, body.data))
    assert (response.status, response.headers["etag"], response.body) == (201, '"1"', b"made")
    assert [seen.target for seen in proxy.seen] == ["/x", "/x", "/x", "/y"]
    for seen in proxy.seen:
        assert seen.method == method and same(seen.body, body) and seen.headers["x-empty"] == ""
        assert not seen.headers.keys() & {"expect", "content-type", "transfer-encoding"}


async def test_a_write_does_not_follow_a_redirect_that_would_make_it_a_read(send, proxy):
    proxy.inject(status(302, {"Location": "/y"}))
    with pytest.raises(OSError, match="HTTP 302"):
        await send(HttpRequest("PUT", f"{proxy.url}/x"))


async def test_a_head_has_no_body_and_a_body_has_a_limit(send, url, content):
    response = await send(HttpRequest("HEAD", url))
    assert (response.body, response.headers["content-length"]) == (b"", str(content.size))
    assert same((await send(HttpRequest("GET", url))).body, content)
    with pytest.raises(OSError, match="over 100 bytes"):
        await send(HttpRequest("GET", url, max_response_bytes=100))


async def test_a_header_cannot_add_another(send, proxy):
    with pytest.raises(OSError, match="'Authorization' holds a forbidden") as caught:
        await send(HttpRequest("GET", proxy.url, {"Authorization": "hush\r\nX-Added: 1"}))
    assert "hush" not in str(caught.value) and not proxy.seen


async def test_what_is_not_http_is_an_error(send, proxy):
    proxy.inject(lambda *_: Reply("abc"), times=None)
    with pytest.raises(OSError) as caught:
        await send(HttpRequest("GET", proxy.url))
    assert caught.value.errno == errno.EPROTO


async def test_an_interrupted_call_ends_only_once_its_body_is_free(new_call, proxy):
    proxy.inject(drop("stall"))
    call, body = new_call(), bytearray(100)
    future = call.start(lambda call: call.send(HttpRequest("PUT", proxy.url, body=body)))
    await until(lambda: proxy.seen)
    call.interrupt()
    assert future.exception(5).errno == errno.ECANCELED
    body.clear()  # This would raise if the engine still held the buffer.


async def test_an_old_signature_that_is_refused_is_made_again(ctx, proxy, url, monkeypatch):
    monkeypatch.setattr(_attempts, "SIGNATURE_REUSE_S", 0)
    proxy.inject(status(403))
    await ctx.read(url, blank(1))


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"])
async def test_each_usual_variable_names_a_proxy(ctx, proxy, url, monkeypatch, variable):
    with FaultProxy() as relay:
        relay.put("/data", b"relayed")
        monkeypatch.setenv(variable, relay.url.replace("//", "//me:word@"))
        await ctx.read(f"{url}?a=%2b%2B", out := blank(7))
    assert same(out, b"relayed") and not proxy.seen
    assert relay.seen[0].target == f"{url}?a=%2b%2B"
    assert relay.seen[0].headers["proxy-authorization"] == "Basic bWU6d29yZA=="


@pytest.mark.parametrize(
    "other", [{"no_proxy": "a.test,127.0.0.1"}, {"http_proxy": ""}, {"REQUEST_METHOD": "GET"}]
)
async def test_a_proxy_can_be_bypassed(ctx, url, monkeypatch, other):
    with FaultProxy() as relay:
        for name, value in {"HTTP_PROXY": relay.url, **other}.items():
            monkeypatch.setenv(name, value)
        await ctx.read(url, blank(7))
    assert not relay.seen


@pytest.mark.parametrize(
    ("origin", "matching", "others"),
    [
        (
            "https://a.b.test",
            "* A.b.test b.test .b.test *.b.test b.test:443",
            ". a b.test:80 x.a.b.test",
        ),
        ("http://ab.test:81", "ab.test:81 test", "b.test ab.test:8 10.0.0.0/8"),
        ("http://10.1.2.3", "10.1.2.3 10.0.0.0/8 10.1.2.3:80", "2.3 10.1.3.0/24 ::/0"),
        ("http://[::1]:81", "::1 [::1] [::1]:81 ::/64", "::2 0.0.0.0/0"),
    ],
)
def test_no_proxy_takes_hosts_domains_networks_and_ports(origin, matching, others):
    assert not _bypasses_proxy(origin, others.replace(" ", ", ").encode())
    assert all(_bypasses_proxy(origin, f"x,{entry}".encode()) for entry in matching.split())


@pytest.mark.parametrize(("code", "is_final"), [(403, True), (407, True), (502, False)])
async def test_https_asks_its_proxy_for_a_tunnel(ctx, proxy, url, monkeypatch, code, is_final):
    with FaultProxy() as relay:
        relay.inject(status(code), times=None)
        monkeypatch.setenv("HTTPS_PROXY", relay.url)
        with pytest.raises(OSError, match=rf"\b{code}\b") as caught:
            await ctx.read(url.replace("http", "https"), blank(7))
    assert (relay.seen[0].method, f"http://{relay.seen[0].target}") == ("CONNECT", proxy.url)
    assert isinstance(caught.value, PermissionError) == (len(relay.seen) == 1) == is_final


@pytest.mark.parametrize("given", ["http://me:hush@127.0.0.1:port", "htp://me:hush@127.0.0.1:0"])
async def test_a_malformed_proxy_is_not_repeated(ctx, url, monkeypatch, given):
    monkeypatch.setenv("http_proxy", given)
    with pytest.raises(OSError, match="proxy") as caught:
        await ctx.read(url, blank(7))
    assert "hush" not in str(caught.value)


async def test_a_password_need_not_be_valid_utf_8(ctx, proxy, url):
    await ctx.read(url.replace("//", "//me:\udcff%fe@"), blank(1))
    assert base64.b64decode(proxy.seen[0].headers["authorization"].split()[1]) == b"me:\xff\xfe"


READ_WITHOUT_THE_SYSTEMS_LIBRARY = """
    import sys, gpuio
    from gpuio.transports.objects import _libcurl
    _libcurl.SYSTEM_NAMES = ("libcurl-that-is-missing.so",)
    if sys.argv[2] == "no wheel":
        sys.modules["pycurl"] = None
    with gpuio.Context(blocking=True) as ctx:
        try:
            print(ctx.read(sys.argv[1], bytearray(5 << 20)))
        except gpuio.UnavailableError as error:
            print(error)
"""


def test_without_libcurl_the_error_says_what_to_install(url):
    assert "gpuio[curl]" in run_python(READ_WITHOUT_THE_SYSTEMS_LIBRARY, url, "no wheel")
    output = run_python(READ_WITHOUT_THE_SYSTEMS_LIBRARY, url, "", GPUIO_LIBCURL="libm.so.6")
    assert output == "GPUIO_LIBCURL names no usable libcurl: it has no curl_global_init"


@pytest.mark.skipif(not importlib.util.find_spec("pycurl"), reason="needs the extra curl")
def test_the_library_of_pycurl_stands_in_for_the_systems(proxy, content):
    url = proxy.put("/a%2fb", content)  # A recent libcurl would spell this with "%2F".
    assert run_python(READ_WITHOUT_THE_SYSTEMS_LIBRARY, url, "wheel") == str(5 * MiB)


def test_the_numbers_are_those_of_the_real_headers():
    def compiles(code):
        command = ["cc", "-fsyntax-only", "-w", "-xc", "-"]
        done = subprocess.run(command, input=f"#include <curl/curl.h>\n{code}", text=True)
        return not done.returncode

    if not compiles("_Static_assert(LIBCURL_VERSION_NUM >= 0x075700);"):
        pytest.skip("needs the headers of libcurl 7.87 or later")
    text = (ROOT / "transports/objects/csrc/libcurl.h").read_text()
    numbers = re.findall(r"(CURL\w+) = (\S+),", text)
    assert len(numbers) > 50
    assert compiles("".join(f"_Static_assert({name} == {value});" for name, value in numbers))
    assert _libcurl.load_libcurl().startswith("libcurl/")


async def test_a_closed_context_leaves_no_thread_or_descriptor(proxy, url):
    async def use():
        async with gpuio.Context() as ctx:
            await asyncio.gather(
                ctx.stat(url), ctx.read(url, blank(9)), ctx.read(url, blank(5 * MiB))
            )

    await use()
    gc.collect()
    before = threads_and_descriptors()  # This may count a few of the proxy's sockets.
    for _ in range(15):
        await use()
    await until(lambda: all(a <= b for a, b in zip(threads_and_descriptors(), before, strict=True)))


STALL = cut(9, then="stall")


@pytest.mark.parametrize("fault", [None, status(404), status(500), STALL])
async def test_a_read_that_has_ended_does_not_keep_its_buffer(ctx, proxy, url, fault, no_collector):
    if fault:
        proxy.inject(fault, times=None)
    request = ctx.read(url, out := blank(100), timeout=LONG_S)
    if fault is STALL:
        await until(lambda: proxy.seen)
        pass_deadlines(ctx)
    await until(request.done)
    assert bool(request.exception()) == bool(fault)
    buffer = weakref.ref(out)
    del request, out
    await until(lambda: buffer() is None)


def test_a_forked_child_reads_and_leaves_its_parent_s_connections_alone(proxy, url):
    program = """
        import os, sys, warnings, gpuio
        warnings.simplefilter("ignore")
        parent = gpuio.Context(blocking=True)
        parent.read(sys.argv[1], before := bytearray(100))
        if not (child := os.fork()):
            with gpuio.Context(blocking=True) as ctx:
                ctx.read(sys.argv[1], out := bytearray(100))
            del parent
            sys.exit(out != before)
        assert os.waitpid(child, 0)[1] == 0
        parent.read(sys.argv[1], before)
    """
    run_python(program, url)
    first, in_child, last = (seen.connection for seen in proxy.seen)
    assert first == last != in_child


def test_a_program_that_ends_during_a_read_exits_cleanly(url):
    program = """
        import sys, gpuio
        ctx = gpuio.Context(blocking=True)
        reads = [ctx.read(sys.argv[1], bytearray(8 << 20), wait=False) for _ in range(4)]
        reads[0].result()
    """
    run_python(program, url, seconds=20)


def test_connections_fit_a_low_limit_on_descriptors(proxy, url):
    program = """
        import resource, sys, gpuio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with gpuio.Context(blocking=True, threads=4) as ctx, ctx.open(sys.argv[1]) as handle:
            for read in [handle.read(bytearray(8 << 20), wait=False) for _ in range(12)]:
                read.result()
    """
    run_python(program, url)


def test_a_first_call_imports_only_its_scheme_on_the_caller_s_thread(no_cloud, proxy):
    program = """
        import sys, threading, gpuio
        class Witness:
            def find_spec(name, *_):
                if threading.current_thread() is threading.main_thread():
                    print(name)
        stores = {"s3://": gpuio.S3Settings(endpoint=sys.argv[1], anonymous=True)}
        with gpuio.Context(blocking=True, device="cpu", stores=stores) as ctx:
            sys.meta_path.insert(0, Witness)
            ctx.read("s3://bucket/key", bytearray(1))
    """
    proxy.put("/bucket/key", b"x")
    imported = {name.rpartition(".")[2] for name in run_python(program, proxy.url).split()}
    assert imported <= {
        *("objects", "_transport", "_scheme", "_bucket_uri"),
        *("background_import", "reserved_thread"),
    }
