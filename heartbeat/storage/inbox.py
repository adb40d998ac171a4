"""The inbox: one row for each request, until the worker has evaluated it and moved its points to chunks."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat, starmap
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from heartbeat import prepared, stretches
from heartbeat.beats import MSG_TYPES, TRAIN_METRICS, Batch, Beat
from heartbeat.models import Inbox
from heartbeat.storage import codec

COUNTER_SQL = """INSERT INTO heartbeat_ingestcounter AS t (id, "rows", points) VALUES (1, %s, %s)
    ON CONFLICT (id) DO UPDATE SET "rows" = t."rows" + excluded."rows", points = t.points + excluded.points"""
NARROW_FROM_BEATS = 64  # a table of this many holds float32 if that loses nothing, which makes it quicker to compress


class Table(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The values of those beats that have the same rank, type, device and names."""

    names: tuple[str, ...]
    places: list[int]  # the beats' indexes in the payload
    values: bytes  # little-endian floats, a row for each beat
    width: int = 8  # of one, in bytes

    @classmethod
    def of(cls, names: tuple[str, ...], places: list[int], beats: list[Beat]) -> "Table":
        rows = [beats[place].metrics.values() for place in places]
        table = cls(names, places, b"".join(starmap(struct.Struct(f"<{len(names)}d").pack, rows)))
        if len(places) < NARROW_FROM_BEATS:
            return table
        narrow = codec.narrowed(table.matrix())
        return cls(names, places, narrow.tobytes(), narrow.itemsize)

    def matrix(self) -> NDArray[np.float64]:
        return matrix_of(self.values, self.width, len(self.names))

    def metrics(self) -> Iterator[dict[str, float]]:
        rows = struct.iter_unpack(f"<{len(self.names)}{'d' if self.width == 8 else 'f'}", self.values)
        return map(dict, map(zip, repeat(self.names), rows))


def matrix_of(values: bytes, width: int, columns: int) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return np.frombuffer(values, f"<f{width}").astype(np.float64, copy=False).reshape(-1, columns)


class Payload(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """An inbox row's heartbeats. Their values are kept as matrices, so that reading a curve needs no Python loop."""

    beats: list[Beat]  # without their metrics
    tables: list[Table]
    ranks: list[int] | None = None  # of each beat, in a row that holds several batches

    @classmethod
    def of(cls, beats: list[Beat], ranks: list[int] | None = None) -> "Payload":
        shapes: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        shape, names, places = None, [""], list[int]()
        for place, beat in enumerate(beats):
            own_shape, own_names = (ranks and ranks[place], beat.msg_type, beat.device), [*beat.metrics]
            if own_names != names or own_shape != shape:  # comparing is quicker than hashing
                shape, names = own_shape, own_names
                places = shapes[*shape, *names] if names else []
            places.append(place)
        tables = [Table.of(shape[3:], places, beats) for shape, places in shapes.items()]
        return cls([msgspec.structs.replace(beat, metrics={}) for beat in beats], tables, ranks)

    def whole_beats(self, read_only: bool = False) -> list[Beat]:
        """If their metrics need only be read, those of a stretch stay in its arrays."""
        beats = self.beats
        for table in self.tables:
            found: Iterable[dict[str, float]]
            if read_only and len(table.places) >= stretches.MIN_LENGTH and self.kind(table) == TRAIN_METRICS:
                found = stretches.metrics_of(beats, table.places, table.names, table.matrix())
            else:
                found = table.metrics()
            for place, metrics in zip(table.places, found, strict=True):
                beats[place].metrics = metrics
        return beats

    def kind(self, table: Table) -> str:
        return self.beats[table.places[0]].msg_type

    def by_rank(self, row_rank: int, read_only: bool) -> list[tuple[int, list[Beat]]]:
        if self.ranks is None:
            return [(row_rank, self.whole_beats(read_only))]
        groups = groupby(zip(self.ranks, self.whole_beats(), strict=True), itemgetter(0))
        return [(rank, [beat for _, beat in pairs]) for rank, pairs in groups]

    def encode(self) -> bytes:
        return codec.pack(msgspec.msgpack.encode(self))

    @staticmethod
    def decode(stored: bytes | memoryview) -> "Payload":
        return _decoder.decode(codec.unpack(stored))


_decoder = msgspec.msgpack.Decoder(Payload)


def append(batch: Batch, *along_with: prepared.Write, visitor_id: int | None = None) -> None:
    prepared.write(*along_with, prepared.insertion(Inbox, **_row(batch, Payload.of(batch.beats), visitor_id)))


def append_together(batches: Iterable[Batch], may_share: bool = True) -> None:
    """Store batches of one attempt. A host's ranks share a row, apart from their training metrics."""
    rows = []
    for host, found in groupby(batches, _shared_host):
        group = list(found)
        if host is None or len(group) == 1 or not may_share:
            rows += [_row(batch, Payload.of(batch.beats)) for batch in group]
        else:
            beats = [beat for batch in group for beat in batch.beats]
            ranks = [batch.rank for batch in group for _ in batch.beats]
            rows.append(_row(group[0], Payload.of(beats, ranks)))
    if len(rows) > 1:
        prepared.insert_many(Inbox, rows)
    elif rows:
        prepared.write(prepared.insertion(Inbox, **rows[0]))  # a round trip fewer


def _shared_host(batch: Batch) -> str | None:
    has_curves = any(beat.msg_type == TRAIN_METRICS and beat.metrics for beat in batch.beats)
    return None if has_curves or batch.wrapper else batch.host


def _row(batch: Batch, content: Payload, visitor_id: int | None = None) -> dict[str, Any]:
    kinds = set(map(content.kind, content.tables))
    return {
        "run_id": batch.run_id,
        "attempt_id": batch.attempt_id,
        "rank": min(content.ranks) if content.ranks else batch.rank,
        "last_rank": max(content.ranks) if content.ranks else None,
        "host": batch.host,
        "received": batch.received,
        "backfill": batch.backfill,
        "wrapper": batch.wrapper,
        "evaluator": batch.evaluator,
        "visitor_id": visitor_id,
        "points": sum(len(table.names) * len(table.places) for table in content.tables),
        "kinds": sum(map(kind_bit, kinds)),
        "evaluated": False,
        "payload": content.encode(),
    }


def count_out(rows: int, points: int) -> None:
    """Count rows that leave the inbox. Call this in the transaction that deletes them, or /metrics would dip."""
    prepared.execute(COUNTER_SQL, [rows, points])


def kind_bit(msg_type: str) -> int:
    return 1 << MSG_TYPES.index(msg_type)


def load(ids: list[int], read_only: bool = False) -> Iterator[Batch]:
    """The rows as batches, in order of arrival. Ids give a sender's order, since they are assigned under its lock."""
    columns = "run_id, attempt_id, rank, host, received, payload, backfill, wrapper, evaluator"
    for run, attempt, rank, host, received, stored, *flags in prepared.select(Inbox, columns, id=ids):
        for own_rank, beats in Payload.decode(stored).by_rank(rank, read_only):
            yield Batch(run, attempt, own_rank, host, received, beats, *map(bool, flags))


def within(rows: Iterable[tuple[int, int]], max_points: int) -> list[int]:
    """From (id, points) pairs, the first ids that hold about `max_points` between them."""
    ids = []
    for row_id, points in rows:
        ids.append(row_id)
        max_points -= points
        if max_points <= 0:
            break
    return ids
