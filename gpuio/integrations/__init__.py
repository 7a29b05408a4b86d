"""Adapters that put gpuio under other libraries.

Each module imports its library, and this package imports none of them. They use only gpuio's public
API, so each is also an example of how to write another. Each leaves every decision to its library,
and replaces only the IO.

- dcp/             a writer and a reader for torch.distributed.checkpoint
- lightning/       a plugin with which a Trainer saves in the background
- lmcache.py       an L2 adapter for LMCache, on a block store
- transformers.py  from_pretrained
- vllm.py          vLLM's --load-format gpuio
- zarr.py          a store for zarr-python, xarray and Dask
- vllm_kv/         vLLM's KV offloading, on a block store

What they share:

- _shared_context.py  the context of an adapter that is given none
- _internals.py       checks a library's internals before an adapter relies on them
- _tensor_reader.py   reads ahead of a library that takes one tensor at a time
- _key_batches.py     splits more keys than a call of a block store takes
- _folder_mirror.py   a local stand-in for a model's folder that is at a URI
"""
