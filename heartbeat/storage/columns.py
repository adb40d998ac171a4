"""Inbox rows read as the points of each series, for a curve, an export or the compactor."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from heartbeat import prepared
from heartbeat.beats import Beat
from heartbeat.models import Inbox
from heartbeat.storage import codec
from heartbeat.storage.inbox import matrix_of, within
from heartbeat.storage.points import Points, joined, make_points

FIELDS = "attempt_id, rank, host, payload"
PAGE_POINTS, PAGE_ROWS, FEW_ROWS = 200_000, 4096, 1024


class Key(NamedTuple):
    """What tells one of a run's series from the others."""

    msg_type: str
    name: str
    attempt_id: int
    rank: int
    host: str
    device: str


class _UnreadTable(msgspec.Struct, array_like=True, gc=False):
    """An inbox.Table whose names are still encoded. Nearly all rows have the same, so they are decoded once."""

    names: msgspec.Raw
    places: list[int]
    values: bytes
    width: int = 8


class _UnreadPayload(msgspec.Struct, array_like=True, gc=False):
    beats: list[Beat]
    tables: list[_UnreadTable]
    ranks: list[int] | None = None


_unread_decoder = msgspec.msgpack.Decoder(_UnreadPayload)


class _Part(NamedTuple):
    """Beats that hold the same wanted names. Each array has an entry for each beat."""

    sources: NDArray[np.int64]
    places: NDArray[np.int64]  # in the order of arrival
    steps: NDArray[np.int64]
    ms: NDArray[np.int64]
    values: NDArray[np.float64]  # with a column for each name


class _Matrix:
    """The tables that hold the same names, end to end."""

    def __init__(self, encoded_names: bytes, width: int, wanted: Collection[str] | None) -> None:
        names = msgspec.msgpack.decode(encoded_names)
        self.wanted = {name: column for column, name in enumerate(names) if wanted is None or name in wanted}
        self._width, self._columns = width, len(names)
        self.sources: list[int] = []  # this and the next two have an entry for each beat
        self.places: list[int] = []
        self.beats: list[Beat] = []
        self.values: list[bytes] = []

    def part(self) -> _Part:
        return _Part(
            np.array(self.sources),
            np.array(self.places),
            np.array([beat.step for beat in self.beats], np.int64),
            np.rint(np.array([beat.time for beat in self.beats]) * 1000).astype(np.int64),
            matrix_of(b"".join(self.values), self._width, self._columns).take(list(self.wanted.values()), axis=1),
        )


class _Columns:
    """Collects rows' points. Series share their arrays, since a large job has thousands with a point or two a row."""

    def __init__(self, names: Collection[str] | None) -> None:
        self.points = 0
        self._wanted = None if names is None else set(names)
        self._beats = 0
        # A number for each msg_type, attempt, rank, host and device.
        self._sources: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self._parts: dict[tuple[str, ...], list[_Part]] = defaultdict(list)

    def add(self, rows: Iterable[Any]) -> "_Columns":
        """Rows of FIELDS, which arrived after the earlier ones."""
        matrices: dict[tuple[bytes, int], _Matrix] = {}
        for attempt, rank, host, stored in rows:
            row = _unread_decoder.decode(codec.unpack(stored))
            beats, ranks, before = row.beats, row.ranks, self._beats
            self._beats += len(beats)
            for table in row.tables:
                shape, places = (bytes(table.names), table.width), table.places
                matrix = matrices.get(shape) or matrices.setdefault(shape, _Matrix(*shape, self._wanted))
                if not matrix.wanted:
                    continue
                first, own_rank = beats[places[0]], ranks[places[0]] if ranks else rank
                matrix.sources += [self._sources[first.msg_type, attempt, own_rank, host, first.device]] * len(places)
                if len(places) == len(beats):  # as in most rows
                    matrix.places += range(before, self._beats)
                    matrix.beats += beats
                else:
                    for place in places:
                        matrix.places.append(before + place)
                        matrix.beats.append(beats[place])
                matrix.values.append(table.values)
        for matrix in matrices.values():
            if matrix.wanted:
                self._parts[tuple(matrix.wanted)].append(matrix.part())
                self.points += len(matrix.beats) * len(matrix.wanted)
        return self

    def by_series(self) -> dict[Key, Points]:
        """Each series' points, in their order of arrival."""
        sources = list(self._sources)
        pieces: dict[Key, list[tuple[NDArray[np.int64], Points]]] = defaultdict(list)
        for names, parts in self._parts.items():
            whole = parts[0] if len(parts) == 1 else _Part(*map(np.concatenate, zip(*parts, strict=True)))
            order = np.lexsort((whole.places, whole.sources))
            whole = _Part._make(array.take(order, 0) for array in whole)
            edges = [0, *((whole.sources[1:] != whole.sources[:-1]).nonzero()[0] + 1).tolist(), len(order)]
            spans = [(sources[whole.sources.item(start)], slice(start, end)) for start, end in pairwise(edges)]
            for name, values in zip(names, whole.values.T, strict=True):
                points = make_points(whole.steps, whole.ms, values)
                for (msg_type, *source), span in spans:
                    pieces[Key(msg_type, name, *source)].append((whole.places[span], points[span]))
        return {key: _interleaved(own) for key, own in pieces.items()}


def of_rows(ids: list[int]) -> dict[Key, Points]:
    """Each series' points in these rows, in their order of arrival."""
    return _Columns(None).add(prepared.select(Inbox, FIELDS, id=ids)).by_series()


def in_pages(tests: dict[str, Any], names: Collection[str] | None, **equal: Any) -> Iterator[tuple[Key, Points]]:
    """The points of these names, or of all, in the rows that `prepared.select` finds. Use one snapshot.

    It holds few points at a time, so a series may come in several pieces.
    """
    found = _Columns(names)
    for rows in _pages(tests, equal):
        if found.add(rows).points >= PAGE_POINTS:
            yield from found.by_series().items()
            found = _Columns(names)
    yield from found.by_series().items()


def _pages(tests: dict[str, Any], equal: dict[str, Any]) -> Iterator[list[Any]]:
    # A live run mostly has few rows, all small, and then one query is enough.
    fields = f"attempt_id, rank, host, CASE WHEN points <= {PAGE_POINTS // FEW_ROWS} THEN payload END"
    small = prepared.select(Inbox, fields, tests, limit=min(FEW_ROWS, PAGE_ROWS), **equal)
    if len(small) < min(FEW_ROWS, PAGE_ROWS) and all(row[-1] is not None for row in small):
        yield small
        return
    after = 0
    while rows := prepared.select(Inbox, "id, points", tests | {"id > %s": after}, limit=PAGE_ROWS, **equal):
        ids = within(rows, PAGE_POINTS)
        yield prepared.select(Inbox, FIELDS, id=ids)
        after = ids[-1]
        if len(ids) == len(rows) < PAGE_ROWS:
            return


def _interleaved(parts: list[tuple[NDArray[np.int64], Points]]) -> Points:
    if len(parts) == 1:
        return parts[0][1]
    return joined([points for _, points in parts]).take(np.argsort(np.concatenate([places for places, _ in parts])))
