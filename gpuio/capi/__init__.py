"""The C API: libgpuio, and the Python that it calls. Its headers are in gpuio/include.

- csrc/        the library, which finds or joins an interpreter and passes each call on
- _bridge.py   where those calls arrive
- _calls.py    what each does
- _objects.py  what each kind of handle stands for
- _errors.py  exceptions as negative errnos
- cmake/       the package for `find_package(gpuio)`
"""

from pathlib import Path

LIBRARY = Path(__file__).with_name("libgpuio.so")
CMAKE_FOLDER = Path(__file__).with_name("cmake")
