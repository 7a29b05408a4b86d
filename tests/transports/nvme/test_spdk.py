"""The real SPDK, against its own NVMe/TCP target on loopback."""

import asyncio
import contextlib
import errno
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest

import gpuio
from gpuio.cli import main
from gpuio.transports.nvme.spdk import _connections
from tests import gpu
from tests.drives import (
    DISK_BYTES,
    Disk,
    DriveBehaviour,
    DriveConformance,
    KernelsOnADrive,
    raised_by,
)
from tests.support import MiB, blank, noise, run_python, same, wait_until

NQN = "nqn.2016-06.io.spdk:gpuio-test"
SECTORS = {1: 512, 2: 512, 3: 4096, 4: 4096}

pytestmark = [
    pytest.mark.spdk,
    pytest.mark.skipif(
        not (
            importlib.util.find_spec("gpuio.transports.nvme.spdk._binding")
            and shutil.which("nvmf_tgt")
        ),
        reason="needs gpuio built with SPDK, which no registry has, and its nvmf_tgt in PATH",
    ),
]


class NvmfTarget:
    """SPDK's NVMe/TCP target. Each namespace is a file, under a layer that can inject errors."""

    def __init__(self, folder, **transport):
        self.folder, self.transport = folder, transport
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        for nsid in SECTORS:
            with open(folder / f"{nsid}", "wb") as file:
                file.truncate(DISK_BYTES)
        self.start()

    def start(self):
        (self.folder / "rpc").unlink(missing_ok=True)
        command = ["nvmf_tgt", "--no-huge", "--no-pci", "-s", "1024", "--disable-cpumask-locks"]
        command += ["--num-trace-entries=0", "-r", self.folder / "rpc"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(lambda: (self.folder / "rpc").exists() or self.process.poll() is not None)
        self.call("nvmf_create_transport", trtype="TCP", **self.transport)
        self.call("nvmf_create_subsystem", nqn=NQN, allow_any_host=True)
        for nsid, sector_bytes in SECTORS.items():
            path = str(self.folder / f"{nsid}")
            self.call("bdev_aio_create", name=f"n{nsid}", filename=path, block_size=sector_bytes)
            self.call("bdev_error_create", base_name=f"n{nsid}")
            namespace = {"nsid": nsid, "bdev_name": f"EE_n{nsid}"}
            self.call("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace)
        where = {
            "trtype": "TCP",
            "adrfam": "IPv4",
            "traddr": "127.0.0.1",
            "trsvcid": str(self.port),
        }
        self.call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=where)

    def call(self, method, **params):
        with socket.socket(socket.AF_UNIX) as rpc:
            rpc.connect(str(self.folder / "rpc"))
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            rpc.sendall(json.dumps(request).encode())
            answer = json.loads(rpc.makefile().readline())
        assert "error" not in answer, answer
        return answer["result"]

    def disk(self, nsid=1):
        options = f"driver=spdk&trtype=tcp&traddr=127.0.0.1&trsvcid={self.port}&subnqn={NQN}"
        return Disk(f"nvme:///{nsid}?{options}", self.folder / f"{nsid}", SECTORS.get(nsid), "tcp")

    def close(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def target(request, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("target"), getattr(request, "param", {})
    with contextlib.closing(NvmfTarget(folder, **settings)) as running:
        yield running


class OnOneTarget:
    @pytest.fixture(scope="class")
    @staticmethod
    def target(tmp_path_factory):
        with contextlib.closing(NvmfTarget(tmp_path_factory.mktemp("target"))) as running:
            yield running

    @pytest.fixture(params=[(1, 2), (3, 4)], ids=["512", "4096"])
    def disks(self, request, target):
        return list(map(target.disk, request.param))


class TestConformance(OnOneTarget, DriveConformance):
    @pytest.fixture
    def folder(self, target, disks):
        self.to_buffer = gpu.GpuArray if disks[0].sector_bytes == 4096 else np.array
        return target.disk(9).writable


class TestBehaviour(OnOneTarget, DriveBehaviour, KernelsOnADrive):
    pass


async def test_a_medium_error_is_that_request_s_alone(target, ctx):
    disk, out = target.disk(), blank(1000)
    failure = {"error_type": "nvme_failure", "nvme_sct": 2, "nvme_sc": 0x81, "num": 1}
    async with ctx.open(disk.uri) as handle:
        target.call("bdev_error_inject_error", name="EE_n1", io_type="read", **failure)
        assert "medium error" in (await raised_by(handle.read(out))).strerror
        assert set(out) == {0xEE} and await handle.read(out) == 1000 and not out.any()


def test_nothing_polls_while_there_is_no_work_and_the_connection_lasts(target):
    program = """
        import resource, sys, time, gpuio
        with gpuio.Context() as ctx, ctx.open(sys.argv[1]) as handle:
            handle.read(bytearray(20 << 20))
            time.sleep(0.5)
            before = resource.getrusage(resource.RUSAGE_SELF)
            time.sleep(12)  # This is longer than a target's usual wait for a keep-alive.
            after = resource.getrusage(resource.RUSAGE_SELF)
            print(after.ru_nvcsw - before.ru_nvcsw, after.ru_utime - before.ru_utime)
            handle.read(bytearray(1))
    """
    wakeups, seconds = map(float, run_python(program, target.disk().uri).split())
    assert wakeups < 20 and seconds < 0.1


@pytest.mark.parametrize("fate", ["killed", "frozen"])
async def test_a_lost_target_is_an_error_and_is_found_again(target, ctx, monkeypatch, fate):
    monkeypatch.setattr(_connections, "CONTROLLER_TIMEOUT_S", 2)
    disk, out = target.disk(), blank(30 * MiB)
    content = disk.poke(noise(out.size))
    async with ctx.open(disk.uri) as handle:
        await handle.read(blank(out.size))
        target.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, target.process.pid, os.WSTOPPED)
        request = handle.read(out)
        await asyncio.sleep(0.1)
        if fate == "killed":
            target.close()
        code = errno.ECONNRESET if fate == "killed" else errno.EHOSTDOWN
        assert (await raised_by(request)).errno == code
        target.start() if fate == "killed" else target.process.send_signal(signal.SIGCONT)
        await ctx.read(disk.uri, again := blank(out.size))
        assert (await raised_by(handle.read(out))).errno == errno.ECONNRESET
    assert same(again, content) and same(out, blank(out.size))


async def test_a_connect_to_a_frozen_target_ends_and_the_next_succeeds(target, ctx, monkeypatch):
    monkeypatch.setattr(_connections, "CONTROLLER_TIMEOUT_S", 1)
    target.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, target.process.pid, os.WSTOPPED)
    assert (await raised_by(ctx.stat(target.disk().uri))).errno == errno.EHOSTDOWN
    target.process.send_signal(signal.SIGCONT)
    assert (await ctx.stat(target.disk().uri)).size == DISK_BYTES


async def test_a_context_closes_while_its_target_is_frozen(target):
    async with gpuio.Context() as ctx:
        await ctx.read(target.disk().uri, blank(1))
        target.process.send_signal(signal.SIGSTOP)
    target.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not target.call("nvmf_subsystem_get_controllers", nqn=NQN))


@pytest.mark.parametrize(
    "target", [{"max_io_qpairs_per_ctrlr": 1, "max_queue_depth": 8}], indirect=True
)
async def test_workers_take_turns_on_a_controller_with_one_short_queue(target):
    async with gpuio.Context(threads=6) as ctx:
        await ctx.write(target.disk().writable, content := noise(30 * MiB), 1, durable=True)
        await ctx.read(target.disk().uri, out := blank(content.size), 1)
    assert same(out, content)


async def test_each_wrong_address_says_what_is_wrong(target, ctx):
    uri = target.disk().uri
    assert "no namespace 9" in (await raised_by(ctx.stat(target.disk(9).uri))).strerror
    assert "cannot attach" in (await raised_by(ctx.stat(f"{uri}-not"))).strerror
    assert "no PCI device" in str(
        await raised_by(ctx.stat("nvme:///1?driver=spdk&traddr=ffff:ff:1f.7"))
    )
    with pytest.raises(gpuio.UnavailableError, match="no transport FC"):
        await ctx.stat(uri.replace("=tcp", "=fc"))
    target.close()
    assert (await raised_by(ctx.stat(uri.replace("gpuio-test", "x")))).errno == errno.ECONNREFUSED


async def test_a_writer_shuts_out_another_process(target, ctx):
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx:
            try:
                print(ctx.write(sys.argv[1], b"x"))
            except OSError as error:
                print(error.strerror)
    """
    async with ctx.open(uri := target.disk().writable, "r+"):
        assert "another program writes it" in run_python(program, uri)
    assert run_python(program, uri) == "1"


def test_the_process_keeps_its_signals_cores_and_output_and_a_fork_is_refused(target):
    program = """
        import os, sys, gpuio
        def state():
            caught = next(x for x in open("/proc/self/status") if x.startswith("SigCgt"))
            return caught, os.sched_getaffinity(0)
        with gpuio.Context() as ctx:
            before = state()
            ctx.read(sys.argv[1], bytearray(1))
            assert state() == before
            if not os.fork():
                try:
                    gpuio.Context(blocking=True).stat(sys.argv[1])
                except gpuio.UnavailableError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            ctx.read(sys.argv[1], bytearray(1))
    """
    said = run_python(program, uri := target.disk().uri, PYTHONWARNINGS="ignore")
    assert said == f"{uri}: SPDK was started before this process was forked: spawn it instead"


def test_the_doctor_and_the_check_take_it(target, capsys):
    assert main(["doctor", target.disk().uri, "--device=cpu"]) == 0
    said = capsys.readouterr().out
    assert "SPDK v" in said and "spdk" in said.partition("Verdict")[2]
    assert main(["check", "-s1", "--device=cpu", "--overwrite", "-f", target.disk().writable]) == 0
