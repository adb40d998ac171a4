"""The monitor's one connection to the server. Each batch goes out with the others, and gets its own reply."""

from __future__ import annotations

import gzip
import json
import math
import queue
import threading
import time
from typing import Callable

from trainbeat._errors import never_raises
from trainbeat._sender import Link
from trainbeat._signals import start_thread
from trainbeat._transport import Connection, Reply
from trainbeat.monitor.batching import Batcher, Entry, Json, encode, is_routine

# Statuses of a whole request that may be the fault of one batch in it.
PERHAPS_ONE_BATCH = (400, 413, 500)
# Statuses of a server, or of a proxy before it, that lacks the route.
NO_ROUTE = (404, 405)


class Uplink:
    def __init__(self, url: str, token: str) -> None:
        self.pace = 0.0  # from the latest reply
        self._connection = Connection(url, token)
        self._batcher = Batcher()
        self._changed = threading.Condition()
        start_thread("uplink", self._work)

    def post(self, batch: Json, text: bytes, urgent: bool, is_changed: bool = False) -> Reply | None:
        """Wait for the server's reply to the batch that was read from `text`. None means that it should go alone."""
        replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        entry = Entry(batch, replies.put, len(text), text=b"" if is_changed else text)
        with self._changed:
            self._batcher.add(entry, time.monotonic(), urgent)
            self._changed.notify()
        return replies.get()

    def _work(self) -> None:
        while True:
            with self._changed:
                while (wait := self._batcher.due_at - time.monotonic()) > 0:
                    self._changed.wait(None if wait == math.inf else wait)
                entries = self._batcher.take()
            replies = self._send(entries) or [None] * len(entries)
            for entry, reply in zip(entries, replies):
                entry.reply_to(reply)

    @never_raises
    def _send(self, entries: list[Entry]) -> list[Reply | None]:
        batches = [entry.batch for entry in entries]
        body = gzip.compress(encode(entries), 1)
        whole = self._connection.post(body, "batches", is_routine(entries, self.pace))
        if whole.status in NO_ROUTE:  # such a server would take the monitor's own batches for the rank's
            return [whole if batch.get("by_monitor") else None for batch in batches]
        if whole.status != 200:
            return [None if whole.status in PERHAPS_ONE_BATCH and len(batches) > 1 else whole] * len(batches)
        self.pace = whole.body.get("interval") or 0.0
        bodies = whole.body["replies"]
        return [self._connection.reply_in({**bodies[index], "interval": self.pace}) for index in range(len(batches))]


class LocalLink(Link):
    """The link of a sender in the monitor's own process."""

    def __init__(self, uplink: Uplink, phase: float) -> None:
        super().__init__()
        self._uplink, self.phase = uplink, phase

    def post(self, body: bytes, is_urgent: Callable[[], bool]) -> Reply | None:
        text = gzip.decompress(body)
        return self._uplink.post(json.loads(text), text, is_urgent())
