"""Joins a run's ledgers. This adds the time since the last step, the steps done twice and the time between attempts."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from heartbeat.goodput.ledger import (
    DOWN,
    MAX_GAP,
    REDONE,
    STALL,
    STARTUP,
    STEP,
    TIME,
    TOTALS,
    TRAINING,
    UNKNOWN,
    Ledger,
)
from heartbeat.goodput.store import Marks, all_marks
from heartbeat.models import Began, State
from heartbeat.steps import discarded_from

SILENT_SECONDS = 60  # a live run's silence counts as unknown time once it is this long
# After these the run was not meant to go on, so the wait for its next attempt is no loss.
# An attempt that gave way to a rewind is `stopped` too.
CLEAN_ENDS = (State.FINISHED, State.STOPPED)


class AttemptFacts(NamedTuple):
    """The columns of an Attempt that matter here. A cluster's report reads too many to make a model of each."""

    id: int
    run_id: int
    number: int
    began: str
    status: str
    world_size: int
    step: int | None
    # Of its diagnosis, if it has one.
    cause: str | None
    diagnosed_step: int | None

    @property
    def is_open(self) -> bool:
        return not self.status


class AttemptLedger(NamedTuple):
    attempt: AttemptFacts
    ledger: Ledger
    stored_marks: bytes | None
    is_continued: bool = False  # its job has been submitted again, as another run
    clock_error: float = 0.0  # of its launch

    @property
    def begin(self) -> float:
        return (self.ledger.begin or 0) + self.clock_error


class Period(NamedTuple):
    """An attempt, or the wait for it."""

    entry: AttemptLedger
    marks: Marks
    is_wait: bool = False
    last_progress: float = 0.0

    def between(self, since: float, until: float) -> Marks:
        """The seconds of each part."""
        if since <= self.marks.item(0, TIME) and self.marks.item(-1, TIME) <= until:
            return self.marks[-1, TOTALS:]
        return self._totals_at(until) - self._totals_at(since)

    def _totals_at(self, time: float) -> Marks:
        times, totals = self.marks[:, TIME].tolist(), self.marks[:, TOTALS:]
        after = bisect_right(times, time)
        if after in (0, len(times)):
            return totals[max(0, after - 1)]
        share = (time - times[after - 1]) / (times[after] - times[after - 1])
        return totals[after - 1] + (totals[after] - totals[after - 1]) * share


def periods(entries: list[AttemptLedger], now: float) -> Iterator[Period]:
    """The run's periods in order. This changes the ledgers, so they must not be saved afterwards."""
    ordered = _in_order(entries)
    repeats = [step for training in _trainings(ordered) for step in _repeats_until(training)]
    before = None
    for entry, following, repeats_until in zip_longest(ordered, ordered[1:], repeats):
        ledger = entry.ledger
        last_progress = ledger.cursor + entry.clock_error
        _close(entry, following, now)
        marks = all_marks(entry.stored_marks, ledger)
        if entry.clock_error:
            marks[:, TIME] += entry.clock_error
        if before and (wait := marks[0, TIME] - before.marks[-1, TIME]) > 0:
            if (
                entry.attempt.began == Began.REWIND
            ):  # the job never stopped, so its start-up began when the last attempt ended
                marks = np.insert(marks, 0, marks[0], axis=0)
                marks[0, TIME] -= wait
                marks[1:, TOTALS + STARTUP] += wait
            elif before.entry.attempt.status not in CLEAN_ENDS:
                down = np.zeros((2, marks.shape[1]))
                down[:, TIME], down[1, TOTALS + DOWN] = (before.marks[-1, TIME], marks[0, TIME]), wait
                yield Period(entry, down, is_wait=True)
        before = Period(
            entry, _with_redone(_with_first_step(marks, ledger), ledger, repeats_until), False, last_progress
        )
        yield before


def _in_order(entries: list[AttemptLedger]) -> list[AttemptLedger]:
    """The attempts by the time at which they began. A rewind stays with the launch whose clock it shares."""
    if len(entries) == 1:
        return [AttemptLedger(*entries[0][:4], entries[0].ledger.clock_error)]
    launches: list[list[AttemptLedger]] = []
    for entry in sorted(entries, key=lambda entry: (entry.attempt.run_id or 0, entry.attempt.number)):
        if not launches or entry.attempt.began != Began.REWIND:
            launches.append([])
        launches[-1].append(entry)
    for launch in launches:
        error = max((entry.ledger.clock_error for entry in launch), key=abs)
        launch[:] = [entry._replace(clock_error=error) for entry in launch]
    return [entry for launch in sorted(launches, key=lambda launch: launch[0].begin) for entry in launch]


def _trainings(ordered: list[AttemptLedger]) -> list[list[AttemptLedger]]:
    """Group the attempts by the model that they train. One that starts over after a clean end has a new one."""
    trainings: list[list[AttemptLedger]] = []
    first_step, is_done = None, False
    for entry in ordered:
        ledger = entry.ledger
        # Its first step may be higher only because it logs less often.
        starts_over = ledger.running and first_step is not None and ledger.first_step - ledger.stride <= first_step
        if not trainings or (is_done and starts_over):
            trainings.append([])
            first_step = None
        trainings[-1].append(entry)
        if ledger.running:  # an attempt that died in start-up changes nothing
            first_step = ledger.first_step if first_step is None else min(first_step, ledger.first_step)
            is_done = entry.attempt.status in CLEAN_ENDS
    return trainings


def _repeats_until(training: list[AttemptLedger]) -> Iterator[int]:
    """For each attempt, the highest of the discarded steps before it, or -1. Up to there it does work again."""
    cuts = discarded_from([entry.ledger.first_step if entry.ledger.running else None for entry in training])
    highest = -1
    for entry, cut in zip(training, cuts, strict=True):
        yield highest
        if cut is not None and cut <= entry.ledger.step:
            highest = max(highest, entry.ledger.step)


def _close(entry: AttemptLedger, following: AttemptLedger | None, now: float) -> None:
    """Book the time since the last progress."""
    ledger, attempt = entry.ledger, entry.attempt
    # A hung rank may still be heard after its successor has begun.
    end = min(ledger.last_seen, following.begin - entry.clock_error) if following else ledger.last_seen
    silence = max(0.0, now - ledger.received) if attempt.is_open and ledger.received else 0.0
    if entry.is_continued:
        silence = 0.0  # it is the other run's time down
    # A job that is silent in a phase may be busy or dead. If it is heard again, the phase gets that time.
    if silence <= max(SILENT_SECONDS, 2 * ledger.usual_gap):
        end, silence = end + silence, 0.0
    if ledger.last_seen - ledger.cursor > MAX_GAP and not attempt.is_open:  # an old log, sent with today's pings
        end = ledger.cursor
    ledger.judge_first_gap(after=2)  # there may never be more
    if not ledger.running:
        ledger.book(STARTUP, end)
    elif end > ledger.cursor:
        ledger.stalls_in_a_row = 0
        # Whatever a job does between its last step and a good ending or the next fold, it is not stuck.
        is_rewound = following is not None and following.attempt.began == Began.REWIND
        overrun = UNKNOWN if attempt.status == State.FINISHED or is_rewound else STALL
        ledger.book_gap(end, 0, TRAINING if ledger.gap_count or ledger.from_log else UNKNOWN, overrun)
    ledger.book(UNKNOWN, ledger.cursor + silence)
    ledger.mark()


def _with_first_step(marks: Marks, ledger: Ledger) -> Marks:
    """A step is logged once it is done, so the last moments of start-up were the first step."""
    if ledger.from_log or ledger.step <= ledger.first_step:
        return marks
    startup = marks.item(-1, TOTALS + STARTUP)
    pace = marks.item(-1, TOTALS + TRAINING) / (ledger.step - ledger.first_step)
    steps = min(ledger.stride, ledger.first_step + 1)
    moved = min(startup, pace * steps)
    last = int((marks[:, STEP] >= 0).argmax())
    row = marks[last].tolist()
    row[TIME], row[STEP], row[TOTALS + STARTUP] = row[TIME] - moved, ledger.first_step - steps, startup - moved
    marks[last:, TOTALS + STARTUP] -= moved
    marks[last:, TOTALS + TRAINING] += moved
    return np.concatenate([marks[:last], [row], marks[last:]])


def _with_redone(marks: Marks, ledger: Ledger, highest_step: int) -> Marks:
    """Training up to the highest step of the earlier attempts is work done again."""
    if highest_step < max(ledger.first_step, 0) or not ledger.running:
        return marks
    # A log's step rises only once an epoch, so several marks share it. The first is from when it was reached.
    stepped = marks[marks[:, STEP] >= 0] if ledger.from_log else marks
    steps, places = np.unique(stepped[:, STEP], return_index=True)
    trained = stepped[places, TOTALS + TRAINING]
    if ledger.from_log and len(steps) > 2 and trained[-1] > trained[1]:
        # A log is at step 0 until its first value, even if it resumes a checkpoint. Its pace tells where it began.
        steps[0] = max(steps[0], steps[1] - trained[1] * (steps[-1] - steps[1]) / (trained[-1] - trained[1]))
    training = marks[:, TOTALS + TRAINING]
    redone = np.interp(highest_step, steps, trained) if highest_step < ledger.step else training[-1]
    if beyond := int(np.argmax(training > redone)):
        low, high = marks[beyond - 1], marks[beyond]
        share = (redone - training[beyond - 1]) / (training[beyond] - training[beyond - 1])
        marks = np.insert(marks, beyond, low + (high - low) * share, axis=0)
    training = np.minimum(marks[:, TOTALS + TRAINING], redone)
    marks[:, TOTALS + REDONE] += training
    marks[:, TOTALS + TRAINING] -= training
    return marks
