"""The libfabric data path of rdma://. Only a request or a client that asks for it imports this.

- _library.py   the loading of the shim, and the settings that libfabric starts with
- _providers.py   which providers to try for a connection, best first
- _endpoint.py      messages between two buffers, as `gpuio.transports.remote.endpoint` describes
- csrc/         the shim, which is built only where libfabric is installed; see endpoint.h
"""

from gpuio.transports.remote.libfabric._endpoint import LibfabricEndpoint
from gpuio.transports.remote.libfabric._library import version
from gpuio.transports.remote.libfabric._providers import Provider, cards, providers_for

__all__ = ["LibfabricEndpoint", "Provider", "cards", "providers_for", "version"]
