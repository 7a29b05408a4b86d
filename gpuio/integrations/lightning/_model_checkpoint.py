"""Makes Lightning's `ModelCheckpoint` take account of saves that are in flight.

That callback assumes that a file exists once its save has returned, and gives a plugin no say. So
this module wraps some of its methods. For a trainer with another plugin, each calls the original.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

from gpuio.integrations._folder_mirror import is_uri
from gpuio.integrations._internals import checked_function
from gpuio.integrations.lightning._plugin import CheckpointIO


def install() -> None:
    """Wrap every method, or else raise UnavailableError and wrap none."""
    methods = [
        _wrapped("on_train_start", ["self", "trainer"], _start_saving_in_background),
        _wrapped("on_train_end", ["self", "trainer"], _finish_on_every_rank),
        _wrapped("file_exists", ["self", "filepath", "trainer"], _exists_once_saved),
        _wrapped("_link_checkpoint", ["trainer", "filepath", "linkpath"], _link_once_saved),
        _wrapped("_find_last_checkpoints", ["self", "trainer"], _find_last_by_uri),
    ]
    for name, method in methods:
        setattr(ModelCheckpoint, name, method)


def _wrapped(name: str, parameters: list[str], wrapper: Callable[..., Any]) -> tuple[str, Any]:
    """`wrapper` takes the plugin, a function that makes the original call, and `parameters`."""
    original = checked_function(lightning, ModelCheckpoint, name, parameters)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        plugin = getattr(getattr(given.get("trainer"), "strategy", None), "_checkpoint_io", None)
        call = functools.partial(original, *args, **kwargs)
        if not isinstance(plugin, CheckpointIO):
            return call()
        return wrapper(plugin, call, *(given[each] for each in parameters))

    return name, method if parameters[0] == "self" else staticmethod(method)


def _start_saving_in_background(
    plugin: CheckpointIO, original: Callable[[], None], _: Any, trainer: Any
) -> None:
    plugin.in_background = not _uploads_after_each_save(trainer)
    original()


def _uploads_after_each_save(trainer: Any) -> bool:
    """W&B's and MLflow's loggers can, and would pass over a file that is not there yet."""
    keeps_all = any(getattr(each, "save_top_k", 0) == -1 for each in trainer.checkpoint_callbacks)
    modes = [getattr(logger, "_log_model", None) for logger in trainer.loggers]
    return "all" in modes or (keeps_all and True in modes)


def _finish_on_every_rank(
    plugin: CheckpointIO, original: Callable[[], None], _: Any, trainer: Any
) -> None:
    """Only rank 0 saves, but any rank may open `best_model_path` once training has ended."""
    original()
    plugin.teardown()
    trainer.strategy.barrier("gpuio.CheckpointIO")


def _exists_once_saved(
    plugin: CheckpointIO, original: Callable[[], bool], callback: Any, path: str, _: Any
) -> bool:
    """Otherwise a new checkpoint could get the name of one in flight, and replace it."""
    plugin.wait(path)
    callback._fs.invalidate_cache()
    return original()


def _link_once_saved(plugin: CheckpointIO, _: Any, trainer: Any, path: str, link: str) -> None:
    """Otherwise `last.ckpt` would point to nothing during a save, and after one that failed."""
    if trainer.is_global_zero:
        plugin.link_checkpoint(path, link)


def _find_last_by_uri(
    plugin: CheckpointIO, original: Callable[[], set[str]], callback: Any, _: Any
) -> set[str]:
    """The original treats a URI as a path, so `ckpt_path="last"` would find nothing."""
    plugin.wait()
    callback._fs.invalidate_cache()
    if not is_uri(callback.dirpath):
        return original()
    return {os.path.join(callback.dirpath, os.path.basename(path)) for path in original()}
