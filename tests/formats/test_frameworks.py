"""The members of a .npz file, as the real PyTorch receives them."""

import numpy as np
import pytest

import gpuio
from gpuio.checkpoints import _fill
from tests import gpu
from tests.checkpoints.files import assert_same, random_array, saved
from tests.support import KiB

pytestmark = pytest.mark.frameworks

DEVICES = [
    "cpu",
    pytest.param("cuda:0", marks=pytest.mark.skipif(not gpu.IS_REAL, reason="needs a GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
def test_members_reach_torch_s_tensors_and_are_verified(tmp_path, monkeypatch, device):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 16 * KiB)
    arrays = {dtype: random_array((300, 70), dtype) for dtype in ("?", "u2", "u4", "i8", "u8")}
    arrays |= {"scalar": np.array(1.5), "empty": np.ones((0, 2)), "turned": arrays["i8"].T}
    data = bytearray(saved(np.savez, **arrays))
    (path := tmp_path / "x.npz").write_bytes(data)
    with gpuio.Context(device=device) as ctx:
        found = ctx.load(path, framework="torch")
        assert {tensor.device for tensor in found.values()} == {torch.device(device)}
        assert_same(found, arrays, lambda tensor: tensor.cpu().numpy())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        with pytest.raises(gpuio.FormatError, match="CRC"):
            ctx.load(path, into=found)
