"""Keeps gpuio's descriptors from getting the numbers 0 to 2, which a daemon may have closed.

libuv aborts when it closes one of those, and a stray message would be written into a file of data.
"""

import os

import uvloop  # It is imported now, since that fails once the main thread has ended.


def plug() -> None:
    """Open /dev/null on each of the standard descriptors that is closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def new_loop() -> uvloop.Loop:
    plug()
    return uvloop.new_event_loop()
