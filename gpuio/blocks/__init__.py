"""A cache of blocks, such as those of a KV cache, in tiers of memory, disks and remote storage.

It may import the core's `__init__`, the transport protocol, `device`, `_runtime` and `_base`.
`_api/block_store.py` has the public calls, and documents how a store behaves.

Each process has its own *index* of each tier, in C: a hash table of the keys' digests, and a
segmented LRU. A slot that is in use is *pinned*, and cannot be evicted. A slot is claimed before
its bytes are written, and gets its record afterwards, so no get finds half a block.

A put and a get move *batches* of blocks. A batch is one transfer for each device. On a GPU, one
call of the CRC-32 kernel checksums it. On the host, the engine's workers checksum each chunk as
they move it to or from a local folder or a region of host memory. Other tiers need a second pass.

The store
    _store         Opens and closes the tiers, and answers the calls that move no blocks.
    _put, _get     The work of a put, and of a get.
    _requests      Their requests and operations.
    _contents      The tiers and the puts in flight, which together say what is present.
    _lease         The pins that keep a call's blocks from eviction.
    _writer        Fills a tier with blocks, for a put or a promotion.
    _write_budget  Bounds the bytes that are being written to a tier.
    _block_memory  Where a call's blocks are in memory.
    _format        Digests, records, and how a block is stored.
    _stats         The counters.
The tiers
    _tier          What they share.
    _region_tier   Slots in a region of memory.
    _folder_tier   Slots in the files of a local folder, which processes share by `_journal`.
    _stripes       Which of those files has which bytes.
    _object_tier   A file for each block, in a bucket or on a server.
Compiled code
    _tables.pyi    Documents the C extension: the index, the hashes and the journal's IO.

Only the requests and the counters are imported with gpuio. The rest comes with the first store.
"""

from typing import TYPE_CHECKING

from gpuio._runtime import lazy_import
from gpuio.blocks._requests import Getting, Putting
from gpuio.blocks._stats import TierStats, context_block_stats

if TYPE_CHECKING:
    from gpuio.blocks._store import TieredStore

__all__ = ["Getting", "Putting", "TierStats", "TieredStore", "context_block_stats", "store_class"]


def store_class() -> "type[TieredStore]":
    """Import and return the class of stores."""
    found: type[TieredStore] = lazy_import.attribute(f"{__name__}._store:TieredStore")
    return found
