"""Lets asyncio await requests. An event loop needs one descriptor, however many there are."""

import asyncio
import itertools

from ._native import Doorbell, Request


class _Waiters:
    """The tasks of one event loop that are waiting for requests."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.doorbell = Doorbell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.tokens = itertools.count()
        loop.add_reader(self.doorbell, self.wake)

    def wake(self) -> None:
        for token in self.doorbell.take():
            future = self.futures.get(token)
            if future and not future.done():
                future.set_result(None)

    async def wait(self, request: Request) -> None:
        token = next(self.tokens)
        self.futures[token] = self.loop.create_future()
        try:
            self.doorbell.watch(request, token)
            await self.futures[token]
        finally:
            del self.futures[token]
            if not self.futures:
                del _WAITERS[self.loop]
                self.loop.remove_reader(self.doorbell)


_WAITERS: dict[asyncio.AbstractEventLoop, _Waiters] = {}


async def outcome(request: Request) -> None:
    """Return once the request has succeeded, or raise its failure."""
    if not request.done():
        loop = asyncio.get_running_loop()
        if loop not in _WAITERS:
            _WAITERS[loop] = _Waiters(loop)
        await _WAITERS[loop].wait(request)
    request.wait(0)
