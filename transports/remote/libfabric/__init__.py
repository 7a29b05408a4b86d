"""The libfabric data path of rdma://. It is imported only when a request asks for it.

It may import the files of `remote` that the client and the server share, except `backends`, which
imports it.

- _endpoint.py    the `FabricEndpoint`
- _providers.py   lists the providers to try for a session, best first
- _library.py     loads the binding, and configures libfabric
- _binding.pyi    the binding's interface
- csrc/           the binding, which is built only where libfabric is installed: see endpoint.h
"""

from gpuio.transports.remote.libfabric._endpoint import LibfabricEndpoint
from gpuio.transports.remote.libfabric._library import version
from gpuio.transports.remote.libfabric._providers import Provider, cards, providers_for

__all__ = ["LibfabricEndpoint", "Provider", "cards", "providers_for", "version"]
