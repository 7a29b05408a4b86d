"""A plugin with which a Lightning `Trainer` saves its checkpoints in the background.

    trainer = lightning.Trainer(plugins=[gpuio.integrations.lightning.CheckpointIO()])

This package imports Lightning, and only the public API of gpuio.

- _plugin.py            `CheckpointIO`
- _step_queue.py        does a removal or a link only once the save before it is durable
- _model_checkpoint.py  makes Lightning's `ModelCheckpoint` take account of saves in flight
- _file_system.py       lets Lightning list and open the URIs that fsspec does not know
"""

from gpuio.integrations.lightning import _file_system, _model_checkpoint
from gpuio.integrations.lightning._plugin import CheckpointIO

__all__ = ["CheckpointIO"]

CheckpointIO.__module__ = __name__
_model_checkpoint.install()
_file_system.register()
