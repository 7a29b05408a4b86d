"""Which data path is taken, and what is said about it."""

import importlib.util

import pytest

import gpuio
from gpuio.transports.remote import hardware
from gpuio.transports.remote._route_options import RouteOptions
from gpuio.transports.remote._router import (
    LinkInfo,
    PeerFeatures,
    TransferTraits,
    choose,
)
from gpuio.transports.remote.wire import Flag
from tests import gpu
from tests.remote import ServerProcess
from tests.support import MiB, blank, same

ALL = Flag.UCX | Flag.RDMA | Flag.GDR
CLUSTER = {
    "via": None,
    "gdr": None,
    "ours": ALL,
    "theirs": ALL,
    "why_no_ucx": None,
    "is_loopback": False,
    "is_trusted": True,
    "here_on_gpu": True,
    "there_on_gpu": False,
    "piece_bytes": MiB,
    "is_scattered": False,
    "is_a_mapped_file": False,
    "transports": ["rc_mlx5", "tcp"],
    "here_has_cuda": True,
    "there_has_cuda": True,
    "why_not_faster": None,
}
ONE_CARD = {
    "is_loopback": True,
    "there_on_gpu": True,
    "transports": ["sysv", "cuda_ipc", "cuda_copy"],
}
UNTRUSTED = ONE_CARD | {"is_trusted": False}
SMALL = {"piece_bytes": 4096, "is_scattered": True}
EFA = {"via": "libfabric", "transports": ["efa"]}
NO_CARD = EFA | {"transports": ["tcp"], "here_has_cuda": False, "there_has_cuda": False}


@pytest.mark.parametrize(
    ("differences", "path", "reason"),
    [
        ({}, "ucx rc_mlx5", None),
        ({"gdr": True}, "ucx rc_mlx5", None),
        ({"gdr": False}, "tcp tcp", None),
        ({"gdr": False, "here_on_gpu": False}, "ucx rc_mlx5", None),
        ({"gdr": False, "via": "ucx"}, "tcp tcp", "use_gdr=false"),
        ({"gdr": True, "here_on_gpu": False}, "ucx rc_mlx5", "neither the buffer nor the source"),
        ({"gdr": True, "via": "tcp"}, "tcp tcp", "via=tcp"),
        ({"via": "tcp"}, "tcp tcp", None),
        ({"ours": Flag.UCX}, "tcp tcp", "this machine has no RDMA device"),
        ({"theirs": Flag.UCX}, "tcp tcp", "the server has no RDMA device"),
        ({"theirs": ALL & ~Flag.UCX}, "tcp tcp", "the server offers no UCX"),
        ({"why_no_ucx": "UCXX is not installed"}, "tcp tcp", "not installed"),
        ({"ours": ALL & ~Flag.GDR}, "tcp tcp", "nvidia-peermem"),
        ({"theirs": ALL & ~Flag.GDR}, "ucx rc_mlx5", None),
        ({"theirs": ALL & ~Flag.GDR, "there_on_gpu": True}, "tcp tcp", "card of the server"),
        ({"transports": ["tcp"]}, "tcp tcp", "no verbs"),
        ({"transports": ["tcp"], "via": "ucx"}, "ucx tcp", None),
        ({"transports": ["tcp"], "via": "ucx", "gdr": True}, "ucx tcp", "UCX uses tcp"),
        ({"here_on_gpu": False, "is_a_mapped_file": True}, "tcp tcp", "mapped file"),
        ({"here_has_cuda": False}, "tcp tcp", "no CUDA support here"),
        ({"is_loopback": True}, "tcp tcp", None),
        ({"is_loopback": True, "gdr": True}, "tcp tcp", "over loopback"),
        (SMALL, "tcp tcp", None),
        (SMALL | {"gdr": True}, "ucx rc_mlx5", None),
        (SMALL | {"gdr": True, "piece_bytes": 512}, "ucx rc_mlx5", "under 4 KiB"),
        (ONE_CARD, "ucx cuda_ipc", None),
        (ONE_CARD | {"gdr": False}, "ucx cuda_ipc", None),
        (ONE_CARD | {"gdr": True}, "ucx cuda_ipc", "over loopback"),
        (ONE_CARD | SMALL | {"gdr": True}, "ucx cuda_ipc", "over loopback"),
        (ONE_CARD | {"piece_bytes": 8}, "tcp tcp", None),
        (ONE_CARD | {"piece_bytes": 8, "via": "ucx"}, "ucx sysv", None),
        (ONE_CARD | {"why_no_ucx": "UCXX is not installed"}, "tcp tcp", "not installed"),
        (ONE_CARD | {"transports": ["sysv"]}, "tcp tcp", "no CUDA IPC"),
        (ONE_CARD | {"there_has_cuda": False}, "tcp tcp", "no CUDA support on the server"),
        (UNTRUSTED, "tcp tcp", "add ?via=ucx"),
        (UNTRUSTED | {"gdr": False}, "tcp tcp", "add ?via=ucx"),
        (UNTRUSTED | {"via": "ucx"}, "ucx cuda_ipc", None),
        (UNTRUSTED | {"gdr": True}, "ucx cuda_ipc", "over loopback"),
        (UNTRUSTED | {"piece_bytes": 8}, "tcp tcp", None),
        (UNTRUSTED | {"there_on_gpu": False}, "tcp tcp", None),
        (UNTRUSTED | SMALL, "tcp tcp", None),
        (UNTRUSTED | {"why_no_ucx": "UCXX is not installed"}, "tcp tcp", "not installed"),
        (EFA, "libfabric efa+gdr", None),
        (EFA | {"gdr": True}, "libfabric efa+gdr", None),
        (EFA | {"gdr": False}, "libfabric efa+staged", None),
        (EFA | {"here_on_gpu": False}, "libfabric efa", None),
        (EFA | {"here_on_gpu": False, "gdr": True}, "libfabric efa", "neither the buffer nor"),
        (EFA | {"here_has_cuda": False}, "libfabric efa+staged", "memory on this machine"),
        (EFA | {"there_has_cuda": False}, "libfabric efa+gdr", None),
        (EFA | {"there_has_cuda": False, "there_on_gpu": True}, "libfabric efa+staged", "server"),
        (EFA | SMALL, "libfabric efa+staged", None),
        (EFA | SMALL | {"gdr": True}, "libfabric efa+gdr", None),
        (NO_CARD, "libfabric tcp+staged", None),
        (NO_CARD | {"gdr": True}, "libfabric tcp+staged", "cannot reach GPU memory"),
        (NO_CARD | {"why_not_faster": "efa cannot start"}, "libfabric tcp+staged", "efa cannot"),
    ],
)
def test_the_fastest_path_is_taken_or_the_reason_given(differences, path, reason):
    facts = CLUSTER | differences
    route = choose(
        *(
            x(*map(facts.get, x._fields))
            for x in (RouteOptions, PeerFeatures, TransferTraits, LinkInfo)
        )
    )
    assert f"{route.engine} {route.path}" == path
    assert reason in route.reason if reason else route.reason is None


def test_the_hardware_is_told_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    assert (hardware.rdma_ports(), hardware.can_reach_gpu_memory()) == ([], False)
    for port, state in (("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN")):
        (folder := tmp_path / "sys/class/infiniband" / port).mkdir(parents=True)
        (folder / "state").write_text(f"{state}\n")
    (tmp_path / "sys/class/infiniband/mlx5_0/device/driver").mkdir(parents=True)
    assert (hardware.rdma_ports(), hardware.can_reach_gpu_memory()) == (["mlx5_0:1"], False)
    (tmp_path / "sys/module/nvidia_peermem").mkdir(parents=True)
    assert hardware.can_reach_gpu_memory()
    assert hardware.devices_for("127.0.0.1") == hardware.devices_for("::1") == "lo"


async def test_use_gdr_falls_back_and_says_what_is_missing_or_raises(ctx, remote, path, content):
    source, out = f"{remote}/{path.name}?use_gdr=true", gpu.GpuArray(blank(MiB))
    await (request := ctx.read(source, out))
    assert same(out.get(), content[:MiB]) and request.route.engine == "tcp"
    assert "GPUDirect RDMA is not used" in request.route.reason
    assert "no RDMA device" in request.route.reason
    assert ctx.stats()["fallbacks"] == {request.route.reason: 1}
    for call in (ctx.read, ctx.write):
        with pytest.raises(gpuio.UnavailableError, match="no RDMA device"):
            await call(f"{source}&fallback=false", out)
    assert same(path.read_bytes(), content)


@pytest.mark.ucx
async def test_gpu_memory_is_kept_from_a_ucx_that_does_not_know_it(
    ctx, remote, path, content, cuda
):
    pytest.importorskip("libucx")
    out = gpu.GpuArray(blank(MiB))
    await (request := ctx.read(f"{remote}/{path.name}?via=ucx", out))
    assert same(out.get(), content[:MiB]) and "no CUDA support" in request.route.reason


async def test_without_ucxx_it_is_tcp_that_carries_the_bytes(ctx, remote, path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    await (request := ctx.read(f"{remote}/{path.name}?via=ucx", blank(9)))
    assert request.route.engine == "tcp" and "UCXX is not installed" in request.route.reason


@pytest.mark.ucx
@pytest.mark.parametrize(("transports", "path_taken"), [("tcp", "tcp"), ("sysv", "sysv")])
async def test_the_route_names_ucx_s_own_transport(ctx, path, monkeypatch, transports, path_taken):
    pytest.importorskip("libucx")
    monkeypatch.setenv("UCX_TLS", transports)
    with ServerProcess(path.parent) as server:
        await (request := ctx.read(f"{server.url}/{path.name}?via=ucx", blank(MiB)))
    assert request.route == ("rdma", "ucx", path_taken, None)


@pytest.mark.ucx
@pytest.mark.parametrize(
    ("flags", "theirs", "why"),
    [
        (["--no-ucx"], "sysv", "offers no UCX"),
        ([], "tcp", "cannot reach"),
        ([], "no", "cannot start"),
    ],
)
async def test_where_no_link_can_be_made_tcp_takes_over(
    ctx, path, content, monkeypatch, flags, theirs, why
):
    pytest.importorskip("libucx")
    monkeypatch.setenv("UCX_TLS", "sysv")
    with ServerProcess(path.parent, *flags, UCX_TLS=theirs) as server:
        await (request := ctx.read(f"{server.url}/{path.name}?via=ucx", out := blank(MiB)))
    assert same(out, content[:MiB])
    assert request.route.engine == "tcp" and why in request.route.reason
