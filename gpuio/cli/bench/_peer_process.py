"""Runs the other end of a row's connection in a process of its own."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

PEER_EXIT_TIMEOUT_S = 10.0


@contextlib.contextmanager
def peer_process(run: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """Run `run(pipe, *arguments)` in a new process, and yield the other end of that pipe.

    `run` must return once the pipe is closed.
    """
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=run, args=(theirs, *arguments), daemon=True)
    with theirs:
        process.start()
    try:
        with ours:
            yield ours
    except EOFError:
        raise ChildProcessError("the other process failed: see above") from None
    finally:
        process.join(PEER_EXIT_TIMEOUT_S)
        process.kill()
