"""Well-known formats are recognized, and raw data is not taken for one."""

import bz2
import gzip
import lzma
import pickle
import tarfile

import numpy as np
import pytest
from safetensors.numpy import save as save_safetensors

import gpuio
from gpuio.formats import PREFIX_BYTES, known_format
from tests.checkpoints.files import archive, saved
from tests.support import noise

HDF5 = b"\x89HDF\r\n\x1a\n"
TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

FOREIGN = [
    (HDF5, "HDF5"),
    (b"MATLAB 7.3 MAT-file".ljust(512) + HDF5, "HDF5"),
    (b"CDF\x01", "NetCDF"),
    (b"PAR1\x15\x04", "Parquet"),
    (b"ARROW1\0\0", "Arrow"),
    *((pickle.dumps(np.ones(2), protocol), "a pickle") for protocol in range(2, 6)),
    (gzip.compress(b"x"), "gzip"),
    (bz2.compress(b"x"), "bzip2"),
    (lzma.compress(b"x"), "xz"),
    (tarfile.TarInfo("x").tobuf(), "tar"),
    (tarfile.TarInfo("sys_info").tobuf(), "PyTorch 0.1"),
]
OURS = [
    (b"GGUF\3\0\0\0", "GGUF"),
    (archive(**{"model/data.pkl": b"."}), "torch.save"),
    (pickle.dumps(TORCH_MAGIC_NUMBER, 2), "torch.save"),
    (pickle.dumps(TORCH_MAGIC_NUMBER, 4), "torch.save"),
    (saved(np.savez, a=np.ones(2)), ".npz"),
    (saved(np.save, np.ones(2)), ".npy"),
    (save_safetensors({"a": np.ones(2)}), "safetensors"),
]


def only_words(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("data", "words"), FOREIGN + OURS, ids=only_words)
def test_a_format_is_known_by_its_first_bytes(data, words):
    assert words in known_format(data[:PREFIX_BYTES], "blob").description


@pytest.mark.parametrize(
    ("data", "words"), [each for each in FOREIGN if each[1] != "HDF5"], ids=only_words
)
def test_load_names_a_format_that_it_does_not_read(tmp_path, data, words):
    (tmp_path / "blob").write_bytes(data)
    with gpuio.Context(device="cpu") as ctx, pytest.raises(gpuio.FormatError, match=words):
        ctx.load(tmp_path / "blob")


def test_a_short_signature_counts_only_with_its_suffix():
    assert known_format(b"\x80\x02K\x01.", "x.bin") is None
    assert "pickle" in known_format(b"\x80\x02K\x01.", "x.PKL").description


def test_a_suffix_is_enough_where_the_signature_is_further_on():
    assert "HDF5" in known_format(bytes(PREFIX_BYTES), "x.h5").description


def test_raw_data_and_text_have_no_format():
    samples = [noise(PREFIX_BYTES, seed).tobytes() for seed in range(500)]
    samples += [b"", bytes(PREFIX_BYTES), b"\xff" * 64, b'{"a": 1}', b"<html>"]
    samples += [np.arange(start, start + 9).tobytes() for start in range(1000)]
    assert not any(known_format(sample, "x.bin") for sample in samples)
