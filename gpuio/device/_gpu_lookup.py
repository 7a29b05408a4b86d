"""gpuio finds the GPU that a name such as `"cuda:1"` or `"rocm:0"` stands for, and counts GPUs.

| `device` | Meaning |
|---|---|
| `"rocm:N"`, `"rocm"` | AMD's GPU N, or the current one |
| `"cuda:N"`, `"cuda"`, the default | NVIDIA's, unless one of the cases below applies |

`"cuda"` means AMD's if the frameworks that are imported are ROCm builds, as it does in those
frameworks, or if HIP is loaded and no NVIDIA GPU can be used. A buffer's vendor follows from its
address, so one context, and even one request, may use both vendors' GPUs.

ROCm needs HIP 5, 6 or 7 at run time, and no extra. gpuio uses the copy of HIP that the process has
loaded, and host IO does not initialise it. It loads HIP itself only for the device `"rocm"` and in
its commands: from `$ROCM_PATH/lib`, the system's library path, or `/opt/rocm/lib`. If there is
none, or it finds no GPU, `UnavailableError` says what is missing. **Import PyTorch first**, since
it brings its own HIP, and a second one would not know its memory.

The arrays of the ROCm builds of PyTorch and CuPy are buffers, and so is whatever offers
`__cuda_array_interface__`, or DLPack's `kDLROCM` or `kDLROCMHost`. Transfers follow HIP's streams
and events as they do CUDA's, and do not invalidate the capture of a HIP graph. gpuio's kernels,
KvikIO and UCXX are only for NVIDIA's GPUs, so these things differ on AMD's:

- Files and drives go through pinned staging. There is no GDS, whatever the `engine`, and the page
  cache is not pinned in place.
- Each small piece is a separate copy, and an urgent one waits for those that are queued.
- Each request that waits for an event by `after=` holds a HIP stream, which is reused but never
  destroyed. For hundreds of requests at once, pass the stream instead.
- With no `framework`, new arrays are PyTorch's if that is imported and CuPy is not.
- A pinned region may have another address on the GPU than on the host. A region on the other
  vendor's GPU is copied through the host, 4 MiB at a time.
- On `rdma://` a buffer takes TCP, or is staged for libfabric. An exposed array is served through
  host memory.
- An array has no cache, and so no read-ahead or prefetch. Ids on the GPU are copied to the host
  first. `kernel_view` raises `UnavailableError`.
- `gpuio check` compares the bytes on the host, and `gpuio bench` does not measure these GPUs.
"""

from gpuio._base.errors import UnavailableError
from gpuio.device import _gpu, _vendors
from gpuio.device._frameworks import built_for, imported_for
from gpuio.device._vendors import AMD, NVIDIA

HIP_REQUIREMENTS = "it needs an AMD GPU, the amdgpu driver, and access to /dev/kfd"


def count_gpus(vendor: int = NVIDIA) -> int:
    """Return how many GPUs a vendor has, or raise an UnavailableError that says why it has none.

    This initialises the driver, but creates no context.
    """
    if vendor == AMD:
        return _count_amd_gpus()
    try:
        if count := _gpu.device_count(NVIDIA):
            return count
        why = "the NVIDIA driver finds none"
    except ImportError as error:
        why = str(error) if _gpu.lost_to_fork() else "there is no NVIDIA driver (libcuda.so.1)"
    except _gpu.DriverError as error:
        why = f"the NVIDIA driver reports {_gpu.error_name(-error.args[0])}"
    raise UnavailableError(f"no GPU can be used: {why}")


def default_vendor(framework: str | None = None) -> int:
    """Return the vendor that "cuda" stands for: that of `framework`, or of the imported ones.

    It is never AMD unless the process has loaded HIP. gpuio must not load HIP first, because a
    framework may still bring its own copy.
    """
    if not _vendors.hip_is_loaded():
        return NVIDIA
    frameworks = [framework] if framework in ("cupy", "torch") else ["cupy", "torch"]
    builds = {vendor for vendor in map(built_for, frameworks) if vendor is not None}
    if len(builds) == 1:
        return builds.pop()
    try:
        count_gpus(NVIDIA)
    except UnavailableError:
        return AMD
    return NVIDIA


def resolve_gpu(device: str | None, framework: str | None = None) -> int:
    """Return the GPU that "cuda:N" or "rocm:N" names. Without N, return the current GPU."""
    if device == "cpu":
        raise UnavailableError('no GPU can be used: the context\'s device is "cpu"')
    kind, _, number = (device or "").partition(":")
    vendor = AMD if kind == "rocm" else default_vendor(framework)
    count = count_gpus(vendor)
    if not number:
        torch = imported_for("torch", vendor)
        if hasattr(torch, "cuda") and torch.cuda.is_initialized():
            return vendor + int(torch.cuda.current_device())
        return _gpu.current_device(vendor)
    if int(number) >= count:
        raise ValueError(f"there is no device {device}: this process has {count} GPU(s)")
    return vendor + int(number)


def _count_amd_gpus() -> int:
    try:
        if count := _gpu.device_count(AMD):
            _vendors.expect_amd()
            return count
        why = f"HIP finds none: {HIP_REQUIREMENTS}"
    except ImportError as error:
        why = str(error)
    except _gpu.DriverError as error:
        why = f"HIP reports {_gpu.error_name(-error.args[0])}: {HIP_REQUIREMENTS}"
    raise UnavailableError(f"no AMD GPU can be used: {why}")
