"""Indexing a warm local file with no operation, as a DataLoader does."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gpuio
from tests.arrays.test_shards import save_shards, settle
from tests.support import run_python

TRUNCATOR = """
import os, sys
data = open(sys.argv[1], "rb").read()
with open(sys.argv[1], "r+b", buffering=0) as file:
    print(flush=True)
    for _ in range(300):
        file.truncate(0)
        os.pwrite(file.fileno(), data, 0)
"""


@pytest.mark.parametrize("lengths", [[40], [10, 0, 30]])
def test_warm_rows_need_no_request(tmp_path, lengths):
    whole, paths = save_shards(tmp_path, lengths)
    with gpuio.Context(device="cpu") as ctx:
        data = ctx.array(paths if len(paths) > 1 else paths[0])
        for key in (3, np.int64(-1), slice(12, 20), [39, 0], (4, 1)):
            assert np.array_equal(data[key], whole[key])
        assert np.array_equal(data.__getitems__([7, 39, 7]), whole[[7, 39, 7]])
        assert (ctx.stats()["cache"]["hits"], ctx.stats()["cache"]["misses"]) == (8, 0)
        assert np.array_equal(data.__getitems__([-1]), whole[[-1]])
        assert list(map(len, data.__getitems__([[1, 2], [3]]))) == [2, 1]
        with pytest.raises(IndexError):
            data.__getitems__([0, 40])
    with pytest.raises(ValueError, match="closed"):
        data[3]


def test_a_retargeted_symlink_and_a_truncation_are_noticed(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() * 8192)
    (link := tmp_path / "link").symlink_to("a")
    settle()
    with gpuio.open(link, (2, 4096), device="cpu") as data:
        assert data[1][0] == ord("a")
        link.unlink()
        link.symlink_to("b")
        assert data[1][0] == data[1][0] == ord("b")
        os.truncate(link, 5000)
        with pytest.raises(gpuio.ShortReadError):
            data[1]


def test_another_process_s_truncation_gives_right_rows_or_an_error(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"x" * 65536)
    settle()
    with gpuio.open(path, (16, 4096), device="cpu") as data:
        command = [sys.executable, "-S", "-c", TRUNCATOR, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            while writer.poll() is None:
                try:
                    rows = data.__getitems__([15, 0, 8])
                except (gpuio.ShortReadError, OSError):
                    continue
                assert (np.array(rows) == ord("x")).all()
        assert writer.returncode == 0
        assert data[15][-1] == ord("x")


def test_a_forked_child_that_reuses_its_descriptors_reads_the_right_file(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() * 8192)
    settle()
    program = """
        import os, sys, gpuio
        data = gpuio.open(f"{sys.argv[1]}/a", (2, 4096), device="cpu")
        data[0]
        if not os.fork():
            other = os.open(f"{sys.argv[1]}/b", os.O_RDONLY)
            for number in range(3, 64):
                os.dup2(other, number)
            print(chr(data[1][0]), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(program, tmp_path, PYTHONWARNINGS="ignore") == "a"


@pytest.mark.frameworks
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_takes_windows_of_shards(tmp_path, workers):
    torch = pytest.importorskip("torch")
    whole, paths = save_shards(tmp_path, [12, 8], row=())
    for framework in ("numpy", "torch"):
        with gpuio.open(paths, framework=framework, device="cpu") as data:
            loader = torch.utils.data.DataLoader(data.windows(4), 2, num_workers=workers)
            assert torch.cat(list(loader)).tolist() == whole.reshape(5, 4).tolist()
