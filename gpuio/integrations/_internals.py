"""Checks that a library's internals are as an adapter expects, before it wraps any of them."""

import inspect
from collections.abc import Sequence
from typing import Any

import gpuio


def unsupported(library: Any, problem: str) -> gpuio.UnavailableError:
    return gpuio.UnavailableError(
        f"gpuio's adapter does not work with {library.__name__} {library.__version__}: {problem}. "
        "The manual's reference on integrations lists the tested releases"
    )


def checked_function(library: Any, owner: Any, name: str, parameters: Sequence[str]) -> Any:
    """Return a module's or a class's function. Raise UnavailableError unless it takes these first.

    One that takes `*args` first passes, since that is another package's wrapper of the function.
    """
    function = getattr(owner, name, None)
    if not inspect.isfunction(function):
        raise unsupported(library, f"{owner.__name__} has no function {name}")
    found = list(inspect.signature(function).parameters.values())
    for number, expected in enumerate(parameters):
        if number < len(found) and found[number].kind is inspect.Parameter.VAR_POSITIONAL:
            break
        if number >= len(found) or found[number].name != expected:
            raise unsupported(library, f"{name} does not take ({', '.join(parameters)})")
    return function
