"""The classes of the features that `import gpuio` does not import. Each is imported at first use.

An annotation names one as "lazy.Array", which `typing.get_type_hints` can resolve too.
"""

from typing import TYPE_CHECKING

from gpuio._runtime import lazy_import

__all__ = ["Array", "BlockingArray", "Stream"]

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingArray
    from gpuio.arrays import Array
    from gpuio.pipelines import Stream
else:

    def __getattr__(name: str) -> type:
        if name in ("Array", "BlockingArray"):
            return lazy_import.module("gpuio.arrays").Array
        if name == "Stream":
            return lazy_import.module("gpuio.pipelines").Stream
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
