"""gpuio's pytest plugin, which pytest loads by itself.

It installs outside the package, as `pytest_gpuio`, so that it imports nothing and changes nothing
for a test that does not ask for it.

- The fixture `gpuio_sim` is a `Simulator` with a random seed. A failure prints the option
  `--gpuio-seed=N`, which gives every test that seed.
- The fixture `gpuio_ctx` is a `Context`, which is async in an async test and blocking in any other.
  It is simulated if the test has `gpuio_sim`. Its teardown raises an unretrieved failure.
- A test with either fixture fails if it returns before a request that it has made, in any context,
  is done.
- `@pytest.mark.gpuio(...)` takes the simulator's `seed` and `real_time`, and `allow_leaks`, which
  turns that check off. Its other keywords are the context's options.
- `@pytest.mark.gpu` or `gpu(count=2)` skips a test without that many GPUs, and says why. If your
  project declares a marker `gpu` of its own, the plugin leaves it to you.

To run every async test on both asyncio's loop and uvloop, use pytest-asyncio's hook:

```python title="conftest.py"
import asyncio

import uvloop


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
```

On uvloop, a simulated minute takes a real one, and `ctx.time()` does not start at 0. So keep the
tests that need virtual time on asyncio's loop:

```python title="test_loops.py"
import pytest


@pytest.mark.asyncio
async def test_on_both_loops(gpuio_ctx):
    assert (await gpuio_ctx.stat(".")).is_dir


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_in_virtual_time(gpuio_sim, gpuio_ctx):
    assert gpuio_ctx.time() == 0
```

```sh
pytest -q
```

```text title="Output"
...
3 passed ...
```
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import gpuio
    from gpuio.testing import Simulator

GPU_MARKER = "gpu(count=1): skip the test unless there are that many NVIDIA GPUs (gpuio)"
GPUIO_MARKER = (
    "gpuio(*, seed=None, real_time=False, allow_leaks=False, **context_options): "
    "configure the fixtures gpuio_sim and gpuio_ctx"
)
LEAKS_SHOWN = 10


@dataclasses.dataclass
class _TestSettings:
    """The settings of a test that uses one of gpuio's fixtures."""

    seed: int | None
    real_time: bool
    allow_leaks: bool
    options: dict[str, Any]
    simulated: bool = False
    mark: int = 0
    """Requests up to this number were made by fixtures, and do not count as leaked."""


_SETTINGS = pytest.StashKey[_TestSettings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpuio").addoption(
        "--gpuio-seed",
        type=int,
        metavar="N",
        help="the seed of gpuio's simulator (default: at random)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", GPU_MARKER)
    config.addinivalue_line("markers", GPUIO_MARKER)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("gpu")
    if marker and not _has_own_gpu_marker(item.config):
        from gpuio.testing._gpu_count import why_too_few

        count = next(iter(marker.args), marker.kwargs.get("count"))
        if reason := why_too_few(count if isinstance(count, int) else 1):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    if settings := item.stash.get(_SETTINGS, None):
        from gpuio.testing import _leaks

        settings.mark = _leaks.mark()
    yield from _failing_on_misuse()
    if settings and not settings.allow_leaks and (leaked := _leaks.since(settings.mark)):
        lines = "".join(f"\n  {line}" for line in leaked[:LEAKS_SHOWN])
        advice = "await each, or leave its context"
        pytest.fail(f"The test leaked {len(leaked)} request(s): {advice}.{lines}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None]:
    __tracebackhide__ = True
    yield from _failing_on_misuse()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    settings = item.stash.get(_SETTINGS, None)
    if settings and report.failed and settings.simulated:
        advice = f"To replay this run: --gpuio-seed={settings.seed}"
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("gpuio", advice)
        else:
            report.sections.append(("gpuio", advice))
    return report


@pytest.fixture
def gpuio_sim(request: pytest.FixtureRequest) -> Iterator[Simulator]:
    """A simulator, which stands in for every source of every context."""
    from gpuio.testing import Simulator

    settings = _settings_of(request)
    settings.simulated = True
    if settings.seed is None:
        settings.seed = int.from_bytes(os.urandom(4))
    with Simulator(seed=settings.seed, real_time=settings.real_time) as simulator:
        yield simulator


@pytest.fixture
def gpuio_ctx(request: pytest.FixtureRequest) -> Iterator[gpuio.Context]:
    """A context: async in an async test, else blocking. With gpuio_sim, it is simulated."""
    from gpuio.testing._fixture import context_for_a_test

    if "gpuio_sim" in request.fixturenames:
        request.getfixturevalue("gpuio_sim")  # It is set up first, so that it ends last.
    blocking = not _is_async(request.function)
    with context_for_a_test({"blocking": blocking, **_settings_of(request).options}) as context:
        yield context


def _failing_on_misuse() -> Generator[None]:
    __tracebackhide__ = True
    try:
        yield
    finally:
        checker = sys.modules.get("gpuio.testing._borrow_checker")
        misuses = checker.take_misuses() if checker else []
    if misuses:
        misuses[0].add_note("Something caught this error, but it fails the test all the same.")
        raise misuses[0]


def _settings_of(request: pytest.FixtureRequest) -> _TestSettings:
    if settings := request.node.stash.get(_SETTINGS, None):
        return settings  # type: ignore[no-any-return]
    from gpuio import Context

    known = ["seed", "real_time", "allow_leaks", *inspect.signature(Context).parameters]
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("gpuio"):  # The closest marker comes first.
        if marker.args or marker.kwargs.keys() - known:
            pytest.fail(f"The marker gpuio takes only the keywords {', '.join(known)}", False)
        options = {**marker.kwargs, **options}
    pinned, given = options.pop("seed", None), request.config.getoption("gpuio_seed")
    real_time, allow_leaks = options.pop("real_time", False), options.pop("allow_leaks", False)
    settings = _TestSettings(pinned if given is None else given, real_time, allow_leaks, options)
    request.node.stash[_SETTINGS] = settings
    return settings


def _is_async(test: Any) -> bool:
    inner = getattr(getattr(test, "hypothesis", None), "inner_test", test)
    return any(map(inspect.iscoroutinefunction, (test, inspect.unwrap(inner))))


def _has_own_gpu_marker(config: pytest.Config) -> bool:
    """Whether the project declares a marker `gpu`, and so means something of its own by it."""
    others = (line for line in config.getini("markers") if line != GPU_MARKER)
    return any(line.partition(":")[0].partition("(")[0].strip() == "gpu" for line in others)
