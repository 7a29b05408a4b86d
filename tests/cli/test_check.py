"""`gpuio check`."""

import json
import os
import signal
import time

import pytest

import gpuio
from gpuio.cli import check, main
from gpuio.cli.check._destination import Destination
from gpuio.transports import Capability
from gpuio.transports.engine import _engine
from gpuio.transports.local import LocalTransport
from tests.cli import commands
from tests.support import MiB, same, wait_until


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert main(["check", "--json", "-s", "3145733B", *map(str, arguments)]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def error_line(capsys):
    def run(*arguments):
        assert main(["check", "-s", "1", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def before_the_read(monkeypatch):
    """Install a function that is called with the file's path between the write and the read."""
    drop = Destination.drop_from_cache

    def install(tamper):
        def tamper_then_drop(destination, nbytes):
            tamper(destination._local_path())
            return drop(destination, nbytes)

        monkeypatch.setattr(Destination, "drop_from_cache", tamper_then_drop)

    return install


def test_without_a_gpu_256_mb_of_host_memory_go_there_and_back(tmp_path):
    status, output, errors = commands.run("check", environment=commands.NO_GPU)
    first, write, read, why, *_, last = output.splitlines()
    assert (status, errors, last) == (0, "", "OK: every byte matches")
    assert first.startswith(f"256 MB between host memory and nvme://{tmp_path}/gpuio-check-")
    assert "GB/s" in write and "GB/s" in read and "no GPU can be used" in why
    assert not os.listdir()


def test_a_gpu_needs_no_framework(with_a_gpu, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError")
    status, output, _ = commands.run("check", "-s", "2", environment=with_a_gpu)
    assert status == 0 and "cuda:0" in output and output.endswith("matches on the GPU\n")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize(
    "where", ["{}", "file://{}", "nvme://{}/new", "mem://localhost/", "remote"]
)
def test_any_transport_is_checked_and_left_as_it_was(request, report, shm, tmp_path, where, device):
    source = request.getfixturevalue("remote") if where == "remote" else where.format(tmp_path)
    found = report("-f", source, "--device", device)
    assert (found["ok"], found["bytes"], found["device"]) == (True, 3145733, device)
    for timing in (found["write"], found["read"]):
        assert timing["route"]["transport"] == (
            source.partition(":")[0] if ":" in source else "nvme"
        )
        assert timing["bytes_per_second"] * timing["seconds"] == pytest.approx(3145733)
    assert not os.listdir() and not list(shm.glob("*"))
    assert where != "remote" or "server" in found["why_maybe_cached"]


def test_gds_is_named_where_it_works(report, gds):
    found = report()
    assert found["write"]["route"]["path"] == found["read"]["route"]["path"] == "gds"
    assert gds.reads and gds.writes


def test_the_real_cufile_leaves_no_log(with_a_gpu, cufile_json, monkeypatch):
    monkeypatch.delenv("CUFILE_LOGFILE_PATH", raising=False)
    environment = {**with_a_gpu, "KVIKIO_COMPAT_MODE": "OFF"}
    assert commands.run("check", "-s", "1", environment=environment)[0] == 0
    assert not os.listdir()


def test_no_page_is_cached_when_the_read_begins(report, tmp_path, monkeypatch):
    cached, read = [], Destination.read

    def checking_read(destination, buffer):
        file = _engine.open(os.fsencode(destination._local_path()), os.O_RDONLY, 0, False)
        cached.extend(file.is_cached(offset, 1) for offset in range(0, 3 * MiB, MiB // 4))
        file.close()
        return read(destination, buffer)

    monkeypatch.setattr(Destination, "read", checking_read)
    found = report("-f", f"file://{tmp_path}")
    assert set(cached) == {bool(found["why_maybe_cached"])}


def test_a_file_system_in_memory_is_reported_as_a_cache(report, shm):
    assert "keeps it in memory" in report("-f", shm.parent)["why_maybe_cached"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_mismatch_names_its_first_offset_and_still_cleans_up(capsys, before_the_read, device):
    def flip_two_bits(path):
        with open(path, "r+b", buffering=0) as file:
            for offset in (1_234_567, 1_999_999):
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)

    before_the_read(flip_two_bits)
    assert main(["check", "-s", "2", "--device", device]) == 1
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("MISMATCH at offset 1234567:") and "2 byte(s) differ" in last
    assert not os.listdir()


def test_blocks_that_changed_places_are_a_mismatch(report, before_the_read):
    def swap(path):
        with open(path, "r+b") as file:
            _, first, second = (file.read(MiB) for _ in range(3))
            file.seek(MiB)
            file.write(second + first)

    before_the_read(swap)
    assert 0 <= report(status=1)["mismatch"]["first_offset"] - MiB < 8


def test_a_read_that_moves_nothing_is_a_mismatch(report, monkeypatch):
    read = Destination.read
    monkeypatch.setattr(Destination, "read", lambda destination, _: read(destination, bytearray(1)))
    assert report(status=1)["mismatch"]["wrong_bytes"] == 3145733


def test_a_file_that_came_back_short_is_an_error(error_line, before_the_read):
    before_the_read(lambda path: os.truncate(path, 1000))
    assert "is 1000 bytes long" in error_line()
    assert not os.listdir()


@pytest.mark.parametrize("is_remote", [False, True])
def test_what_exists_is_never_written_unless_told(
    request, error_line, report, path, content, is_remote
):
    folder = request.getfixturevalue("remote") if is_remote else path.parent
    os.symlink("nowhere", "link")
    assert "--overwrite" in error_line("-f", f"{folder}/{path.name}")
    assert "leads nowhere" in error_line("-f", f"{folder}/link", "--overwrite")
    assert same(path.read_bytes(), content) and sorted(os.listdir()) == [path.name, "link"]

    assert report("-f", f"{folder}/{path.name}", "--overwrite")["ok"]
    assert not same(path.read_bytes()[:100], content[:100])
    assert same(path.read_bytes()[3145733:], content[3145733:])


def test_a_region_that_exists_is_kept(error_line, report, shm):
    with gpuio.Context() as ctx:
        ctx.write("mem://localhost/kv", bytes(4 * MiB))
        assert "It exists" in error_line("-f", "mem://localhost/kv")
        assert report("-f", "mem://localhost/kv", "--overwrite")["ok"]
        assert ctx.stat("mem://localhost/kv").size == 4 * MiB


def test_a_name_that_another_takes_meanwhile_is_left_to_it(error_line, tmp_path, monkeypatch):
    allocate = check._allocate

    def slowly(*arguments):
        (tmp_path / "x").write_text("theirs")
        return allocate(*arguments)

    monkeypatch.setattr(check, "_allocate", slowly)
    assert "exists" in error_line("-f", "x")
    assert (tmp_path / "x").read_text() == "theirs"


@pytest.mark.parametrize("where", ["mem://localhost", "remote"])
def test_a_name_that_cannot_be_claimed_is_left_to_whoever_takes_it_meanwhile(
    request, report, shm, monkeypatch, where
):
    source = f"{request.getfixturevalue('remote') if where == 'remote' else where}/x"
    allocate = check._allocate
    with gpuio.Context() as other:

        def slowly(*arguments):
            other.write(source, b"theirs")
            return allocate(*arguments)

        monkeypatch.setattr(check, "_allocate", slowly)
        assert report("-f", source)["ok"]
        other.read(source, content := bytearray(6))
        assert content == b"theirs"
        assert other.list(source.removesuffix("x")) == ["x"]


def test_a_plain_path_is_taken_literally(report, tmp_path):
    (folder := tmp_path / os.fsdecode(b"100%20 ?x=1#\xff")).mkdir()
    assert report("-f", folder)["ok"] and not os.listdir(folder)


def test_a_transport_is_held_to_what_it_declares(report, error_line, monkeypatch):
    def without(*lacking):
        monkeypatch.setattr(LocalTransport, "capabilities", frozenset(Capability) - set(lacking))

    without(Capability.GPU, Capability.DURABLE, Capability.REPLACE, Capability.LIST)
    assert report()["why_no_gpu"] == "this transport takes no GPU buffers"
    without(Capability.REMOVE)
    assert "could not remove" in error_line()
    assert not os.listdir()


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["-s", "0"], "at least one byte"),
        (["-s", "900TB", "--device", "cpu"], "Cannot set up 900 TB on cpu"),
        (["--device", "cuda:63"], "no device cuda:63"),
        (["--device", "tpu"], "unknown device"),
        (["-f", "missing/x"], "No such file"),
        (["-f", "ftp://x/y"], "unknown scheme"),
        (["-f", "/dev/null", "--overwrite"], "Not a regular file"),
    ],
)
def test_a_bad_argument_is_one_line(error_line, arguments, why):
    assert why in error_line(*arguments)
    assert not os.listdir()


def test_a_gpu_that_is_too_full_is_one_line(error_line, cuda):
    cuda.most_allocated = 1000
    assert "Cannot set up 1 MB on cuda:0" in error_line()


def test_a_full_disk_leaves_nothing(error_line, limit_file_size):
    limit_file_size(4096)
    assert "too large" in error_line()
    assert not os.listdir()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
@pytest.mark.parametrize("times", [1, 2])
def test_a_signal_leaves_nothing(number, times):
    def restore_default():
        signal.signal(number, signal.SIG_DFL)

    with commands.start(
        "check", "-s", "1GiB", "--device", "cpu", preexec_fn=restore_default
    ) as process:
        wait_until(os.listdir)
        for _ in range(times):
            process.send_signal(number)
            time.sleep(0.001)
        output = process.communicate(timeout=60)
    assert not os.listdir() and process.returncode in (128 + number, -number)
    assert times > 1 or (output, process.returncode) == (("", ""), 128 + number)


@pytest.mark.parametrize("command", [["check", "-s", "1"], ["doctor"]], ids=str)
def test_a_daemon_may_have_closed_its_standard_streams(command):
    assert commands.run(*command, preexec_fn=lambda: os.closerange(0, 3))[0] == 0


@pytest.mark.parametrize("command", [["check", "-f"], ["doctor"]], ids=str)
def test_an_empty_name_is_not_this_folder(command):
    status, _, errors = commands.run(*command, "")
    assert status == 2 and "it is empty" in errors
