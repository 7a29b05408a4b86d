"""Many sources as one array, which is their rows one after another.

The opening records the settled revision of each local shard as a *known file*. A fetch cuts its
pieces at the ends of the shards, and reads each shard in one of two ways. Known files are read as a
*set*, which the transport opens and closes as it goes, and their revisions are checked afterwards.
Any other shard, and one that has changed, is opened as an array's file is.
This package may import what `gpuio.arrays` may.

    _storage    `Shards`: the opening, and the fetches
    _pool       keeps the shards that were used last open, within the limit on open files
    _pieces     sorts pieces by shard, with no IO
"""

from gpuio.arrays.shards._storage import Shards

__all__ = ["Shards"]
