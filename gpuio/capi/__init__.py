"""The C API: libgpuio, and the Python code that it calls. Its headers are in gpuio/include.

The library passes each call to the function of the same name in `_calls.py`, which runs it on a
blocking context. It links to no libpython, and finds the functions of the stable ABI by name, so
one build serves every version of Python.

Only the command line imports this package. It may import the public API and the layers below.

- csrc/        the library, which starts or joins an interpreter and passes each call on
- _bridge.py   the entry point that the library imports
- _calls.py    one function for each call of the library
- _objects.py  the objects that C's handles stand for
- _errors.py   turns exceptions into negative errnos
- cmake/       the package for `find_package(gpuio)`
"""

from pathlib import Path

LIBRARY = Path(__file__).with_name("libgpuio.so")
CMAKE_FOLDER = Path(__file__).with_name("cmake")
