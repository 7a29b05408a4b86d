"""A context's options come from its keywords, the environment and the defaults."""

import pytest

import gpuio
from gpuio._base.options import resolve_options


def test_a_keyword_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("GPUIO_STAGING_BYTES", "1.5 MiB")
    monkeypatch.setenv("GPUIO_THREADS", "3")
    monkeypatch.setenv("GPUIO_TOKEN", "secret")
    options = resolve_options(staging_bytes=None, threads=5, engine=None, token=None)
    assert (options.staging_bytes, options.threads, options.engine) == (3 << 19, 5, "auto")
    assert "secret" not in repr(options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engine", "fast"),
        ("threads", "0"),
        ("staging_bytes", "100"),
        ("cache_bytes", "lots"),
        ("stall_timeout", "nan"),
        ("device", "tpu"),
    ],
)
def test_a_bad_option_is_named(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        gpuio.Context(**{name: value})
    monkeypatch.setenv(f"GPUIO_{name.upper()}", value)
    with pytest.raises(ValueError, match=f"^GPUIO_{name.upper()}: "):
        gpuio.Context()
