"""Every point of a run, in bounded memory."""

import pickle
import tempfile
from collections.abc import Iterator

from heartbeat import database
from heartbeat.models import Attempt, Chunk, Inbox, Metric
from heartbeat.storage import codec, inbox
from heartbeat.storage.inbox import Key
from heartbeat.storage.points import Points

ROWS_AT_ONCE = 64


def every_point(run_id: int) -> Iterator[tuple[Key, int, Points]]:
    """Pieces of series, each with its attempt's number. One series' pieces come in the order of their arrival."""
    # Copied out first, still compressed, so that a slow reader holds no transaction open.
    with tempfile.TemporaryFile() as copy:
        with database.snapshot():
            attempts = dict(Attempt.objects.filter(run_id=run_id).values_list("id", "number"))
            for piece in _stored(run_id):
                pickle.dump(piece, copy)
        size = copy.tell()
        copy.seek(0)
        while copy.tell() < size:
            key, data = pickle.load(copy)
            yield key, attempts[key.attempt_id], codec.decode_points(data)


def _stored(run_id: int) -> Iterator[tuple[Key, bytes]]:
    for metric in Metric.objects.filter(run_id=run_id).order_by("id"):
        chunks = Chunk.objects.filter(metric=metric).order_by("attempt_id", "rank", "host", "device", "id")
        for data, *source in chunks.values_list("data", "attempt_id", "rank", "host", "device").iterator(ROWS_AT_ONCE):
            yield Key(metric.msg_type, metric.name, *source), bytes(data)  # type: ignore[arg-type]
    ids = list(Inbox.objects.filter(run_id=run_id, points__gt=0).order_by("id").values_list("id", flat=True))
    for start in range(0, len(ids), ROWS_AT_ONCE):
        for key, points in inbox.columns(id=ids[start : start + ROWS_AT_ONCE]).items():
            yield key, codec.encode_points(points)
