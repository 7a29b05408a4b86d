"""Adapters that put gpuio under other libraries. docs/integrations.md shows how to use each.

Each module imports its library, and this package imports none of them. They use only gpuio's public
API, so each is also an example of how to write another.
"""
