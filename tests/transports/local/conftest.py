import errno
import os

import pytest

from gpuio.transports.engine import _engine


@pytest.fixture(params=["nameless", "named"])
def temporaries(request, monkeypatch):
    """Run the test with O_TMPFILE, and again as on a file system that lacks it."""
    real_open = _engine.open

    def refusing(path, flags, *rest):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(path, flags, *rest)

    if request.param == "named":
        monkeypatch.setattr(_engine, "open", refusing)
