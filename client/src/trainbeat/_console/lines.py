"""Turns the records of one process's output into masked lines, at a bounded cost."""

from __future__ import annotations

import math

from trainbeat._console.relay.records import CUT, LINE_COST, Backlog, Record
from trainbeat._console.screen import Line, Screen
from trainbeat._errors import ADDRESS_LINE
from trainbeat._masking import PEM_MARK, mask_lines

# Output is measured in bytes, with LINE_COST more for each line. Past these, it is a flood.
BURST = 4_000_000
RATE = 32_000  # a second
FLOOD_TAIL = 100_000  # what is kept of a flood's end

MAX_LINE = 4000  # characters
UNSAFE_END = 4000  # characters at the end of a row that was too long, where a secret may have been cut
CONTEXT_LINES = 8  # earlier lines that masking sees, since a name may stand above its value
KEY_HOLD = 10.0  # seconds that the start of a private key waits for its end


class Stream:
    def __init__(self) -> None:
        self.screen = Screen()
        self._context: list[str] = []
        self._held: list[Line] = []

    def take(self, now: float) -> list[Line]:
        lines = self._held + (self.screen.take_all() if now == math.inf else self.screen.take(now))
        self._held = []
        for index in reversed(range(len(lines))):
            if "PRIVATE KEY" in lines[index].text and (marks := PEM_MARK.findall(lines[index].text)):
                if marks[-1] == "BEGIN" and now < lines[index].time + KEY_HOLD:
                    lines, self._held = lines[:index], lines[index:]
                break
        if not lines:
            return []
        masked, texts = self._masked(lines), self._context + [line.text for line in lines]
        # The last mark says whether the next lines are inside a key.
        mark = next((text for text in reversed(texts[:-CONTEXT_LINES]) if "PRIVATE KEY" in text), None)
        self._context = [*([mark] if mark and "-----BEGIN" in mark else []), *texts[-CONTEXT_LINES:]]
        return masked

    def waiting(self) -> list[Line]:
        return self._masked(lines) if (lines := self._held + self.screen.waiting()) else []

    def _masked(self, lines: list[Line]) -> list[Line]:
        masked = mask_lines(self._context + [line.text for line in lines])[len(self._context) :]
        own = ("" if text.startswith(ADDRESS_LINE) else text for text in masked)  # that line is not the job's
        return [_shortened(line, text) for line, text in zip(lines, own) if text or line.left_out]


class Lines:
    def __init__(self, burst: int = BURST, rate: int = RATE, flood_tail: int = FLOOD_TAIL) -> None:
        self._burst, self._rate = burst, rate
        self._streams: dict[int, Stream] = {}
        self._allowance, self._allowed_at = float(burst), 0.0
        self._flood = Backlog(flood_tail, LINE_COST)

    def add(self, record: Record) -> None:
        cost = self._flood.cost(record)
        if self._flood or cost > self._allowance:
            return self._flood.add(record)
        self._allowance -= cost
        self._write(record)

    def take(self, now: float) -> list[Line]:
        """The lines that are ready, oldest first. With `now` at infinity, that is all of them."""
        if self._allowed_at < now < math.inf:
            self._allowance = min(self._allowance + (now - self._allowed_at) * self._rate, self._burst)
            self._allowed_at = now
        if self._flood and (now == math.inf or (self._rate and self._allowance >= self._flood.size)):
            self._allowance -= self._flood.size
            while self._flood:
                self._write(self._flood.pop())
        lines: list[Line] = []
        for stream in self._streams.values():
            lines += _in_order(stream.take(now))
        return sorted(lines, key=lambda line: line.time)

    def waiting(self) -> list[Line]:
        """The lines that `take` still holds back, with one that stands for those of a flood."""
        lines = sorted((line for each in self._streams.values() for line in each.waiting()), key=lambda line: line.time)
        if self._flood and (count := self._flood.lines):
            lines.append(Line(self._flood.first()[0], "", left_out=count))
        return lines

    def _write(self, record: Record) -> None:
        time, number, kind, data = record
        screen = (self._streams.get(number) or self._streams.setdefault(number, Stream())).screen
        screen.cut(time, int(data)) if kind == CUT else screen.write(time, data)


def _in_order(lines: list[Line]) -> list[Line]:
    """The lines with times that never go back, as they would where a row above another was drawn after it."""
    for index in range(1, len(lines)):
        if lines[index].time < lines[index - 1].time:
            lines[index] = lines[index]._replace(time=lines[index - 1].time)
    return lines


def _shortened(line: Line, masked: str) -> Line:
    kept = min(MAX_LINE, max(len(masked) - UNSAFE_END, 0) if line.missing else len(masked))
    if missing := line.missing + len(masked) - kept:
        masked = f"{masked[:kept]} [trainbeat: {missing:,} characters left out]"
    return Line(line.time, masked, 0, line.left_out)
