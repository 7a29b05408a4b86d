"""Old names."""

# Old names, until their users have been switched.
# isort: off
from gpuio.device import _frameworks

imported_for = _frameworks.imported_for
