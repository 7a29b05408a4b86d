"""Files in the formats of `torch.save`, written without PyTorch by `pickle` and `zipfile`."""

import collections
import io
import pickle
import zipfile

import numpy as np

STORAGE_KINDS = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "uint8": "Byte",
    "complex64": "ComplexFloat",
}
MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class Named:
    """A global that is pickled by its name, though it does not exist here."""

    def __init__(self, name):
        self.name = name

    def __call__(self, *arguments):
        return Reduced(self, arguments)


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


class Storage:
    def __init__(self, array, location="cpu", kind=None):
        self.array, self.location = array, location
        self.kind = kind or STORAGE_KINDS[array.dtype.name]


def view(storage, offset, shape, strides, *lazy_bits):
    rebuild = Named("torch._utils._rebuild_tensor_v2")
    return rebuild(storage, offset, shape, strides, False, collections.OrderedDict(), *lazy_bits)


def tensor(array, location="cpu"):
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    return view(Storage(array.reshape(-1), location), 0, array.shape, strides)


class _Pickler(pickle._Pickler):
    def __init__(self, file, protocol, id_suffix=()):
        super().__init__(file, protocol)
        self.keys, self._id_suffix = {}, id_suffix

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        kind = Named(f"torch.{value.kind}Storage")
        key = self.keys.setdefault(value, str(len(self.keys)))
        return "storage", kind, key, value.location, value.array.size, *self._id_suffix

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, Named):
            return super().save(value, save_persistent_id)
        module, _, name = value.name.rpartition(".")
        if self.proto < 4:
            return self.write(f"c{module}\n{name}\n".encode())
        self.save(module)
        self.save(name)
        return self.write(pickle.STACK_GLOBAL)


def members_of(state, protocol=2):
    pickler = _Pickler(file := io.BytesIO(), protocol)
    pickler.dump(state)
    storages = {f"data/{key}": storage.array.tobytes() for storage, key in pickler.keys.items()}
    return {"data.pkl": file.getvalue(), **storages, "version": b"3\n"}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as writer:
        for name, data in members.items():
            writer.writestr(f"model/{name}", data)
    return file.getvalue()


def new_file(state, protocol=2):
    return zipped(members_of(state, protocol))


def deflated_file(state, protocol=2):
    return zipped(members_of(state, protocol), zipfile.ZIP_DEFLATED)


def old_file(state, protocol=2):
    """Return a file in the format of before PyTorch 1.6."""
    file = io.BytesIO()
    for each in (MAGIC_NUMBER, 1001, {"little_endian": True, "type_sizes": {"long": 4}}):
        pickle.dump(each, file, protocol)
    (pickler := _Pickler(file, protocol, [None])).dump(state)
    storages = {key: storage.array for storage, key in pickler.keys.items()}
    pickle.dump(sorted(storages), file, protocol)
    for key in sorted(storages):
        file.write(storages[key].size.to_bytes(8, "little") + storages[key].tobytes())
    return file.getvalue()


WRITERS = [new_file, deflated_file, old_file]
