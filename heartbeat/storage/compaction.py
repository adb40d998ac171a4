"""Moving evaluated inbox rows into chunks."""

import logging
import time
from collections import defaultdict
from typing import Any

from django.db import OperationalError, transaction
from django.db.models import Count, Max, Min, Q, Sum
from django.db.models.functions import Greatest, Least

from heartbeat import database, prepared
from heartbeat.models import Chunk, Inbox, Metric, Run, State
from heartbeat.models.series import CHUNK_POINTS
from heartbeat.storage import codec, inbox
from heartbeat.storage.columns import Key, of_rows
from heartbeat.storage.points import Points, by_step, joined, rollup

logger = logging.getLogger(__name__)

# The widths of the two rollups. A rollup keeps the lowest and highest value of every so many points.
FINE, COARSE = 64, 512
# A run is compacted once its inbox is this large or this old, or it has ended. Sooner would rewrite its unfilled
# chunks more often; later would slow its reads.
DUE_POINTS, DUE_ROWS, DUE_SECONDS = 50_000, 4096, 600
# Each rank has series of its own, so a run of many ranks needs more before it is worth rewriting them.
DUE_POINTS_PER_RANK, DUE_ROWS_PER_RANK, MAX_RANKS = 400, 16, 16_384
# The most that one transaction moves. On SQLite, ingest waits for that transaction.
PASS_POINTS, PASS_ROWS, PASS_RANKS = 400_000, 8192, 64
# An unfilled chunk of at least SETTLED_POINTS is written again only to add a 1/SETTLED_RATIO part to it. A large job
# has 100,000 series that each gain a few points a pass, and rewriting them whole each time would swamp the disk.
SETTLED_POINTS, SETTLED_RATIO = 128, 8


def compact_due(now: float, seconds: float = 10) -> int:
    """Compact the runs that are due, for about `seconds` at most. Returns the number of rows moved."""
    deadline, moved = time.monotonic() + seconds, 0
    broken: set[int] = set()
    while due := [run_id for run_id in _due(now) if run_id not in broken]:
        before = moved
        for run_id in due:
            try:
                moved += compact(run_id)
            except OperationalError:
                raise
            except Exception:
                logger.exception("Could not compact run %s; its points stay in the inbox", run_id)
                broken.add(run_id)
            if time.monotonic() > deadline:
                return moved
        if moved == before:
            break
    return moved


def _due(now: float) -> list[int]:
    waiting = Inbox.objects.filter(evaluated=True, visitor_id=None).values("run_id")
    totals = waiting.annotate(total=Sum("points"), rows=Count("id"), oldest=Min("received"))
    ranks = Max("rank") - Min("rank")
    large = Q(total__gte=Greatest(DUE_POINTS, Least(ranks, MAX_RANKS) * DUE_POINTS_PER_RANK))
    long = Q(rows__gte=Greatest(DUE_ROWS, Least(ranks, MAX_RANKS) * DUE_ROWS_PER_RANK))
    live = Run.objects.filter(state__in=[State.RUNNING, State.STALLED])
    due = large | long | Q(oldest__lte=now - DUE_SECONDS) | ~Q(run_id__in=live)
    return list(totals.filter(due).order_by("oldest").values_list("run_id", flat=True))


@transaction.atomic
def compact(run_id: int) -> int:
    """Move as many of a run's evaluated rows as one transaction may. Returns their number."""
    if not database.claim_chunks(run_id):
        return 0
    waiting: dict[str, Any] = {"run_id": run_id, "evaluated": True}
    waiting["tests"] = {"(visitor_id IS NULL) = %s": True}  # a visitor may yet take its rows to a run of its own
    # Take all that a few ranks have sent, rather than a point or two for every series.
    ranks = list({rank for [rank] in prepared.select(Inbox, "rank", limit=PASS_RANKS, **waiting)})
    rows = prepared.select(Inbox, "id, points, received", limit=PASS_ROWS, rank=ranks, **waiting) if ranks else []
    if ids := inbox.within((row[:2] for row in rows), PASS_POINTS):
        columns = of_rows(ids)
        _write(run_id, columns, max(row[2] for row in rows[: len(ids)]))
        prepared.delete(Inbox, ids)
        inbox.count_out(len(ids), sum(map(len, columns.values())))
    return len(ids)


def _write(run_id: int, columns: dict[Key, Points], received: float) -> None:
    if not columns:
        return
    registered = prepared.select(Metric, "msg_type, name, id", run_id=run_id)
    metrics = {(msg_type, name): metric_id for msg_type, name, metric_id in registered}
    series = {(metrics[key.msg_type, key.name], *key[2:]): points for key, points in columns.items()}
    # A series' unfilled chunks are its last ones. The newest of them are written again with the new points.
    identity = ("metric_id", "attempt_id", "rank", "host", "device")
    among: dict[str, Any] = {name: list({key[place] for key in series}) for place, name in enumerate(identity[:3])}
    tails = prepared.select(Chunk, f"id, count, {', '.join(identity)}", {"count < %s": CHUNK_POINTS}, **among)
    replaced, stored = _tails_to_rewrite(tails, series), defaultdict(list)
    ids = sorted(replaced)
    for start in range(0, len(ids), PASS_ROWS):
        for chunk_id, data in prepared.select(Chunk, "id, data", id=ids[start : start + PASS_ROWS]):
            stored[replaced[chunk_id]].append(data)  # decoded a series at a time, as points take several times the room
        prepared.delete(Chunk, ids[start : start + PASS_ROWS])
    chunks = [
        _chunk(ordered[start : start + CHUNK_POINTS], received=received, **dict(zip(identity, key, strict=True)))
        for key, points in series.items()
        for ordered in [by_step(joined([*map(codec.decode_points, stored[key]), points]))]
        for start in range(0, len(ordered), CHUNK_POINTS)
    ]
    prepared.insert_many(Chunk, chunks)


def _tails_to_rewrite(tails: list[Any], series: dict[Any, Points]) -> dict[int, Any]:
    """The series of each such chunk, by the chunk's id. `tails` has ids, counts and series, oldest first."""
    added, chosen = {key: len(points) for key, points in series.items()}, {}
    for chunk_id, count, *fields in reversed(tails):
        if (key := tuple(fields)) not in added:
            continue
        if count >= SETTLED_POINTS and count > SETTLED_RATIO * added[key]:
            del added[key]  # the older ones stay too, since ids give the order of arrival
        else:
            chosen[chunk_id], added[key] = key, added[key] + count
    return chosen


def _chunk(points: Points, **fields: Any) -> dict[str, Any]:
    # An unfilled chunk gets no rollups: a series has few, and they are written again.
    full = len(points) == CHUNK_POINTS
    return dict(
        count=len(points),
        first_step=int(points["step"][0]),
        last_step=int(points["step"][-1]),
        coarse=codec.encode_plain(rollup(points, COARSE)) if full else b"",
        fine=codec.encode_points(rollup(points, FINE)) if full else b"",
        data=codec.encode_points(points),
        **fields,
    )
