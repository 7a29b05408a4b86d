"""Old names."""

# Old names, until their users have been switched.
# isort: off
from gpuio.device import _errors, _gpu_lookup

gpu_named = _gpu_lookup.resolve_gpu
count_gpus = _gpu_lookup.count_gpus
usual_vendor = _gpu_lookup.default_vendor
status_error = _errors.status_error
