"""Files as NumPy and the safetensors library write them, and as they go wrong."""

import io
import json
import zipfile

import numpy as np
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from tests.support import noise


def weights(count=6, shape=(64, 300), dtype=np.float32):
    random = np.random.default_rng(0)
    return {f"layers.{n}.weight": random.standard_normal(shape).astype(dtype) for n in range(count)}


def random_array(shape, dtype, seed=0):
    """Return an array of random bits, which may be NaNs."""
    dtype = np.dtype(dtype)
    data = noise(int(np.prod(shape, dtype=int)) * dtype.itemsize, seed)
    return (data & 1 if dtype.kind == "b" else data).view(dtype).reshape(shape)


def saved(how, *arrays, **named):
    how(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def archive(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as writer:
        for name, data in members.items():
            writer.writestr(name, data)
    return file.getvalue()


def write_safetensors(path, entries, data=b"", padding=0):
    text = json.dumps(entries).encode() + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(data))
    return path


def write_shards(folder, tensors, count=3):
    """Write the tensors as shards with an index, and return the index's path."""
    folder.mkdir(exist_ok=True)
    files = {
        name: f"model-{n % count + 1:05}-of-{count:05}.safetensors"
        for n, name in enumerate(tensors)
    }
    for file in set(files.values()):
        its = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(its, folder / file, {"format": "pt"})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": files}, indent=2))
    return index


def assert_same(found, expected, get=np.asarray):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(get(found[name]), array, strict=True, err_msg=name)


def bytes_read(ctx):
    return ctx.stats()["bytes"]


def entry_of(path, name):
    """Return the dtype, shape and bytes that a safetensors file has under a name."""
    content = path.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    entry = json.loads(content[8:data_start])[name]
    return entry["dtype"], entry["shape"], content[data_start:][slice(*entry["data_offsets"])]
