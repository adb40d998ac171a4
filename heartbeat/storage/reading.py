"""Reading curves: chunks and inbox from one snapshot, at no finer a level than the answer needs."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heartbeat import beats, database, limits, prepared
from heartbeat.models import Attempt, Chunk, Metric
from heartbeat.models.series import CHUNK_POINTS
from heartbeat.storage import codec, inbox
from heartbeat.storage.compaction import COARSE, FINE
from heartbeat.storage.inbox import Key
from heartbeat.storage.points import Points, joined, step_order, thin

IDS_A_QUERY = 5000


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
    count: int  # of the logged points in the range, which may be more than are given here
    step: NDArray[np.int64]
    time: NDArray[np.float64]
    value: NDArray[np.float64]


@dataclass
class _Pieces:
    """What has been fetched of one series. Chunks go by their id, which is their order of arrival."""

    whole: list[int] = field(default_factory=list)  # full chunks within the range, which a rollup can stand for
    coarse: list[bytes] = field(default_factory=list)  # one for each of `whole`
    exact: dict[int, Points] = field(default_factory=dict)

    def count(self) -> int:
        return len(self.whole) * CHUNK_POINTS + sum(len(points) for points in self.exact.values())


INBOX = 2**63  # after every chunk


def read_series(
    run_id: int,
    names: Collection[str],
    msg_type: str = beats.TRAIN_METRICS,
    max_points: int = 2000,
    from_step: int = 0,
    to_step: int = limits.STEP,
    source: Source = ANY_SOURCE,
) -> list[Series]:
    """One entry for each name, attempt and source that has points in the range, oldest attempt first."""
    with database.snapshot():
        metrics = dict(prepared.select(Metric, "id, name", run_id=run_id, msg_type=msg_type, name=list(names)))
        if not metrics:
            return []
        attempts = dict(prepared.select(Attempt, "id, number", run_id=run_id))
        narrowed: dict[str, Any] = {key: value for key, value in source._asdict().items() if value is not None}
        if source.attempt is not None:
            number = narrowed.pop("attempt")
            narrowed["attempt_id"] = next((key for key in attempts if attempts[key] == number), 0)
        found = _gather(run_id, metrics, msg_type, narrowed, from_step, to_step)
        levels = {key: _level(pieces.count(), max_points) for key, pieces in found.items()}
        fetched = {
            level: _fetch(level, [chunk for key in found if levels[key] == level for chunk in found[key].whole])
            for level in ("data", "fine")
        }
    series = []
    for key, pieces in found.items():
        if count := pieces.count():
            points = _assemble(pieces, fetched.get(levels[key]), max_points)
            identity = (key.name, msg_type, attempts[key.attempt_id], key.rank, key.host, key.device)
            series.append(Series(*identity, count, points["step"], points["ms"] / 1000, points["value"]))
    return sorted(series, key=lambda item: (item.attempt, item.name, item.rank, item.host, item.device))


def _gather(
    run_id: int, metrics: dict[int, str], msg_type: str, narrowed: dict[str, Any], low: int, high: int
) -> dict[Key, _Pieces]:
    def in_range(points: Points) -> Points:
        everything = low == 0 and high == limits.STEP
        return points if everything else points.compress((points["step"] >= low) & (points["step"] <= high))

    columns = "metric_id, attempt_id, rank, host, device, id, first_step, last_step, coarse"
    overlapping = {"last_step >= %s": low, "first_step <= %s": high}
    by_columns: dict[tuple[Any, ...], _Pieces] = defaultdict(_Pieces)
    partial: dict[int, _Pieces] = {}
    for row in prepared.select(Chunk, columns, overlapping, metric_id=list(metrics), **narrowed):
        pieces = by_columns[row[:5]]
        if row[8] and low <= row[6] and row[7] <= high:
            pieces.whole.append(row[5])
            pieces.coarse.append(row[8])
        else:
            partial[row[5]] = pieces
    for chunk_id, points in _fetch("data", list(partial)).items():
        partial[chunk_id].exact[chunk_id] = in_range(points)
    found = {Key(msg_type, metrics[key[0]], *key[1:]): pieces for key, pieces in by_columns.items()}

    device = narrowed.pop("device", None)
    of_this_type = {"(kinds & %s) > 0": inbox.kind_bit(msg_type)}
    for key, points in inbox.columns(of_this_type, set(metrics.values()), run_id=run_id, **narrowed).items():
        if key.msg_type == msg_type and device in (None, key.device):
            found.setdefault(key, _Pieces()).exact[INBOX] = in_range(points)
    return found


def _level(count: int, max_points: int) -> str:
    """The coarsest column that is still as fine as the answer, which has two points a bucket."""
    bucket = 2 * count / max_points
    return "coarse" if bucket >= COARSE else "fine" if bucket >= FINE else "data"


def _fetch(column: str, ids: list[int]) -> dict[int, Points]:
    return {
        chunk_id: codec.decode_points(stored)
        for start in range(0, len(ids), IDS_A_QUERY)
        for chunk_id, stored in prepared.select(Chunk, f"id, {column}", id=ids[start : start + IDS_A_QUERY])
    }


def _assemble(pieces: _Pieces, fetched: dict[int, Points] | None, max_points: int) -> Points:
    if fetched is None:
        coarse, sizes = codec.decode_plain(pieces.coarse)
        parts = [coarse]
    else:
        parts = [fetched[chunk] for chunk in pieces.whole]
        sizes = [len(part) for part in parts]
    ids = [*pieces.whole, *pieces.exact]
    weights = [*(CHUNK_POINTS / size for size in sizes), *(1.0 for _ in pieces.exact)]
    sizes += [len(points) for points in pieces.exact.values()]
    points, weight = joined([*parts, *pieces.exact.values()]), np.repeat(weights, sizes)
    if step_order(points) is not None or ids != sorted(ids):
        order = np.lexsort((np.repeat(np.array(ids, np.uint64), sizes), points["step"]))
        points, weight = points.take(order), weight[order]
    return thin(points, max_points, weight)
