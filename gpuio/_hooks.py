"""Where `gpuio.testing` reaches in. Outside tests, both are None."""

from collections.abc import Callable
from typing import Any

simulation: Callable[[Any, Any], None] | None = None
"""While a simulator is entered: it takes over each new context's dispatcher and registry."""

on_plan: Callable[[Any], None] | None = None
"""Once there are fake GPU buffers: it is shown each transfer's operation, and may raise."""
