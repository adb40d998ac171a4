"""What waits to be sent: a buffer that the job appends to, and the batches that are made from it. Both are bounded."""

from __future__ import annotations

import itertools
import time
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from trainbeat._batch import Batch, chunks, encode, seal
from trainbeat._guard import warn
from trainbeat._progress import Beat
from trainbeat._spool import Spool
from trainbeat._values import settle

# The buffer's size is an estimate in bytes, from what a heartbeat and each of its values cost as Python objects.
MOST_BUFFERED = 80 * 2**20
BEAT_BYTES, VALUE_BYTES = 500, 50
ROW_BYTES, ROW_VALUE_BYTES = 230, 8
PACK_SLICE = 0.2  # seconds; pings and requests get their turn in between
MOST_IN_MEMORY = 16 * 2**20  # of compressed batches


class Outbox:
    """`put` takes no lock, so it is safe in a signal handler. The sender's lock guards everything else."""

    def __init__(self, identity: dict[str, Any], details: dict[str, Any], spool: Spool) -> None:
        self.details = details  # replaced, never changed in place
        self.batches: deque[Batch] = deque()
        self.spool = spool
        self.packed_all = True  # False while it is behind, or a value on a device holds up the buffer
        self.behind = False  # the last `pack` ran out of time
        self._identity = identity
        self._details_sent: dict[str, Any] | None = None
        self._buffer: deque[tuple[Any, ...]] = deque()  # heartbeats and rows, each after its weight
        self._names: tuple[str, ...] = ()
        self._weight_in = self._weight_out = 0
        self._refused = self._discarded = 0  # one counter for the job's thread and one for the sender's
        self._in_memory = 0
        self._seq = itertools.count()

    @property
    def dropped(self) -> int:
        return self._refused + self._discarded

    @property
    def filling(self) -> bool:
        return self.behind or self._weight_in - self._weight_out > MOST_BUFFERED // 10

    def put(self, beat: Beat, values: int = 0, pending: bool = False) -> None:
        if self._admit(weight := BEAT_BYTES + VALUE_BYTES * values, beat["msg_type"] == "end"):
            self._buffer.append((weight, beat, pending))

    def put_row(self, step: int, metrics: Mapping[str, float]) -> None:
        """Train metrics that are plain numbers. Kept like this, a burst of them takes a third of the memory."""
        names, values = tuple(metrics), array("d", list(metrics.values()))
        weight = ROW_BYTES + ROW_VALUE_BYTES * len(values)
        if names != self._names:
            self._names = names
            weight += VALUE_BYTES * len(names)
        else:
            names = self._names
        if self._admit(weight):
            self._buffer.append((weight, names, values, step, time.time()))

    def refuse(self) -> None:
        self._refused += 1

    def pack(self, force: bool = False) -> None:
        """Turn the buffer into batches: for a slice of time and, unless forced, up to a value still on a device."""
        until = time.monotonic() + PACK_SLICE
        self.behind = False
        for chunk in chunks(self._drain(force)):
            self._add(self._seal(chunk), self.batches.append)
            if self._in_memory > MOST_IN_MEMORY:
                self.save()
            if self._buffer and time.monotonic() > until:
                self.behind, self.packed_all = True, False
                break

    def pack_last(self) -> None:
        """There is time for one more slice. Of what is left then, only the end is kept."""
        self.pack(force=True)
        while len(self._buffer) > 1:
            self._buffer.popleft()
            self._discarded += 1
        self.pack(force=True)

    def alone(self, beat: Beat) -> Batch:
        """A batch that skips the queue."""
        return self._seal([encode(beat)])

    def delivered(self, batch: Batch) -> None:
        if batch.details is not None:
            self._details_sent = batch.details
        self.remove(batch)

    def replace(self, batch: Batch, parts: list[Batch]) -> None:
        self.remove(batch)
        for part in reversed(parts):
            part.details = batch.details
            self._add(part, self.batches.appendleft)
        if not parts:
            self._discarded += batch.count

    def remove(self, batch: Batch) -> None:
        if batch in self.batches:
            self.batches.remove(batch)
            self._in_memory -= len(batch.body)
            self.spool.forget(batch)

    def save(self) -> None:
        """Move the batches to disk. Where there is no room, the oldest go: the newest say how the job is doing."""
        try:
            for batch in [batch for batch in self.batches if batch.body]:
                while not (room := self.spool.has_room(batch.size)) and self.batches[0].path:
                    self._discard_oldest()
                if room:
                    self.spool.store(batch)
                    self._in_memory -= batch.size
            self.spool.touch()
        except OSError as error:
            warn(f"cannot spool to {self.spool.folder.parent} ({error.strerror}); set TRAINBEAT_SPOOL_DIR", "spool")
        while self._in_memory > MOST_IN_MEMORY:
            self._discard_oldest()

    def abandon(self) -> int:
        """Leave what is on disk to another process, and count the rest as dropped. Gives the number left."""
        self._discarded += sum(batch.count for batch in self.batches if not batch.path)
        if left := sum(batch.count for batch in self.batches if batch.path):
            self.spool.release()
        return left

    def _discard_oldest(self) -> None:
        warn("there is no more room for unsent heartbeats, and the oldest are dropped")
        self.replace(self.batches[0], [])

    def _add(self, batch: Batch, insert: Any) -> None:
        insert(batch)
        self._in_memory += batch.size

    def _seal(self, beats: list[str]) -> Batch:
        details = None if self.details is self._details_sent else self.details
        envelope = {**(details or {}), **self._identity, "seq": next(self._seq)}
        if self.dropped:
            envelope["dropped"] = self.dropped
        batch = seal(envelope, beats)
        batch.details = details
        return batch

    def _admit(self, weight: int, always: bool = False) -> bool:
        if self._weight_in - self._weight_out > MOST_BUFFERED and not always:
            self.refuse()
            warn("heartbeats are logged faster than they can be sent, and some are dropped")
            return False
        self._weight_in += weight
        return True

    def _drain(self, force: bool) -> Iterator[Beat]:
        self.packed_all = True
        for _ in range(len(self._buffer)):
            weight, *entry = self._buffer[0]
            if len(entry) == 2:
                beat, pending = entry
            else:
                names, values, step, moment = entry
                metrics = dict(zip(names, values))
                beat, pending = {"msg_type": "train_metrics", "time": moment, "step": step, "metrics": metrics}, False
            if pending:
                if (settled := settle(beat["metrics"], force)) is None:
                    self.packed_all = False
                    return
                beat["metrics"] = settled
            self._buffer.popleft()
            self._weight_out += weight
            if beat.get("metrics", True):
                yield beat
