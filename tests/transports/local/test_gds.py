"""When `auto` uses GPUDirect Storage, and what it says when it does not."""

import asyncio
import ctypes
import errno
import os
import sys

import pytest

import gpuio
from gpuio.transports.local import _cufile_json, _gds, _kvikio
from gpuio.transports.posix import MountTable
from tests import gpu
from tests.gpu import GpuArray
from tests.support import MiB, blank, evict, noise, run_python, same

MOUNT_REFUSAL = _gds.GdsSupport.mount_refusal  # The fixture `gds` replaces this method.


async def read_cold(path, content, source=None, **options):
    """Read an uncached file to the GPU in a new context, check it, and return the route."""
    evict(path)
    out = GpuArray(blank(content.size))
    async with gpuio.Context(**options) as ctx:
        request = ctx.read(source or path, out)
        await request
        reason = request.route.reason
        assert ctx.stats()["fallbacks"] == ({reason: 1} if reason else {})
    assert same(out.get(), content)
    return request.route


async def test_by_default_every_kind_of_transfer_reaches_cufile(gds, ctx, path, content):
    out, rows = GpuArray(content[::-1]), GpuArray(blank(3, 100))
    for call, counter, least in [
        (lambda: ctx.read(path, out), "reads", 2),
        (lambda: ctx.read_many(path, rows, [5, 5 * MiB, 77]), "reads", 3),
        (lambda: ctx.write(path, out), "writes", 2),
        (lambda: ctx.write_many(path, rows, [5, 5 * MiB, 777]), "writes", 3),
    ]:
        evict(path)
        before, request = getattr(gds, counter), call()
        await request
        assert request.route == ("file", "kvikio", "gds", None)
        assert getattr(gds, counter) - before >= least
    content = content.copy()
    content[777:877] = content[77:177]
    assert same(path.read_bytes(), content)
    assert gds.handles == 0


async def test_cached_bytes_skip_gds_on_file_but_not_on_nvme(gds, ctx, path, content):
    out = GpuArray(blank(content.size))
    routes = []
    for source in (f"file://{path}?fallback=false", f"nvme://{path}"):
        await (request := ctx.read(source, out))
        routes.append(request.route)
    assert routes == [("file", "native", "page-cache", None), ("nvme", "kvikio", "gds", None)]


async def test_host_buffers_and_the_native_engine_never_ask_cufile(gds, ctx, path, content):
    await ctx.read(f"nvme://{path}", blank(100))
    assert await read_cold(path, content, engine="native") == ("file", "native", "page-cache", None)
    assert gds.reads == 0


@pytest.mark.parametrize(
    ("control", "value", "why"),
    [
        ("refuse_registration", 1, "refuses to register"),
        ("ios_left", 0, "cuFile failed"),  # The probe fails.
        ("ios_left", 2, "cuFile failed"),  # The probe passes, and the read fails midway.
        ("no_dma", 1, "neither nvidia-fs nor PCI P2P DMA"),
    ],
)
async def test_a_refusal_falls_back_with_its_reason_or_raises(
    gds, path, content, control, value, why
):
    setattr(gds, control, value)
    route = await read_cold(path, content)
    assert (route.engine, route.path) == ("native", "page-cache")
    assert why in route.reason

    setattr(gds, control, value)
    with pytest.raises(gpuio.UnavailableError, match=rf"data\.bin.*{why}"):
        await read_cold(path, content, f"file://{path}?fallback=false")


async def test_a_write_that_cufile_refuses_at_its_first_io_is_still_whole(gds, ctx, path):
    data = noise(40 * MiB, 3)
    gds.ios_left = 0
    await (request := ctx.write(path, GpuArray(data)))
    assert (request.route.engine, "cuFile failed" in request.route.reason) == ("native", True)
    assert same(path.read_bytes(), data)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.ESTALE])
@pytest.mark.parametrize("call", ["read", "write"])
async def test_a_disk_s_error_keeps_its_errno_and_the_mount_keeps_gds(gds, ctx, path, call, code):
    source, buffer = f"nvme://{path}?fallback=false", GpuArray(blank(100))
    await ctx.read(source, buffer)
    gds.ios_left, gds.io_errno = 0, code
    with pytest.raises(OSError) as caught:
        await getattr(ctx, call)(source, buffer, 0)
    assert (caught.value.errno, caught.value.filename) == (code, source)

    await (request := getattr(ctx, call)(f"nvme://{path}", buffer, 0))
    assert request.route.reason == f"KvikIO failed ({os.strerror(code)})"
    gds.ios_left = -1
    await (request := ctx.read(source, buffer))
    assert request.route.path == "gds"


async def test_a_write_that_the_disk_takes_in_part_gives_the_errno_of_the_rest(
    gds, ctx, path, limit_file_size
):
    source = f"nvme://{path}?fallback=false"
    limit_file_size(10 * MiB)
    with pytest.raises(OSError) as caught:
        await ctx.write(source, GpuArray(blank(2 * MiB)), 9 * MiB)
    assert caught.value.errno == errno.EFBIG
    assert await ctx.read(source, GpuArray(blank(100))) == 100


async def test_a_file_that_shrinks_is_short_and_the_mount_keeps_gds(gds, ctx, path):
    out = GpuArray(blank(MiB))
    async with ctx.open(f"nvme://{path}?fallback=false") as handle:
        await handle.read(out)
        os.truncate(path, 1000)
        assert await handle.read(out, partial=True) == 1000
        assert await handle.read(out[:1000]) == 1000


async def test_eio_from_a_block_that_the_host_can_read_means_that_dma_does_not_work(
    gds, path, content
):
    gds.ios_left, gds.io_errno = 0, errno.EIO
    route = await read_cold(path, content)
    assert route.reason == "no GPUDirect Storage: cuFile failed (Input/output error)"


async def test_a_bad_first_block_does_not_rule_gds_out(gds, ctx, path, monkeypatch):
    def fail_once(_):
        gds.ios_left = -1
        return False

    monkeypatch.setattr(_kvikio.KvikioFile, "_is_readable_by_the_host", fail_once)
    gds.ios_left, gds.io_errno = 0, errno.EIO
    await (request := ctx.read(f"nvme://{path}", GpuArray(blank(100)), MiB))
    assert request.route.path == "gds"


@pytest.mark.parametrize("version", [1150, 1160])
async def test_pci_p2p_dma_is_found_in_the_flag_that_this_cufile_uses(gds, path, content, version):
    gds.version = version
    assert (await read_cold(path, content)).path == "gds"
    gds.no_dma = 1
    assert "neither nvidia-fs nor PCI P2P DMA" in (await read_cold(path, content)).reason


async def test_a_cufile_that_cannot_tell_its_version_is_used(gds, path, content, monkeypatch):
    class OldCufile(ctypes.CDLL):
        def __getitem__(self, name):
            if name == "cuFileGetVersion":
                raise AttributeError(f"undefined symbol: {name}")
            return super().__getitem__(name)

    monkeypatch.setattr(ctypes, "CDLL", OldCufile)
    monkeypatch.setattr(_gds, "_cufile", _gds._cufile.__wrapped__)
    assert (await read_cold(path, content)).path == "gds"


async def test_cufile_s_posix_io_mode_rules_gds_out(gds, path, content):
    gds.control_flags = 1 << 2
    assert "POSIX IO mode" in (await read_cold(path, content)).reason


@pytest.fixture
def mounted_as(gds, monkeypatch):
    """Return a function that makes the check for GDS see another type of file system."""

    def mounted_as(kind, *options):
        class DisguisedMounts(MountTable):
            def mount_of(self, path):
                return super().mount_of(path)._replace(fs_type=kind, options=options)

        monkeypatch.setattr(_gds, "MountTable", DisguisedMounts)

    monkeypatch.setattr(_gds.GdsSupport, "mount_refusal", MOUNT_REFUSAL)
    return mounted_as


@pytest.mark.parametrize("kind", ["tmpfs", "overlay", "zfs", "btrfs", "fuse.sshfs", "nfs4"])
async def test_where_cufile_would_copy_through_the_host_the_route_is_not_gds(
    gds, mounted_as, path, content, kind
):
    mounted_as(kind, "rw", "proto=tcp")
    route = await read_cold(path, content)
    assert (route.engine, gds.reads) == ("native", 0)
    assert ("does not use RDMA" if kind == "nfs4" else f"does not support {kind}") in route.reason


@pytest.mark.parametrize("mount", [("xfs",), ("lustre",), ("nfs4", "proto=rdma")])
async def test_where_cufile_does_dma_the_route_is_gds(mounted_as, path, content, mount):
    mounted_as(*mount)
    assert (await read_cold(path, content)).path == "gds"


@pytest.mark.parametrize(("kind", "taken"), [("vendorfs", "gds"), ("tmpfs", "page-cache")])
async def test_cufile_s_switch_admits_a_vendor_s_file_system(
    mounted_as, monkeypatch, path, content, kind, taken
):
    monkeypatch.setenv("CUFILE_EXPERIMENTAL_FS", "1")
    mounted_as(kind)
    assert (await read_cold(path, content)).path == taken


async def test_either_compatibility_mode_rules_gds_out(gds, kvikio, cufile_json, path, content):
    with kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON):
        assert "KvikIO is in compatibility mode" in (await read_cold(path, content)).reason
    cufile_json.write_text('{"properties": {"use_pci_p2pdma": true, "force_compat_mode": true}}')
    assert "cuFile is in compatibility mode" in (await read_cold(path, content)).reason
    assert gds.reads == 0


async def test_without_a_way_to_dma_the_reason_names_both(cufile_json, monkeypatch, path, content):
    monkeypatch.setattr(_gds, "NVIDIA_FS", path.parent / "absent")
    cufile_json.unlink()
    assert "nvidia-fs is not loaded, and PCI P2P" in (await read_cold(path, content)).reason


async def test_without_kvikio_auto_falls_back_and_asking_for_it_says_how_to_get_it(
    cufile_json, monkeypatch, path, content
):
    monkeypatch.setitem(sys.modules, "kvikio", None)
    assert "cu12 or cu13" in (await read_cold(path, content)).reason
    with pytest.raises(gpuio.UnavailableError, match="cu12 or cu13"):
        await read_cold(path, content, engine="kvikio")


@pytest.mark.skipif(not gpu.IS_REAL, reason="needs the real cuFile")
@pytest.mark.parametrize("compat_mode", ["AUTO", "OFF"])
def test_the_real_cufile_is_used_or_the_route_says_why_not(kvikio, cufile_json, path, compat_mode):
    program = """
        import os, sys, gpuio, numpy
        from tests.gpu import GpuArray
        os.chdir(os.path.dirname(sys.argv[1]))
        data = numpy.fromfile(sys.argv[1], numpy.uint8)
        out = GpuArray(data[::-1])
        with gpuio.Context() as ctx:
            request = ctx.read("nvme://" + sys.argv[1], out, wait=False)
        assert (out.get() == data).all()
        print(request.route.path, request.route.reason)
    """
    said = run_python(program, path, KVIKIO_COMPAT_MODE=compat_mode)
    print(said)
    assert said == "gds None" or said.startswith("io_uring no GPUDirect Storage: ")


async def test_kvikio_lets_a_small_read_pass_a_large_one(kvikio, tmp_path):
    path = tmp_path / "x"
    path.write_bytes(bytes(200 * MiB))
    large, small = GpuArray(blank(200 * MiB)), GpuArray(blank(100))
    async with gpuio.Context(engine="kvikio", threads=1) as ctx, ctx.open(path) as handle:
        await handle.read(small)
        first = handle.read(large)
        await asyncio.ensure_future(handle.read(small, priority="urgent"))
        assert not first.done()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_cufile_json_is_read_as_people_save_it(tmp_path, newline):
    text = """{ // "properties": {}
        /* é */ "logging": {"dir": "http://x/*"},
        "properties": { "use_pci_p2pdma": true // "on"
    }} and a note"""
    (tmp_path / "x").write_text(text, "utf-8", newline=newline)
    assert _cufile_json.read_cufile_json(tmp_path / "x") == {"use_pci_p2pdma": True}


@pytest.mark.parametrize(
    ("value", "encoding", "why"),
    [("true", "utf-8-sig", "mark"), ("true", "utf-16", "UTF-8"), ('"true"', "utf-8", "quotes")],
)
def test_what_cufile_cannot_read_is_an_error(tmp_path, value, encoding, why):
    (tmp_path / "x").write_text(f'{{"properties": {{"use_pci_p2pdma": {value}}}}}', encoding)
    with pytest.raises(ValueError, match=why):
        _cufile_json.parse_cufile_json(tmp_path / "x")


def test_the_variables_are_cufile_s_own(monkeypatch):
    library = pytest.importorskip("nvidia.cufile").__path__[0] + "/lib/libcufile.so.0"
    with open(library, "rb") as file:
        code = file.read()
    for name, variable in _cufile_json.SWITCHES.items():
        monkeypatch.setenv(variable, "true")
        assert f"\0{variable}\0".encode() in code
        assert _cufile_json.is_cufile_switch_on({name: False}, name)


@pytest.mark.parametrize("text", ["", "[]", "{", '{"properties": 3}'])
def test_a_broken_cufile_json_sets_nothing(tmp_path, text):
    (tmp_path / "x").write_text(text)
    assert _cufile_json.read_cufile_json(tmp_path / "x") == {}
