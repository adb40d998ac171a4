"""Reading curves: chunks and inbox from one snapshot, at no finer a level than the answer needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heartbeat import beats, database, limits, prepared
from heartbeat.models import Chunk, Inbox
from heartbeat.models.series import CHUNK_POINTS
from heartbeat.steps import STEPPED_TYPES, KeptSteps
from heartbeat.storage import codec, columns, inbox
from heartbeat.storage.columns import Key
from heartbeat.storage.compaction import COARSE, FINE
from heartbeat.storage.points import Points, by_step, in_range, joined, thin

# In one round trip: a run's attempts, each with its number and its highest rank, and its metrics of some names.
OUTLINE_SQL = """SELECT id, NULL, number, (SELECT MAX(s.rank) FROM heartbeat_sender s WHERE s.attempt_id = a.id)
    FROM heartbeat_attempt a WHERE run_id = %s
    UNION ALL SELECT id, name, NULL, NULL FROM heartbeat_metric WHERE run_id = %s AND msg_type = %s AND name IN ({})
    ORDER BY id"""
IDS_PER_QUERY = 5000
DEFAULT_POINTS = 2000
MIN_POINTS = 8  # enough for a curve's ends, its extremes and its non-finite values
PASS_POINTS = 1_000_000  # about how many stored points are in memory at once
CURVE_OVERHEAD = 50  # the memory that a curve takes apart from its points, counted in points
FIRST_INBOX_ID = 2**63  # pieces from the inbox are numbered from here, so that they sort after every chunk


class Steps(StrEnum):
    """Which of the stored steps to read, as heartbeat.steps tells them apart."""

    ALL = "all"
    KEPT = "kept"
    DISCARDED = "discarded"

    def narrow(self, low: int, high: int, discarded_from: int | None) -> tuple[int, int]:
        """The part of a range of steps that is wanted. It is empty if its end comes before its start."""
        if discarded_from is None:
            return (0, -1) if self == Steps.DISCARDED else (low, high)
        if self == Steps.KEPT:
            return low, min(high, discarded_from - 1)
        return (max(low, discarded_from), high) if self == Steps.DISCARDED else (low, high)


class Source(NamedTuple):
    """Narrows a read; None means any."""

    attempt: int | None = None  # its number
    rank: int | None = None
    host: str | None = None
    device: str | None = None


ANY_SOURCE = Source()


@dataclass
class Series:
    name: str
    msg_type: str
    attempt: int  # its number
    rank: int
    host: str
    device: str
    discarded_from: int | None  # the step from which later attempts have replaced it
    count: int  # of the logged points in the range, which may be more than are given here
    step: NDArray[np.int64]
    time: NDArray[np.float64]
    value: NDArray[np.float64]


@dataclass
class _Pieces:
    """What has been fetched of one series. Chunks go by their id, which is their order of arrival."""

    whole: dict[int, bytes] = field(default_factory=dict)  # full chunks within the range, as their coarse rollups
    partial: list[int] = field(default_factory=list)  # chunks whose points have yet to be fetched into `exact`
    exact: dict[int, Points] = field(default_factory=dict)

    def count(self) -> int:
        return len(self.whole) * CHUNK_POINTS + sum(len(points) for points in self.exact.values())


@dataclass
class _Curve:
    count: int
    points: Points


class _Query(NamedTuple):
    run_id: int | list[int]
    msg_type: str
    filters: dict[str, Any]  # columns of a chunk, and their values
    low: int
    high: int
    max_points: int
    metrics: dict[int, str]  # names by id
    steps: Steps
    kept: KeptSteps
    ranks: tuple[int, int] = (0, limits.RANK)  # the lowest and the highest
    windows: Mapping[int, tuple[int, int]] = {}  # by attempt id, where it has a narrower range than the read's

    def discarded_from(self, key: Key) -> int | None:
        return self.kept.discarded_from(key.attempt_id, key.msg_type, key.name)

    def range_of(self, key: Key) -> tuple[int, int]:
        low, high = self.windows.get(key.attempt_id, (self.low, self.high))
        return self.steps.narrow(low, high, self.discarded_from(key))

    @property
    def overlapping(self) -> dict[str, int]:
        return _bounds("last_step", self.low, "first_step", self.high, limits.STEP)

    @property
    def chunk_filters(self) -> dict[str, Any]:
        return {"metric_id": list(self.metrics)} | self.filters

    @property
    def inbox_filters(self) -> dict[str, Any]:
        """Without `rank` and `device`, since an inbox row may hold several of each."""
        return {"run_id": self.run_id} | {key: self.filters[key] for key in self.filters.keys() - {"rank", "device"}}

    @property
    def inbox_tests(self) -> dict[str, Any]:
        of_ranks = _bounds('COALESCE(last_rank, "rank")', self.ranks[0], '"rank"', self.ranks[1], limits.RANK)
        return of_ranks | {"(kinds & %s) > 0": inbox.kind_bit(self.msg_type)}

    def wants(self, key: Key) -> bool:
        is_its_source = self.ranks[0] <= key.rank <= self.ranks[1] and self.filters.get("device") in (None, key.device)
        return is_its_source and key.msg_type == self.msg_type


def _bounds(last: str, low: int, first: str, high: int, limit: int) -> dict[str, int]:
    """Tests that a row's span reaches into a range. One that every row would pass is left out, to spare planning it."""
    return ({f"{last} >= %s": low} if low else {}) | ({f"{first} <= %s": high} if high < limit else {})


def read_series(
    run_id: int,
    names: Collection[str],
    msg_type: str = beats.TRAIN_METRICS,
    max_points: int = DEFAULT_POINTS,
    from_step: int = 0,
    to_step: int = limits.STEP,
    source: Source = ANY_SOURCE,
    total_points: int = limits.REPLY_POINTS,
    max_ranks: int | None = None,
    steps: Steps = Steps.ALL,
) -> list[Series]:
    """One entry for each name, attempt and source that has points in the range, oldest attempt first.

    If they have more than `total_points` together, the longest are thinned further. With `max_ranks`, each name and
    attempt is read from its lowest ranks only. The read stops once it has more curves than a reply may hold.
    """
    curves: dict[Key, _Curve] = {}
    with database.snapshot():
        metrics, attempts, has_ranks = _outline(run_id, msg_type, names)
        if not metrics:
            return []
        kept = KeptSteps.load(run_id) if len(attempts) > 1 and msg_type in STEPPED_TYPES else KeptSteps({})
        if steps == Steps.DISCARDED and not kept.replaced_attempts():
            return []
        filters: dict[str, Any] = {key: value for key, value in source._asdict().items() if value is not None}
        if source.attempt is not None:
            number = filters.pop("attempt")
            filters["attempt_id"] = next((key for key in attempts if attempts[key] == number), 0)
        query = _Query(run_id, msg_type, filters, from_step, to_step, max_points, metrics, steps, kept)
        if source.rank is not None:
            query = query._replace(ranks=(source.rank, source.rank))
        ranks: dict[tuple[str, int], set[int]] = defaultdict(set)
        for part in _plan(query, has_ranks):
            curves |= _read(part, ranks, max_ranks)
            if len(curves) > limits.REPLY_CURVES:
                break
            # With room to spare, so that the same curves are not thinned again after every slice.
            if sum(len(curve.points) for curve in curves.values()) > 2 * total_points:
                _thin_to_total(curves.values(), total_points)
    _thin_to_total(curves.values(), total_points)
    series = [
        Series(
            *(key.name, msg_type, attempts[key.attempt_id], key.rank, key.host, key.device, query.discarded_from(key)),
            *(curve.count, curve.points["step"], curve.points["ms"] / 1000, curve.points["value"]),
        )
        for key, curve in curves.items()
        if key.attempt_id in attempts  # inside a transaction that is no snapshot, one may have begun meanwhile
    ]
    return sorted(series, key=lambda item: (item.attempt, item.name, item.rank, item.host, item.device))


def _outline(run_id: int, msg_type: str, names: Collection[str]) -> tuple[dict[int, str], dict[int, int], bool]:
    """The metrics' names and the attempts' numbers, each by id, and whether any rank other than 0 has sent."""
    sql = OUTLINE_SQL.format(", ".join(["%s"] * len(names)))
    rows = prepared.execute(sql, [run_id, run_id, msg_type, *names], prepare=len(names) == 1) if names else []
    metrics = {pk: name for pk, name, _, _ in rows if name is not None}
    attempts = {pk: number for pk, name, number, _ in rows if name is None}
    return metrics, attempts, any(highest for *_, highest in rows)


def _plan(query: _Query, has_ranks: bool) -> Iterator[_Query]:
    """Split a read into slices of about PASS_POINTS, lowest rank first. A large rank is split by name."""
    metrics = query.metrics
    if len(metrics) == 1 and (not has_ranks or query.ranks[0] == query.ranks[1]):
        yield query  # there is nothing to split it by
        return
    loads: Counter[int] = Counter()
    sums = f"SUM(count), COUNT(*) FILTER (WHERE count < {CHUNK_POINTS})"
    for rank, points, tails in prepared.totals(Chunk, "rank", sums, query.overlapping, **query.chunk_filters):
        # A curve has an unfilled chunk or a few, and one too long to be read point by point comes from its rollups.
        curves = max(tails, len(metrics))
        longest_exact = FINE * query.max_points // 2 + CHUNK_POINTS
        loads[rank] = min(points, curves * longest_exact + 2 * points // FINE) + curves * CURVE_OVERHEAD
    for rank, points in prepared.totals(Inbox, "rank", "SUM(points)", query.inbox_tests, **query.inbox_filters):
        loads[max(rank, query.ranks[0])] += points + len(metrics) * CURVE_OVERHEAD

    first, load = query.ranks[0], 0
    ranks = sorted(loads)
    for rank, next_rank in zip_longest(ranks, ranks[1:]):
        load += loads[rank]
        if next_rank is None or load + loads[next_rank] > PASS_POINTS:
            parts = min(len(metrics), math.ceil(load / PASS_POINTS))
            last = query.ranks[1] if next_rank is None else next_rank - 1
            for part in range(parts):
                yield query._replace(ranks=(first, last), metrics=dict(list(metrics.items())[part::parts]))
            first, load = last + 1, 0


def _read(query: _Query, ranks: dict[tuple[str, int], set[int]], max_ranks: int | None) -> dict[Key, _Curve]:
    """Read one slice. `ranks` holds the ranks read so far for each name and attempt, and is updated."""
    found = _gather(query, with_unfilled=max_ranks is None)
    if max_ranks is not None:
        for key in sorted(found, key=lambda key: key.rank):
            taken = ranks[key.name, key.attempt_id]
            if len(taken) < max_ranks:
                taken.add(key.rank)
            if key.rank not in taken:
                del found[key]
    partial = {chunk_id: key for key, pieces in found.items() for chunk_id in pieces.partial}
    for chunk_id, points in _fetch("data", list(partial)).items():
        found[partial[chunk_id]].exact[chunk_id] = in_range(points, *query.range_of(partial[chunk_id]))
    counts = {key: count for key, pieces in found.items() if (count := pieces.count())}
    levels = {key: _level(count, query.max_points) for key, count in counts.items()}
    fetched = {
        level: _fetch(level, [chunk for key in counts if levels[key] == level for chunk in found[key].whole])
        for level in ("data", "fine")
    }
    return {
        key: _Curve(count, _assemble(found[key], fetched.get(levels[key]), query.max_points))
        for key, count in counts.items()
    }


def _gather(query: _Query, with_unfilled: bool) -> dict[Key, _Pieces]:
    """Fetching the unfilled chunks' points at once spares a query, but is a waste if most ranks are left out later."""
    unfilled = f"CASE WHEN count < {CHUNK_POINTS} THEN data END" if with_unfilled else "NULL"
    fields = f"id, first_step, last_step, coarse, {unfilled}, metric_id, attempt_id, rank, host, device"
    of_ranks = _bounds('"rank"', query.ranks[0], '"rank"', query.ranks[1], limits.RANK)
    rows = prepared.select(Chunk, fields, of_ranks | query.overlapping, **query.chunk_filters)
    found: dict[Key, _Pieces] = defaultdict(_Pieces)
    for (metric_id, *source), chunks in groupby(rows, itemgetter(slice(5, None))):
        key = Key(query.msg_type, query.metrics[metric_id], *source)
        low, high = query.range_of(key)
        if not (overlapping := [chunk[:5] for chunk in chunks if low <= chunk[2] and chunk[1] <= high]):
            continue
        pieces = found[key]
        for chunk_id, first, last, coarse, data in overlapping:
            if coarse and low <= first and last <= high:
                pieces.whole[chunk_id] = coarse
            elif data:
                pieces.exact[chunk_id] = in_range(codec.decode_points(data), low, high)
            else:
                pieces.partial.append(chunk_id)

    for place, (key, arrived) in enumerate(_from_inbox(query), FIRST_INBOX_ID):
        if query.wants(key) and len(points := in_range(arrived, *query.range_of(key))):
            found[key].exact[place] = points
    return found


def _from_inbox(query: _Query) -> Iterable[tuple[Key, Points]]:
    tests = query.inbox_tests
    if query.steps == Steps.DISCARDED:  # spares decoding the newest attempt's rows, which are most of them
        tests["attempt_id <= %s"] = max(query.kept.replaced_attempts())
    return columns.in_pages(tests, set(query.metrics.values()), **query.inbox_filters)


def _thin_to_total(curves: Collection[_Curve], total_points: int) -> None:
    """Thin the longest curves to one length, the greatest at which all fit. Shorter ones stay as they are."""
    for place, curve in enumerate(sorted(curves, key=lambda curve: len(curve.points))):
        share = max(MIN_POINTS, total_points // (len(curves) - place))
        total_points -= min(share, len(curve.points))
        curve.points = thin(curve.points, share)


def _level(count: int, max_points: int) -> str:
    """The coarsest column that is still as fine as the answer, which has two points a bucket."""
    bucket = 2 * count / max_points
    return "coarse" if bucket >= COARSE else "fine" if bucket >= FINE else "data"


def _fetch(column: str, ids: list[int]) -> dict[int, Points]:
    return {
        chunk_id: codec.decode_points(stored)
        for start in range(0, len(ids), IDS_PER_QUERY)
        for chunk_id, stored in prepared.select(Chunk, f"id, {column}", id=ids[start : start + IDS_PER_QUERY])
    }


def _assemble(pieces: _Pieces, fetched: dict[int, Points] | None, max_points: int) -> Points:
    if not pieces.whole:
        return thin(by_step(joined([pieces.exact[place] for place in sorted(pieces.exact)])), max_points)
    if fetched is None:
        coarse, sizes = codec.decode_plain(pieces.whole.values())
        parts = [coarse]
    else:
        parts = [fetched[chunk] for chunk in pieces.whole]
        sizes = [len(part) for part in parts]
    weights = [*(CHUNK_POINTS / size for size in sizes), *(1.0 for _ in pieces.exact)]
    sizes += [len(points) for points in pieces.exact.values()]
    points, each_weight = joined([*parts, *pieces.exact.values()]), np.repeat(weights, sizes)
    if (np.diff(points["step"]) > 0).all():
        return thin(points, max_points, each_weight)
    ids = np.array([*pieces.whole, *pieces.exact], np.uint64)
    order = np.lexsort((np.repeat(ids, sizes), points["step"]))  # repeated steps keep their order of arrival
    return thin(points.take(order), max_points, each_weight[order])
