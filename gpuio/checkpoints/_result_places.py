"""A load chooses a framework and a device for each new array.

The memory comes from that framework, on the caller's current stream. The tensors of most files all
go to `framework` and `device`, or else to the context's defaults. That includes a *plain* state,
which has only dicts, lists, tuples, scalars, and dense tensors of one framework and one kind of
device that need no gradient. So pass `framework="torch"` for PyTorch's tensors.

In any other state that gpuio has saved, each tensor comes back in its own framework. It is on the
host if it was there, and otherwise on the load's device. So one file can hold weights from a GPU
and the random states of Python, NumPy and PyTorch. `framework` and `device` override that, but
NumPy's random states always stay NumPy's, and sparse and quantized tensors stay PyTorch's.
"""

import contextlib

from gpuio._base.caching import cached_property
from gpuio._base.errors import UnavailableError
from gpuio.device import HOST, Placement
from gpuio.formats.trees import Origin


class ResultPlaces:
    """The load's keywords `framework` and `device`. A choice may be made on any thread."""

    def __init__(self, framework: str | None, device: object, default: str | None) -> None:
        """This runs on the caller's thread. `default` is the context's device."""
        self._framework, self._default = framework, default
        self._device = None if device is None else Placement.name_of(device)
        self._current_gpu = next(iter(Placement.torch_gpus()), None)
        self._chosen: dict[tuple[str | None, str | None], Placement] = {}

    @property
    def is_meta(self) -> bool:
        return self._device == "meta"

    @cached_property
    def usual(self) -> Placement:
        """Where an array goes if it has no origin. Ask first on the caller's thread."""
        if self.is_meta:
            return Placement.on_meta(self._framework)
        usual = Placement.choose(self._framework, self._device, self._default)
        if usual.device != HOST:
            self._current_gpu = usual.device
        return usual

    @property
    def for_meta_tensors(self) -> Placement:
        return self._choose("torch", self._device)

    def of(self, origin: Origin | None, in_into: Placement | None = None) -> Placement:
        """Return where an array goes, given where it was saved from.

        For a value of `into`, `in_into` is the usual place, and what was on the host stays there.
        """
        usual = in_into or self.usual
        if not origin or (usual.is_meta and not origin.is_required):
            return usual
        framework, on_host, is_required = origin
        device = in_into.device_name if in_into else self._device
        if usual.is_meta or (on_host and (in_into or device is None)):
            device = "cpu"
        if framework and is_required:
            return self._choose(framework, "cpu" if framework == "numpy" else device)
        if framework and not self._framework:
            # The framework may not be installed, or be unable to use the device.
            with contextlib.suppress(UnavailableError, ValueError):
                return self._choose(framework, device)
        if device == "cpu":
            return Placement("numpy" if usual.framework == "cupy" else usual.framework, HOST)
        return usual

    def beside(self, framework: str | None, device: int | None) -> Placement:
        """Return the usual place in a load whose `into` has arrays like this, if it has any."""
        name = self._device
        if name is None and device is not None:
            name = Placement("", device).device_name
        framework = self._framework or framework
        return self._choose(None if framework == "numpy" and name != "cpu" else framework, name)

    def _choose(self, framework: str | None, device: str | None) -> Placement:
        if (framework, device) not in self._chosen:
            chosen = Placement.choose(framework, device, self._default)
            has_index = ":" in (device or self._default or "")
            if chosen.device != HOST and not has_index and self._current_gpu is not None:
                chosen = chosen._replace(device=self._current_gpu)
            self._chosen[framework, device] = chosen
        return self._chosen[framework, device]
