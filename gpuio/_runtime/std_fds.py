"""A daemon may have closed descriptors 0 to 2, and whatever is opened next would take them.

libuv aborts when it closes one of those, and a stray message would land in a file of data.
"""

import os

import uvloop  # now, since it cannot be imported once the main thread has ended


def plug() -> None:
    """Put /dev/null where one is closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def new_loop() -> uvloop.Loop:
    plug()
    return uvloop.new_event_loop()
