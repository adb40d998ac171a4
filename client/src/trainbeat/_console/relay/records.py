"""The records that carry copies of the output, and a bounded queue of them."""

from __future__ import annotations

import select
import struct
import time
from collections import deque
from collections.abc import Iterator

# A tap carries records, each written whole, so that a new reader can go on where a dead one left off.
HEADER = struct.Struct("!dIBQH")  # the time, the stream, the kind, the column, and the length of the data
OUTPUT, NESTED_OUTPUT, CUT, END = range(4)  # from the relay; a cut's data is the number of lines, in digits
SECRET, FAILED = range(4, 6)  # from the job
MAX_DATA = getattr(select, "PIPE_BUF", 512) - HEADER.size
Record = tuple[float, int, int, bytes]

MAX_READ = 2**20
MAX_BACKLOG = 2**20
LINE_COST = 100  # what a line counts for beside its bytes, where the work of reading it is limited


def pack(record: Record, column: int = 0) -> bytes:
    return HEADER.pack(*record[:3], column, len(record[3])) + record[3]


def pack_cut(stream: int, lines: int, ends_line: bool) -> bytes:
    """The records for output that is missing. A reader skips on to the next line's start, unless the gap ends there."""
    now = time.time()
    return pack((now, stream, CUT, b"%d" % lines)) + (pack((now, stream, OUTPUT, b"\r")) if ends_line else b"")


def unpack(data: bytes) -> Iterator[tuple[Record, int]]:
    """Each record with its column. One read of MAX_READ empties a pipe, so it never ends inside a record."""
    position = 0
    while position < len(data):
        moment, stream, kind, column, length = HEADER.unpack_from(data, position)
        position += HEADER.size + length
        yield (moment, stream, kind, data[position - length : position]), column


def count_lines(record: Record) -> int:
    return int(record[3]) if record[2] == CUT else record[3].count(b"\n")


def stream_number(sink: tuple[int, int]) -> int:
    """It is the same in the next relay, so that a line goes on."""
    return sink[1] % 2**32


def column_after(column: int, data: bytes) -> int:
    """How far into a line a stream is. It tells a reader whether another has taken the start of that line."""
    return len(data) - newline - 1 if (newline := data.rfind(b"\n")) >= 0 else column + len(data)


class Backlog:
    """Records that wait. Past its limit the oldest are dropped, and a cut that counts their lines takes their place."""

    def __init__(self, limit: int, line_cost: int = 0) -> None:
        self.size = 0
        self._limit, self._line_cost = limit, line_cost
        self._records: deque[Record] = deque()
        self._cuts: dict[int, tuple[float, int]] = {}  # by stream: the time, and the number of lines

    def __bool__(self) -> bool:
        return bool(self._records or self._cuts)

    @property
    def lines(self) -> int:
        return sum(map(count_lines, self._records)) + sum(lines for _, lines in self._cuts.values())

    def cost(self, record: Record) -> int:
        return LINE_COST + len(record[3]) + (self._line_cost and self._line_cost * record[3].count(b"\n"))

    def add(self, record: Record) -> None:
        self._records.append(record)
        self.size += self.cost(record)
        while self.size > self._limit and len(self._records) > 2:
            moment, stream, _, _ = oldest = self._records.popleft()
            self.size -= self.cost(oldest)
            self._cuts[stream] = (moment, self._cuts.get(stream, (0, 0))[1] + count_lines(oldest))

    def first(self) -> Record:
        for stream, (moment, lines) in self._cuts.items():
            return moment, stream, CUT, b"%d" % lines
        return self._records[0]

    def pop(self) -> Record:
        record = self.first()
        if self._cuts:
            del self._cuts[record[1]]
        else:
            self.size -= self.cost(self._records.popleft())
        return record
