"""Reads the taps of a host's ranks, and makes console heartbeats of them. Nothing here has a thread, or waits long."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from trainbeat._console.lines import Lines
from trainbeat._console.relay import fds, records
from trainbeat._console.relay.records import Record
from trainbeat._console.screen import Line
from trainbeat._console.selection import CRASH, Neighbours, Selection, shown
from trainbeat._endings import GAP, short_lines
from trainbeat._masking import remember
from trainbeat._outbox import VALUE_BYTES, Outbox
from trainbeat._progress import Beat

BEAT_CHARACTERS = 50_000
LAST_WORDS = 20  # lines
CRASH_LINES = 10  # more, from the start of a crash report that is longer than that
RECENT_LINES = 500
MIN_LATE = 3.0  # seconds
DRAIN_TIMEOUT = 0.3  # seconds that the relay may stay silent while the end of a tap is awaited


def as_beats(lines: list[Line]) -> list[Beat]:
    beats: list[Beat] = []
    size = BEAT_CHARACTERS
    for line in lines:
        if size + len(line.text) >= BEAT_CHARACTERS:
            beats.append({"msg_type": "console", "time": line.time, "lines": []})
            size = 0
        beats[-1]["lines"].append([round(line.time, 3), line.text])
        size += len(line.text) + 20
    return beats


def queue(outbox: Outbox, beats: list[Beat]) -> None:
    """Put console heartbeats in an outbox, which counts their size in values."""
    for beat in beats:
        outbox.put(beat, sum(len(text) + 200 for _, text in beat["lines"]) // VALUE_BYTES)


class TapReader:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.ended = self.has_failed = False
        self._columns: dict[int, int] = {}  # by stream

    def read(self) -> Iterator[Record]:
        """The records that are there."""
        try:
            data = b"" if self.ended else os.read(self.descriptor, records.MAX_READ)
        except BlockingIOError:
            return
        self.ended = not data
        for (moment, stream, kind, payload), column in records.unpack(data):
            if kind == records.SECRET:
                remember(payload.decode(errors="replace"))
            elif kind == records.END:
                self.ended = True
            elif kind == records.FAILED:
                self.has_failed = True
            elif kind == records.CUT:
                yield moment, stream, kind, payload
            else:
                if column != self._columns.get(stream, 0):  # the monitor and the rank have changed places
                    yield moment, stream, records.CUT, b"0"
                    yield moment, stream, kind, b"" if column else b"\r"  # which ends the cut line, if it has no rest
                self._columns[stream] = records.column_after(column, payload)
                yield moment, stream, kind, payload

    def wait(self, timeout: float) -> bool:
        return not self.ended and bool(fds.wait_for([self.descriptor], [], timeout))


class Console:
    """One process's output on its way to the server: `add` its records, and `read` the heartbeats."""

    def __init__(self, selection: Selection, ping_interval: float, clock: Callable[[], float] = time.time) -> None:
        self.selection = selection
        self._late_after = max(3 * ping_interval, MIN_LATE)  # before a stall alert, whose limit is five or more
        self._clock = clock
        self._lines = Lines()
        self._recent: deque[Line] = deque(maxlen=RECENT_LINES)
        self._chosen: list[Line] = []
        self._last_time = 0.0
        self._is_idle = self._is_late = self._has_failed = False

    def add(self, record: Record) -> None:
        self._lines.add(record)

    def waiting(self) -> list[Line]:
        """The lines that it has read and still holds back."""
        return self._lines.waiting()

    def take_over(self, waiting: list[Line]) -> None:
        """Go on from the lines that were `waiting` in a reader that has died."""
        self._chosen += self.selection.select(waiting, self._clock())

    def note_idle(self, seconds: float) -> None:
        """Note how long the rank has made no progress. If that is long, the next `read` gives its latest lines."""
        was_idle, self._is_idle = self._is_idle, seconds > self._late_after
        self._is_late = self._is_late or (self._is_idle and not was_idle)

    def trouble(self) -> None:
        """Send the rank's last lines when its output ends, since it has not finished well."""
        self._is_late = self._has_failed = True

    def read(self) -> list[Beat]:
        self._select(finished=False)
        return self._beats()

    def flush(self) -> list[Beat]:
        """The rest, with no line held back."""
        self._select(finished=True)
        return self._beats()

    def last_words(self) -> str:
        """The last lines of a process that has died, after the start of its crash report if that is further up."""
        self.trouble()
        self._select(finished=True)
        lines = [line.text for line in shown(self._recent)]
        start = max(len(lines) - LAST_WORDS, 0)
        # A report is printed at once. An earlier one is of an error that the process survived.
        reports = (i for i, line in enumerate(self._recent) if CRASH.search(line.text))
        crash = max((i for i in reports if self._recent[i].time > self._recent[-1].time - 1), default=start)
        head = lines[crash:start] if start - crash <= CRASH_LINES else [*lines[crash : crash + CRASH_LINES], GAP]
        return short_lines("\n".join(head + lines[start:]))

    def _select(self, finished: bool) -> None:
        now = self._clock()
        lines = self._lines.take(math.inf if finished else now)
        self._recent.extend(line._replace(text=line.text[:500]) for line in lines[-RECENT_LINES:])
        self._chosen += self.selection.select(lines, now, self._is_late, last=finished and self._has_failed)
        self._is_late = False

    def _beats(self) -> list[Beat]:
        chosen, self._chosen = self._chosen, []
        for index, line in enumerate(chosen):
            self._last_time = max(self._last_time, line.time)  # the server orders lines by time
            chosen[index] = Line(self._last_time, line.text)
        return as_beats(chosen)


class TapConsole(Console):
    """A console that reads its records from a tap."""

    def __init__(self, descriptor: int, selection: Selection, ping_interval: float) -> None:
        super().__init__(selection, ping_interval)
        self._tap = TapReader(descriptor)

    @property
    def ended(self) -> bool:
        return self._tap.ended

    @property
    def awaits_traceback(self) -> bool:
        """Whether the run has failed, and its process may yet print why."""
        return self._tap.has_failed and not self._tap.ended

    def read(self, fetch: bool = True) -> list[Beat]:
        """Without `fetch`, only lines that were taken from the tap earlier, since another process reads it now."""
        if fetch:
            for record in self._tap.read():
                self.add(record)
        if self._tap.has_failed:
            self.trouble()
        return super().flush() if self.ended else super().read()

    def flush(self, fetch: bool = True) -> list[Beat]:
        """Everything so far, with no line held back, since the run has ended."""
        if fetch:
            self._drain(wait=False)
            self._drain(wait=not self.awaits_traceback)
        return super().flush()

    def last_words(self) -> str:
        self._drain(wait=True)
        return super().last_words()

    def close(self) -> list[Beat]:
        """The rest. It closes the descriptor."""
        self._drain(wait=True)
        if self._tap.descriptor >= 0:
            os.close(self._tap.descriptor)
        self._tap.descriptor, self._tap.ended = -1, True
        return super().flush()

    def _drain(self, wait: bool) -> None:
        """Fetch first and work afterwards, so that the time is not up before the last lines have come."""
        deadline, backlog = time.monotonic() + 3 * DRAIN_TIMEOUT, records.Backlog(2 * records.MAX_BACKLOG)
        while self._tap.wait(DRAIN_TIMEOUT if wait else 0) and time.monotonic() < deadline:
            for record in self._tap.read():
                backlog.add(record)
        while backlog:
            self.add(backlog.pop())
        self._has_failed |= self._tap.has_failed


class HostConsole:
    def __init__(self) -> None:
        self._neighbours = Neighbours()

    def add(self, descriptor: int, info: Mapping[str, Any]) -> TapConsole:
        """Read a tap, with the `info` that its rank gave."""
        for secret in info["secrets"]:
            remember(secret)
        selection = Selection(info["rank"], info["world_size"], info["lead"], self._neighbours)
        return TapConsole(descriptor, selection, info["ping_interval"])
