"""Reads from a real nginx."""

import asyncio
import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from gpuio.testing.conformance import TransportConformance
from gpuio.transports.objects import _environment
from tests.gpu import GpuArray
from tests.support import MiB, blank, run_python, same
from tests.transports.objects.nginx import make_certificate
from tests.transports.objects.proxy import FaultProxy, status

pytestmark = pytest.mark.objects


@pytest.fixture(params=["http", "https"])
def url(request, nginx, path):
    return (
        f"{nginx.url if request.param == 'http' else nginx.tls_url}/{path.parent.name}/{path.name}"
    )


async def test_a_read_by_name_gives_the_bytes(ctx, url, content):
    for size in (1, 5000, 3 * MiB, content.size - 7):
        out = blank(size)
        assert await ctx.read(url, out, offset=7) == size
        assert same(out, content[7 : 7 + size])


async def test_a_handle_reads_into_a_gpu(ctx, url, content):
    out = GpuArray(blank(content.size))
    async with ctx.open(url) as handle:
        assert (await handle.stat()).size == content.size
        await handle.read(out)
    assert same(out.get(), content)


class TestNginx(TransportConformance):
    @pytest.fixture
    def folder(self, nginx, tmp_path):
        self.root, self.url = tmp_path, f"{nginx.url}/{tmp_path.name}"
        self.seconds = itertools.count(1_000_000_000)
        return self.url

    async def put(self, ctx, source, data):
        path = self.root / unquote(source.removeprefix(f"{self.url}/"))
        path.with_name("new").write_bytes(data)
        # nginx makes its ETag of the size and the second of the last change.
        os.utime(path.with_name("new"), (next(self.seconds),) * 2)
        path.with_name("new").rename(path)


class TestNginxByTlsToAGpu(TestNginx):
    @pytest.fixture
    def folder(self, nginx, tmp_path):
        self.root, self.url = tmp_path, f"{nginx.tls_url}/{tmp_path.name}"
        self.seconds = itertools.count(1_000_000_000)
        return self.url

    def to_buffer(self, content):
        return GpuArray(content)

    def to_host(self, buffer):
        return buffer.get()


@pytest.mark.parametrize("kind", ["no-ranges", "no-etag", "gzip", "get-only"])
async def test_each_kind_of_server_gives_the_stored_bytes(ctx, nginx, path, content, kind):
    os.utime(path, (10**9, 10**9))
    url = f"{nginx.url}/{kind}/{path.parent.name}/{path.name}"
    out, rows, offsets = blank(5 * MiB), blank(3, 100), [9 * MiB, 5, 2 * MiB]
    assert await ctx.stat(url) == (content.size, 10**18, False)
    await ctx.read(url, out, 3 * MiB)
    async with ctx.open(url) as handle:
        await handle.read_many(rows, offsets)
    assert same(out, content[3 * MiB : 8 * MiB])
    assert same(rows, np.stack([content[at : at + 100] for at in offsets]))


async def test_an_empty_file_is_read_as_empty(ctx, nginx, tmp_path):
    (tmp_path / "empty").touch()
    url = f"{nginx.url}/{tmp_path.name}/empty"
    assert (await ctx.stat(url)).size == await ctx.read(url, blank(9), partial=True) == 0


async def test_a_large_read_verifies_the_certificates_of_its_own_connections(
    ctx, plain_network, tmp_path, monkeypatch, content
):
    (other := tmp_path / "other").mkdir()
    files = make_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    with FaultProxy(certificate=files) as server:
        async with ctx.open(server.put("/x", content)) as handle:
            server.tls.load_cert_chain(*make_certificate(other))
            with pytest.raises(OSError, match="certificate"):
                await handle.read(blank(6 * MiB))
    assert len(server.seen) == 1


async def test_a_certificate_that_is_not_trusted_is_refused(ctx, nginx, path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(OSError, match=r"certificate.*SSL_CERT_FILE") as caught:
        await ctx.read(f"{nginx.tls_url}/{path.parent.name}/{path.name}", blank(9))
    assert caught.value.errno == errno.EPROTO


async def test_a_certificate_for_another_name_is_refused(ctx, plain_network, tmp_path, monkeypatch):
    files = make_certificate(tmp_path, "DNS:other.test")
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    with FaultProxy(certificate=files) as server, pytest.raises(OSError, match="subject name"):
        await ctx.read(server.put("/x", b"x"), blank(1))
    assert not server.seen


@pytest.mark.parametrize(
    "variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"]
)
async def test_each_usual_variable_names_the_authorities(ctx, nginx, path, monkeypatch, variable):
    monkeypatch.delenv("SSL_CERT_FILE")
    bundle = Path(shutil.copy(nginx.certificate, path.parent))
    subprocess.run(["openssl", "rehash", path.parent], check=True)
    monkeypatch.setenv(variable, str(path.parent if variable.endswith("DIR") else bundle))
    await ctx.read(f"{nginx.tls_url}/{path.parent.name}/{path.name}", blank(9))


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("holder", ["folder", "bundle", "neither"])
async def test_a_bundle_is_read_only_if_the_folder_is_not_enough(
    ctx, nginx, path, monkeypatch, holder, is_default
):
    (folder := path.with_name("folder")).mkdir()
    bundle = make_certificate(path.parent)[0]
    if holder == "folder":
        bundle.write_text("Reading this would be an error.")
    if holder != "neither":
        shutil.copy(nginx.certificate, folder if holder == "folder" else bundle)
    subprocess.run(["openssl", "rehash", folder], check=True)
    if is_default:
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.setattr(_environment, "SYSTEM_BUNDLES", [str(bundle)])
        monkeypatch.setattr(_environment, "FOLDER_OF_BUNDLE", {str(bundle): str(folder)})
    else:
        monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
        monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    url = f"{nginx.tls_url}/{path.parent.name}/{path.name}"
    reads = (ctx.read(url, blank(size)) for size in (9, 9, 6 * MiB))
    outcomes = await asyncio.gather(*reads, return_exceptions=True)
    if holder == "neither":
        assert [error.errno for error in outcomes] == [errno.EPROTO] * 3
    else:
        assert outcomes == [9, 9, 6 * MiB]


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
async def test_a_bundle_that_is_named_shuts_out_the_system_s_authorities(
    ctx, nginx, path, monkeypatch, variable
):
    (folder := path.with_name("folder")).mkdir()
    shutil.copy(nginx.certificate, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    monkeypatch.setattr(_environment, "SYSTEM_BUNDLES", [str(nginx.certificate)])
    monkeypatch.setattr(_environment, "FOLDER_OF_BUNDLE", {str(nginx.certificate): str(folder)})
    if variable != "SSL_CERT_FILE":
        monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    monkeypatch.setenv(variable, str(make_certificate(path.parent)[0]))
    with pytest.raises(OSError, match="certificate") as caught:
        await ctx.read(f"{nginx.tls_url}/{path.parent.name}/{path.name}", blank(9))
    assert caught.value.errno == errno.EPROTO


async def test_a_redirect_from_https_to_http_is_refused(ctx, proxy, tmp_path, monkeypatch):
    files = make_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    with FaultProxy(certificate=files) as secure:
        secure.inject(status(302, {"Location": proxy.put("/x", b"x")}))
        with pytest.raises(OSError, match="not secure"):
            await ctx.read(f"{secure.url}/x", blank(1))
    assert not proxy.seen


def test_a_child_that_is_forked_during_handshakes_can_read(nginx, path):
    program = """
        import os, sys, threading, warnings, gpuio
        warnings.simplefilter("ignore")
        def read(nbytes):
            with gpuio.Context(blocking=True) as ctx:
                ctx.read(sys.argv[1], out := bytearray(nbytes))
            assert out == open(sys.argv[2], "rb").read(nbytes)
        def keep_reading():
            while not done.is_set():
                read(8 << 20)
        read(9)
        done = threading.Event()
        (thread := threading.Thread(target=keep_reading)).start()
        for _ in range(10):
            if not (child := os.fork()):
                read(2 << 20)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        thread.join()
    """
    run_python(program, f"{nginx.tls_url}/{path.parent.name}/{path.name}", path)
