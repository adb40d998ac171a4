"""Every point of a run, sorted, in bounded memory."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from heartbeat import database
from heartbeat.models import Attempt, Chunk, Metric
from heartbeat.models.series import CHUNK_POINTS
from heartbeat.steps import KeptSteps
from heartbeat.storage import codec, columns, inbox
from heartbeat.storage.points import POINT, Points, by_step

ROWS_PER_FETCH = 64
SERIES = "msg_type, name, attempt, rank, host, device"
# A piece is a chunk, or as many of a series' points from the inbox. Row ids give the order of arrival.
SCRATCH_SQL = f"""
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    PRAGMA cache_size = -512;
    CREATE TABLE piece ({SERIES}, first_step, last_step, data);
    CREATE INDEX piece_order ON piece ({SERIES});
    CREATE TABLE point (step, ms, value_bits);
"""
OF_SERIES = f"FROM piece WHERE ({SERIES}) = (?, ?, ?, ?, ?, ?) ORDER BY rowid"


def every_point(
    run_id: int, names: Collection[str] | None = None, msg_type: str | None = None
) -> Iterator[tuple[tuple[Any, ...], int | None, Points]]:
    """Pieces of series, in the order of SERIES and then of steps.

    Before each come its values of SERIES, and the step from which that series is discarded, if it is.
    """
    # The pieces are copied, still compressed, to a temporary database on disk. It does the sorting, and a slow
    # reader holds no transaction open on the real one. The web server may resume this on another thread.
    with closing(sqlite3.connect("", check_same_thread=False)) as scratch:
        scratch.executescript(SCRATCH_SQL)
        with database.snapshot():
            numbers = dict(Attempt.objects.filter(run_id=run_id).values_list("id", "number"))
            kept = KeptSteps.load(run_id)
            pieces = _pieces(run_id, names, msg_type, numbers)
            scratch.executemany("INSERT INTO piece VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", pieces)
        ids = {number: attempt_id for attempt_id, number in numbers.items()}
        for series in scratch.execute(f"SELECT DISTINCT {SERIES} FROM piece ORDER BY {SERIES}"):
            kind, name, number = series[:3]
            for points in _in_step_order(scratch, series):
                yield series, kept.discarded_from(ids[number], kind, name), points


def _pieces(
    run_id: int, names: Collection[str] | None, wanted_type: str | None, numbers: dict[int, int]
) -> Iterator[tuple[Any, ...]]:
    metrics = Metric.objects.filter(run_id=run_id)
    metrics = metrics if names is None else metrics.filter(name__in=names)
    metrics = metrics if wanted_type is None else metrics.filter(msg_type=wanted_type)
    for metric in metrics:
        chunks = Chunk.objects.filter(metric=metric).order_by("id")
        rows = chunks.values_list("attempt_id", "rank", "host", "device", "first_step", "last_step", "data")
        for attempt_id, *rest in rows.iterator(ROWS_PER_FETCH):
            yield metric.msg_type, metric.name, numbers[attempt_id], *rest
    of_kinds = {"(kinds & %s) > 0": sum({inbox.kind_bit(metric.msg_type) for metric in metrics})}
    for (msg_type, name, attempt_id, *source), arrived in columns.in_pages(of_kinds, names, run_id=run_id):
        if wanted_type not in (None, msg_type):
            continue
        for start in range(0, len(arrived), CHUNK_POINTS):
            points = by_step(arrived[start : start + CHUNK_POINTS])
            ends = points["step"][[0, -1]].tolist()
            yield msg_type, name, numbers[attempt_id], *source, *ends, codec.encode_points(points)


def _in_step_order(scratch: sqlite3.Connection, series: tuple[Any, ...]) -> Iterator[Points]:
    """Repeated steps keep their order of arrival."""
    overlap, reached = False, 0
    for first, last in scratch.execute(f"SELECT first_step, last_step {OF_SERIES}", series):
        overlap, reached = overlap or first < reached, last
    pieces = (codec.decode_points(data) for [data] in scratch.execute(f"SELECT data {OF_SERIES}", series))
    if not overlap:
        yield from pieces
        return
    # Values go as their bits, since SQLite would turn NaN into NULL.
    for points in pieces:
        scratch.executemany("INSERT INTO point VALUES (?, ?, ?)", points.view("<i8").reshape(-1, 3).tolist())
    rows = scratch.execute("SELECT * FROM point ORDER BY step, rowid")
    while (block := np.array(rows.fetchmany(CHUNK_POINTS), "<i8")).size:
        yield block.view(POINT).ravel()
    scratch.execute("DELETE FROM point")
