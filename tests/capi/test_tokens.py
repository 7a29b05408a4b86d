"""A C program's token, and the servers that it accepts."""

import errno
import os
from ctypes import byref, c_void_p

import pytest

from tests.capi.library import Config, Library

c = Library()


@pytest.mark.parametrize("given_by", ["config", "variable"])
def test_a_context_with_a_token_refuses_a_server_with_none(remote, tmp_path, monkeypatch, given_by):
    if given_by == "variable":
        monkeypatch.setenv("GPUIO_TOKEN", "horse")
    context = c.make("init", Config(token=b"horse" if given_by == "config" else None))
    assert c.create(context, f"{remote}/x", 9, 0, byref(c_void_p())) == -errno.EACCES
    assert "the server has no token" in c.error_message and "horse" not in c.error_message
    assert c.finalize(context) == 0 and not os.listdir(tmp_path)
