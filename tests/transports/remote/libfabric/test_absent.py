"""What happens without libfabric, or when nobody asks for it. These tests run everywhere."""

import pytest

import gpuio
from gpuio.transports.remote import backends
from tests.support import blank, run_python


async def test_without_the_binding_a_request_says_what_to_install(ctx, remote, path, monkeypatch):
    monkeypatch.setattr(backends, "binding_path", lambda: None)
    source, before = f"{remote}/{path.name}?via=libfabric", path.read_bytes()
    for call in (ctx.read, ctx.write):
        with pytest.raises(gpuio.UnavailableError, match=r"built without libfabric.*libfabric-dev"):
            await call(source, blank(9))
    assert path.read_bytes() == before


async def test_a_request_says_what_to_install_on_a_server_without_libfabric(ctx, path, monkeypatch):
    monkeypatch.setattr(backends, "binding_path", lambda: "wherever")
    async with gpuio.serve(ctx, path.parent, libfabric=False) as server:
        with pytest.raises(gpuio.UnavailableError, match=r"server offers no libfabric.*install"):
            await ctx.read(f"{server.url}/{path.name}?via=libfabric", blank(9))
        assert await ctx.read(f"{server.url}/{path.name}", blank(9)) == 9


def test_neither_end_loads_it_unless_it_is_asked_for(path):
    program = """
        import os, sys, gpuio
        folder, name = os.path.split(sys.argv[1])
        with gpuio.Context() as ctx, gpuio.serve(ctx, folder) as server:
            ctx.read(f"{server.url}/{name}", bytearray(1 << 20))
        print("gpuio.transports.remote.libfabric" in sys.modules, end=" ")
        print("libfabric.so" in open("/proc/self/maps").read())
    """
    assert run_python(program, path) == "False False"
