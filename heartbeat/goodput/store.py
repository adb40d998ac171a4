"""Keeps the goodput ledgers in the database."""

from collections import defaultdict
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from heartbeat import prepared
from heartbeat.goodput.ledger import PARTS, TOTALS, Ledger
from heartbeat.models import TimeLedger, TimeMarks
from heartbeat.timeline.events import Update
from heartbeat.upsert import upsert
from heartbeat.versions import body_of

LEDGER_VERSION, MARKS_VERSION = b"\x02", b"\x01"
COLUMNS = TOTALS + len(PARTS)
# A ledger is written with every batch, so it hands its marks over to a row that is written seldom.
MARKS_IN_LEDGER, MAX_MARKS = 16, 512
Marks = NDArray[np.float64]

_decoder = msgspec.msgpack.Decoder(Ledger)


def account(updates: list[Update]) -> None:
    """Book these batches' time in their attempts' ledgers."""
    stored = prepared.by_key(TimeLedger, "attempt_id, state", {update.batch.attempt_id for update in updates})
    ledgers = advance({attempt_id: decode(state) for attempt_id, state in stored}, updates)
    if full := {key: ledger for key, ledger in ledgers.items() if len(ledger.marks) > MARKS_IN_LEDGER}:
        earlier = dict(TimeMarks.objects.filter(pk__in=full).values_list("pk", "data"))
        moved = []
        for attempt_id, ledger in full.items():
            marks = _thinned(all_marks(earlier.get(attempt_id), ledger)[:-1])
            moved.append((attempt_id, MARKS_VERSION + marks.astype("<f8").tobytes()))
            del ledger.marks[:-1]
        upsert(TimeMarks, ["attempt_id", "data"], moved)
    rows = [
        (key, ledger.last_seen + ledger.clock_error, LEDGER_VERSION + msgspec.msgpack.encode(ledger))
        for key, ledger in ledgers.items()
    ]
    upsert(TimeLedger, ["attempt_id", "last", "state"], rows)


def advance(ledgers: dict[int, Ledger], updates: list[Update]) -> dict[int, Ledger]:
    """The ledgers by attempt id, brought up to date."""
    ledgers = defaultdict(Ledger, ledgers)
    for update in updates:
        if not update.batch.evaluator:  # it runs beside the job, or after it
            ledgers[update.batch.attempt_id].see(update)
    return dict(ledgers)


def decode(state: bytes | memoryview) -> Ledger:
    return _decoder.decode(body_of(state, LEDGER_VERSION, "A goodput ledger"))


def all_marks(stored: bytes | memoryview | None, ledger: Ledger) -> Marks:
    marks = np.fromiter(chain.from_iterable(ledger.marks), np.float64)
    if stored:
        marks = np.concatenate([np.frombuffer(body_of(stored, MARKS_VERSION, "A goodput ledger"), "<f8"), marks])
    return marks.reshape(-1, COLUMNS)


def _thinned(marks: Marks) -> Marks:
    """Marks hold running totals, so dropping one blurs when time was spent, but loses none of it."""
    if len(marks) <= MAX_MARKS:
        return marks
    # The first marks are all kept: they hold the end of start-up, and the steps that a restart does again.
    moments = np.linspace(marks[0, 0], marks[-1, 0], MAX_MARKS // 2)
    evenly = np.minimum(np.searchsorted(marks[:, 0], moments), len(marks) - 1)
    return marks[np.unique([*range(MAX_MARKS // 4), *evenly, len(marks) - 1])]
