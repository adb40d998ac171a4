"""How many large bodies of one token are read for ingest at a time. The others wait unread, which costs nothing.

Reading a body only to refuse it later takes the event loop about as long as reading one that is stored. Thousands of
senders that repeat large requests would leave it no time for anyone's small ones.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from heartbeat.api.auth import split_authorization
from server.web.ingest import MAX_WAIT_SECONDS, Overloaded

LARGE_BYTES = 2**16  # as sent; a vital request is never larger
AT_ONCE = 64
# A refused body has to be read too, to keep its connection, and may come again at once.
SECONDS_BETWEEN_REFUSALS = 0.02


class _Places:
    def __init__(self) -> None:
        self.free, self.refusing = asyncio.Semaphore(AT_ONCE), asyncio.Lock()


_by_token: WeakValueDictionary[str, _Places] = WeakValueDictionary()


@asynccontextmanager
async def place(authorization: str, length: int) -> AsyncIterator[None]:
    """Hold this from before a request's body is read until it has been answered."""
    if length <= LARGE_BYTES:
        yield
        return
    _, token = split_authorization(authorization)
    places = _by_token.setdefault(token, _Places())
    try:
        async with asyncio.timeout(MAX_WAIT_SECONDS):
            await places.free.acquire()
    except TimeoutError:
        async with places.refusing:
            await asyncio.sleep(SECONDS_BETWEEN_REFUSALS)
        raise Overloaded from None
    try:
        yield
    finally:
        places.free.release()
