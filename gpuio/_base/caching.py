"""A `cached_property` that takes no lock, as the standard library's does from Python 3.12 on.

Python 3.11's holds one lock for all the instances of a class while it computes a value. A child
that is forked meanwhile inherits that lock held, and hangs on its first use of the property.

Two threads may now both compute a value, so computing it twice must do no harm.
"""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, function: Any) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()
