"""What becomes of an async context's requests when the program ends without closing it.

They are cancelled and waited for. Else their workers would still be inside KvikIO or the driver as
those are torn down, and a replacement could leave its temporary file behind.
"""

import asyncio

from gpuio import _forks, _steps
from gpuio._dispatcher import Dispatcher
from gpuio._operation import LEAVE, Operation


async def _cancel_all(dispatcher: Dispatcher) -> None:
    dispatcher.move_to(asyncio.get_running_loop())
    op = Operation(dispatcher, LEAVE, "gpuio.Context")
    await dispatcher.launch(op, _steps.outlast, list(dispatcher.live), True, cleanup=True)


def cancel_what_is_left() -> None:
    for dispatcher in list(_forks.dispatchers):
        loop = dispatcher.reactor.loop
        if dispatcher.thread or not loop or not dispatcher.live:
            continue
        if loop.is_running():  # on a daemon thread
            cancelling = asyncio.run_coroutine_threadsafe(_cancel_all(dispatcher), loop)
            cancelling.exception(min(2 * dispatcher.options.stall_timeout, 3600))
        else:  # on a loop of our own, so that none of the application's tasks runs again
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(_cancel_all(dispatcher))
