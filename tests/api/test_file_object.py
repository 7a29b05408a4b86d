"""`gpuio.open_file`, beside real files and under the libraries that take file objects."""

import errno
import gc
import io
import os
import random
import tarfile
import zipfile

import numpy as np
import pytest

import gpuio
from tests.integrations.conftest import store  # noqa: F401
from tests.support import MiB, is_open, wait_until
from tests.transports.objects.conftest import (  # noqa: F401
    hub,
    no_cloud,
    plain_network,
    proxy,
    quick_retries,
    s3_server,
)
from tests.transports.objects.proxy import status

# ruff: noqa: F811


@pytest.fixture
def context():
    with gpuio.Context() as blocking:
        yield blocking


def published(store, tmp_path, write):
    """Have `write` make a file at a path, and return its source on the store."""
    (folder := tmp_path / "original").mkdir()
    write(folder / "file")
    return gpuio.join(store.publish(folder), "file")


def reads_in(trace):
    return [record.nbytes for record in trace.requests if record.verb == "read"]


@pytest.mark.parametrize("buffer_bytes", ["2MiB", 5_000_001, "64MiB"])
def test_random_calls_give_what_a_real_file_gives(path, content, buffer_bytes):
    choose = random.Random(1)
    with gpuio.open_file(path, buffer_bytes=buffer_bytes) as ours, open(path, "rb") as real:
        for _ in range(400):
            count = int(2 ** choose.uniform(-1, 22.5))
            name, *arguments = choose.choice(
                [
                    *[("read", count)] * 4,
                    ("readline",),
                    ("seek", choose.randrange(content.size + 99)),
                    ("seek", -count, os.SEEK_END),
                    ("seek", -min(count, real.tell()), os.SEEK_CUR),
                ]
            )
            assert getattr(ours, name)(*arguments) == getattr(real, name)(*arguments)
            assert ours.tell() == real.tell()
            blocks = ours.raw._blocks
            assert sum(each.data.size for each in blocks._blocks.values()) <= blocks._capacity_bytes
        ours.seek(3)
        assert ours.readinto(words := np.empty(MiB, np.uint32)) == 4 * MiB
        assert words.tobytes() + ours.read() == content[3:].tobytes()
        assert ours.read() == b""


def test_it_refuses_what_a_real_file_refuses(path, tmp_path, context):
    with gpuio.open_file(path) as file:
        assert (file.name, file.mode) == (str(path), "rb")
        with pytest.raises(io.UnsupportedOperation):
            file.write(b"x")
        with pytest.raises(OSError, match="negative"):
            file.seek(-path.stat().st_size - 1, os.SEEK_END)
    with pytest.raises(ValueError, match="closed"):
        file.read(1)
    with pytest.raises(FileNotFoundError):
        gpuio.open_file(tmp_path / "missing", context=context)
    with pytest.raises(IsADirectoryError):
        gpuio.open_file(tmp_path, context=context)
    with pytest.raises(ValueError, match="at least 2 MiB"):
        gpuio.open_file(path, buffer_bytes=4096)
    with pytest.raises(TypeError, match="blocking"):
        gpuio.open_file(path, context=gpuio.Context())
    (tmp_path / "empty").touch()
    with gpuio.open_file(tmp_path / "empty") as file:
        assert file.read() == b"" and not zipfile.is_zipfile(file)


def test_reads_in_order_are_read_ahead_in_growing_requests(path, context):
    os.truncate(path, 64 * MiB)
    with context.trace() as trace, gpuio.open_file(path, context=context) as file:
        for _ in range(24 * 16):
            file.read(MiB // 16)
        wait_until(lambda: sum(reads_in(trace)) >= 40 * MiB)
        while file.read(MiB // 16):
            pass
    assert sum(reads_in(trace)) == 64 * MiB and len(reads_in(trace)) < 40


def test_random_reads_are_not_read_ahead(path, context):
    os.truncate(path, 64 * MiB)
    with context.trace() as trace, gpuio.open_file(path, context=context) as file:
        for offset in (40, 8, 24, 8):
            file.seek(offset * MiB)
            file.read(3 * MiB + 5)
    assert sum(reads_in(trace)) == 3 * (3 * MiB + MiB // 4)


def test_it_stays_on_a_file_that_is_replaced(path, content, context):
    with gpuio.open_file(path, context=context) as file:
        context.write(path, b"new")
        assert file.read() == content.tobytes()


@pytest.mark.parametrize("change", ["patched", "truncated", "replaced object"])
def test_it_never_mixes_two_versions(path, content, context, proxy, change):
    os.utime(path, (1, 1))
    source = proxy.put("/data", content) if change == "replaced object" else path
    with gpuio.open_file(source, context=context) as file:
        assert file.read(9) == content[:9].tobytes()
        proxy.put("/data", content[::-1])
        if change == "patched":
            context.write(path, b"new", 5 * MiB)
        else:
            os.truncate(path, MiB)
        file.seek(5 * MiB)
        with pytest.raises(OSError) as raised:
            file.read(9)
    assert raised.value.errno == errno.ESTALE


def test_a_failure_is_raised_only_by_a_read_that_needs_it(content, context, proxy):
    url = proxy.put("/data", content)
    proxy.inject(status(403), times=None, when=lambda seen: seen.range[1] >= 5 * MiB)
    with gpuio.open_file(url, context=context, buffer_bytes="8MiB") as file:
        assert b"".join(file.read(MiB // 4) for _ in range(16)) == content[: 4 * MiB].tobytes()
        with pytest.raises(PermissionError):
            file.read(3 * MiB)
        proxy.heal()
        file.seek(4 * MiB)
        assert file.read() == content[4 * MiB :].tobytes()


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_file_that_is_closed_or_dropped_releases_its_descriptor(path, context, is_closed):
    file = gpuio.open_file(path, context=context)
    for _ in range(9):
        file.read(MiB // 4)
    assert is_open(path)
    if is_closed:
        file.close()
    else:
        del file
        gc.collect()
    wait_until(lambda: not is_open(path))


def test_a_file_may_outlive_its_context(path):
    with gpuio.Context() as context:
        file = gpuio.open_file(path, context=context)
    with pytest.raises(ValueError, match="closed"):
        file.read(1)
    file.close()


@pytest.mark.parametrize("store", ["nvme", "mem", "rdma", "simulator", "http"], indirect=True)
def test_tarfile_reads_it(store, tmp_path, content):
    members = {f"{n}.bin": content[n : n + 7**n].tobytes() for n in range(8)}

    def write(path):
        with tarfile.open(path, "w") as tar:
            for name, data in members.items():
                (info := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(info, io.BytesIO(data))

    source = published(store, tmp_path, write)
    for mode in ("r", "r|*"):
        with (
            gpuio.open_file(source, context=store.ctx) as file,
            tarfile.open(fileobj=file, mode=mode) as tar,
        ):
            assert {each.name: tar.extractfile(each).read() for each in tar} == members


@pytest.mark.frameworks
def test_h5py_reads_it(store, tmp_path):
    h5py = pytest.importorskip("h5py")
    values = np.random.default_rng(0).integers(0, 99, (300, 500))

    def write(path):
        with h5py.File(path, "w") as file:
            file["plain"] = values
            file.create_dataset("group/packed", data=values, chunks=(16, 64), compression="gzip")

    source = published(store, tmp_path, write)
    with gpuio.open_file(source, context=store.ctx) as file, h5py.File(file) as opened:
        assert np.array_equal(opened["group/packed"][17:, ::7], values[17:, ::7])
        assert np.array_equal(opened["plain"], values)


@pytest.mark.frameworks
def test_pyarrow_reads_it(store, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"id": np.arange(50_000), "x": np.random.default_rng(0).random(50_000)})
    source = published(store, tmp_path, lambda path: parquet.write_table(table, path, 9000))
    with gpuio.open_file(source, context=store.ctx) as file:
        assert parquet.read_table(file).equals(table)
        assert parquet.ParquetFile(file).read_row_group(2, ["x"]) == table[18000:27000].select([1])
