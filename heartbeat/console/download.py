"""Every console line of a run, sorted, in bounded memory.

Reading page after page would decode a block again for each page that it reaches into. When thousands of ranks print in
the same second, that is every block for every page. So this is a merge that sets aside on disk what is not due yet.
"""

import heapq
import math
import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import msgspec

from heartbeat import database, prepared
from heartbeat.console import blocks, reading
from heartbeat.console.reading import Filter, Line
from heartbeat.models import ConsoleBlock
from heartbeat.storage import codec

# About how much is sorted at a time. A line counts for LINE_COST characters beside its own.
SORTED_CHARACTERS, LINE_COST = 2**23, 100
PILE_LINES = 256  # of the lines that are set aside, this many are read back together
MEMORY_BYTES = 2**20  # of compressed lines; any more wait in a temporary file

_decoder = msgspec.msgpack.Decoder(list[Line])


class _Piles:
    """Compressed lines that wait in a file. A pile is a stored block, or some lines that were set aside."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._serials = file, count()
        self._heap: list[tuple[Any, ...]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def start(self) -> tuple[float, float]:
        """A time and a number that no waiting line sorts before."""
        return self._heap[0][:2] if self._heap else (math.inf, 0)

    def add_block(self, first_ms: int, first_number: int, data: bytes, origin: tuple[Any, ...] | None) -> None:
        place = self._file.seek(0, os.SEEK_END)
        heapq.heappush(self._heap, (first_ms, first_number, next(self._serials), place, self._file.write(data), origin))

    def set_aside(self, lines: list[Line]) -> None:
        """They must be in order."""
        for start in range(0, len(lines), PILE_LINES):
            pile = lines[start : start + PILE_LINES]
            self.add_block(pile[0].ms, pile[0].number, codec.pack(msgspec.msgpack.encode(pile)), None)

    def take_first(self, needle: str) -> list[Line]:
        """The lines of the pile that starts first. Of a block, only those that hold the text."""
        _, first_number, _, place, length, origin = heapq.heappop(self._heap)
        self._file.seek(place)
        data = self._file.read(length)
        if origin is None:
            return _decoder.decode(codec.unpack(data))
        stored = zip(*blocks.decode(data, first_number), strict=True)
        return [
            Line._make((ms, number, *origin, text))
            for ms, number, text in stored
            if not needle or needle in text.casefold()
        ]


def every_line(run_id: int, wanted: Filter) -> Iterator[list[Line]]:
    """The lines in lists, oldest first. The blocks are copied first, so a slow reader holds no transaction open."""
    with SpooledTemporaryFile(MEMORY_BYTES) as file:
        piles, needle = _Piles(file), wanted.q.casefold()
        _copy_blocks(run_id, wanted, piles)
        lines: list[Line] = []
        size = 0
        while piles:
            lines += (more := piles.take_first(needle))
            size += _size(more)
            if size < SORTED_CHARACTERS and piles:
                continue
            lines.sort()
            due = bisect_left(lines, piles.start)
            yield lines[:due]
            del lines[:due]
            if (size := _size(lines)) > SORTED_CHARACTERS / 2:
                piles.set_aside(lines)
                lines, size = [], 0


def _copy_blocks(run_id: int, wanted: Filter, piles: _Piles) -> None:
    with database.snapshot():
        attempt_numbers = reading.attempt_numbers(run_id, wanted)
        ids = list(reading.matching(run_id, wanted, list(attempt_numbers)).values_list("pk", flat=True))
        for start in range(0, len(ids), reading.MAX_FETCH):
            some = ids[start : start + reading.MAX_FETCH]
            rows = prepared.select(ConsoleBlock, f"first_ms, {reading.COLUMNS}", id=some)
            for first_ms, _, attempt_id, rank, host, wrapper, evaluator, first_number, data in rows:
                if attempt_id in attempt_numbers:
                    origin = attempt_numbers[attempt_id], rank, host, reading.source_of(wrapper, evaluator)
                    piles.add_block(first_ms, first_number, data, origin)


def _size(lines: list[Line]) -> int:
    return sum([len(line.text) for line in lines]) + LINE_COST * len(lines)
