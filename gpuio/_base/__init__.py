"""The types and plain functions that every layer uses. They import nothing else of gpuio.

- errors.py     gpuio's exceptions
- priority.py   the priority classes
- source.py     the parser of paths and URIs
- masking.py    keeps the secrets in a source out of whatever is shown or stored
- options.py    a context's options
- edf_queue.py  the order in which the waiters of one class are served
- cgroup.py     how many cores and how much memory the process may use
- timestamps.py how finely the timestamps of files advance
- linux.py      constants that some builds of Python lack
- caching.py    a `cached_property` that is safe across a fork
"""
