"""What the tests of the libfabric data path share."""

import pytest

from gpuio.transports.remote import backends

ONLY = "via=libfabric&fallback=false"
NEEDED = [
    pytest.mark.libfabric,
    pytest.mark.skipif(not backends.binding_path(), reason=backends.NO_BINDING),
]
VIA = pytest.param("libfabric", marks=NEEDED)
