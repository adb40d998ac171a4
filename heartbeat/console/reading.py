"""Reading a page of a run's console lines.

Senders' blocks overlap in time, so a page is a merge of them. It holds one page of lines and a few blocks at a time.
"""

import math
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from django.db.models import QuerySet

from heartbeat import database, prepared
from heartbeat.console import blocks
from heartbeat.models import Attempt, ConsoleBlock, ConsoleLog

# A page ends early once its lines are this long in all.
PAGE_CHARACTERS = 2**22
FIRST_FETCH, MAX_FETCH = 4, 128  # how many blocks one query reads
COLUMNS = "id, attempt_id, rank, host, wrapper, evaluator, first_number, data"


class Source(StrEnum):
    RANK = "rank"
    WRAPPER = "wrapper"
    EVALUATOR = "evaluator"


class Line(NamedTuple):
    ms: int
    number: int  # its place in the run's order of arrival
    attempt: int
    rank: int
    host: str
    source: Source
    text: str


class Filter(NamedTuple):
    attempt: int | None = None  # its number
    rank: int | None = None
    source: str | None = None
    q: str = ""  # text that the line holds, in any case


class Order(StrEnum):
    LATER = "later"  # by time, and then by number
    EARLIER = "earlier"  # the reverse of that
    ARRIVED = "arrived"  # by number


class Cursor(NamedTuple):
    """The lines past a line, in some order.

    Pages by time stop at the lines that had arrived when the first page was read, and those by arrival go on from
    there. So a reader gets each line once, even one that arrives late with an early time.
    """

    order: Order
    ms: int | None = None  # none for the first page
    number: int = 0
    until_number: int | None = None


class Page(NamedTuple):
    lines: list[Line]  # oldest first
    earlier: Cursor | None
    later: Cursor | None
    follow: Cursor  # the lines that have arrived since
    trimmed: int


Key = tuple[int, int]  # sorts lines in a cursor's order


def read_page(run_id: int, wanted: Filter, cursor: Cursor, limit: int) -> Page:
    with database.snapshot():
        log = ConsoleLog.objects.filter(run=run_id).first() or ConsoleLog()
        until = log.last_number if cursor.until_number is None else cursor.until_number
        found = _find(run_id, wanted, cursor._replace(until_number=until), limit)
    lines, has_more = found.lines(), found.bound < math.inf
    follow = Cursor(Order.ARRIVED, number=lines[-1].number if has_more and cursor.order == Order.ARRIVED else until)
    lines.sort()
    if cursor.order == Order.ARRIVED or not lines:
        return Page(lines, None, follow if has_more else None, follow, log.trimmed)
    has_earlier = has_more if cursor.order == Order.EARLIER else cursor.ms is not None
    has_later = has_more if cursor.order == Order.LATER else cursor.ms is not None
    earlier = Cursor(Order.EARLIER, lines[0].ms, lines[0].number, until) if has_earlier else None
    later = Cursor(Order.LATER, lines[-1].ms, lines[-1].number, until) if has_later else None
    return Page(lines, earlier, later, follow, log.trimmed)


def last_lines(run_id: int, wanted: Filter, limit: int) -> list[Line]:
    """The newest lines, oldest first: for example those of one rank in one attempt."""
    return read_page(run_id, wanted, Cursor(Order.EARLIER), limit).lines


class _FirstLines:
    """Keeps the lines with the lowest keys, as many as fit on a page."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bound = math.inf  # once a line has been left out: the first part of the page's last key
        self._kept: list[tuple[Key, int, int, tuple[Any, ...], str]] = []
        self._cut: tuple[float, float] = (math.inf, math.inf)  # the lowest key that has been left out
        self._characters = 0

    def add(self, key: Key, ms: int, number: int, origin: tuple[Any, ...], text: str) -> None:
        if key < self._cut:
            self._kept.append((key, ms, number, origin, text))
            self._characters += len(text)

    def prune(self, slack: float = 1) -> None:
        if len(self._kept) <= slack * self.limit and self._characters <= slack * PAGE_CHARACTERS:
            return
        self._kept.sort()
        self._characters = 0
        for place, (key, *_, text) in enumerate(self._kept):
            if place == self.limit or (place and self._characters + len(text) > PAGE_CHARACTERS):
                self._cut, self.bound = key, self._kept[place - 1][0][0]
                del self._kept[place:]
                break
            self._characters += len(text)

    def lines(self) -> list[Line]:
        self.prune()
        self._kept.sort()
        return [Line(ms, number, *origin, text) for _, ms, number, origin, text in self._kept]  # type: ignore[call-arg]


def _find(run_id: int, wanted: Filter, cursor: Cursor, limit: int) -> _FirstLines:
    attempts = attempt_numbers(run_id, wanted)
    needle, found, until = wanted.q.casefold(), _FirstLines(limit), cursor.until_number or 0
    sign = -1 if cursor.order == Order.EARLIER else 1
    start: tuple[float, float] = (-math.inf, 0) if cursor.ms is None else (sign * cursor.ms, sign * cursor.number)
    if cursor.order == Order.ARRIVED:
        start = cursor.number, cursor.number
    candidates = matching(run_id, wanted, list(attempts)).filter(first_number__lte=until)
    for _, attempt_id, rank, host, wrapper, evaluator, first_number, data in _read_blocks(candidates, cursor, found):
        times, numbers, texts = blocks.decode(data, first_number)
        if attempt_id not in attempts or (needle and needle not in "\n".join(texts).casefold()):
            continue
        origin, low, high = (attempts[attempt_id], rank, host, source_of(wrapper, evaluator)), start[0], found.bound
        for place, value in enumerate(numbers if cursor.order == Order.ARRIVED else times):
            if low <= sign * value <= high:
                number, text = numbers[place], texts[place]
                key = sign * value, sign * number
                if key > start and number <= until and (not needle or needle in text.casefold()):
                    found.add(key, times[place], number, origin, text)
        found.prune(slack=1.5)
    return found


def attempt_numbers(run_id: int, wanted: Filter) -> dict[int, int]:
    """The wanted attempts' numbers, by id."""
    attempts = Attempt.objects.filter(run=run_id, **{} if wanted.attempt is None else {"number": wanted.attempt})
    return dict(attempts.values_list("pk", "number"))


def source_of(wrapper: bool, evaluator: bool) -> Source:
    return Source.EVALUATOR if evaluator else Source.WRAPPER if wrapper else Source.RANK


def matching(run_id: int, wanted: Filter, attempt_ids: list[int]) -> QuerySet[ConsoleBlock]:
    rows = ConsoleBlock.objects.filter(run=run_id)
    if wanted.attempt is not None:
        rows = rows.filter(attempt__in=attempt_ids)
    if wanted.rank is not None:
        rows = rows.filter(rank=wanted.rank)
    if wanted.source == Source.EVALUATOR:
        rows = rows.filter(evaluator=True)
    elif wanted.source:
        rows = rows.filter(evaluator=False, wrapper=wanted.source == Source.WRAPPER)
    return rows


def _read_blocks(rows: QuerySet[ConsoleBlock], cursor: Cursor, found: _FirstLines) -> Iterator[tuple[Any, ...]]:
    """The blocks past the cursor, nearest first, until the rest begin after the page's last line."""
    if cursor.order == Order.ARRIVED:
        edges = list(rows.filter(last_number__gt=cursor.number).values_list("first_number", "pk"))
    elif cursor.order == Order.LATER:
        edges = list(rows.filter(last_ms__gte=cursor.ms or 0).values_list("first_ms", "pk"))
    else:
        rows = rows if cursor.ms is None else rows.filter(first_ms__lte=cursor.ms)
        edges = [(-last_ms, pk) for last_ms, pk in rows.values_list("last_ms", "pk")]
    edges.sort()
    done, size = 0, FIRST_FETCH
    while ids := [pk for edge, pk in edges[done : done + size] if edge <= found.bound]:
        by_id = {row[0]: row for row in prepared.select(ConsoleBlock, COLUMNS, id=ids)}
        yield from (by_id[pk] for pk in ids if pk in by_id)
        found.prune()
        done, size = done + size, min(2 * size, MAX_FETCH)
