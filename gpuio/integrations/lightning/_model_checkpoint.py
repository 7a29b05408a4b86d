"""Makes Lightning's `ModelCheckpoint` take account of saves that are in flight.

That callback assumes that a file exists once its save has returned, and gives a plugin no say. So
this module wraps some of its methods. For a trainer with another plugin, each calls the original.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from gpuio.integrations._folder_mirror import is_uri
from gpuio.integrations.lightning._plugin import CheckpointIO


def install() -> None:
    _wrap("on_train_start", _start_saving_in_background)
    _wrap("on_train_end", _finish_on_every_rank)
    _wrap("file_exists", _exists_once_saved)
    _wrap("_link_checkpoint", _link_once_saved)
    _wrap("_find_last_checkpoints", _find_last_by_uri)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the plugin, a function that makes the original call, and its arguments."""
    original = getattr(ModelCheckpoint, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        plugin = getattr(arguments["trainer"].strategy, "_checkpoint_io", None)
        call = functools.partial(original, *args, **kwargs)
        return (
            wrapper(plugin, call, *arguments.values())
            if isinstance(plugin, CheckpointIO)
            else call()
        )

    is_static = isinstance(inspect.getattr_static(ModelCheckpoint, name), staticmethod)
    setattr(ModelCheckpoint, name, staticmethod(method) if is_static else method)


def _start_saving_in_background(
    plugin: CheckpointIO, original: Callable[[], None], *_: Any
) -> None:
    plugin.in_background = True
    original()


def _finish_on_every_rank(
    plugin: CheckpointIO, original: Callable[[], None], _: Any, trainer: Any, *__: Any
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
