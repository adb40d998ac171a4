"""Storing an attempt's raw lines and its record, and reading them back."""

from collections.abc import Iterator

import msgspec
import zstandard

from heartbeat.mlperf import record as records
from heartbeat.mlperf.record import Record
from heartbeat.models import MlperfBlock, MlperfLog


def load(attempt_id: int) -> tuple[MlperfLog, Record]:
    """An attempt with no events yet gets a row that is not saved."""
    log = MlperfLog.objects.filter(pk=attempt_id).first()
    return (log, records.decode(log.record)) if log else (MlperfLog(attempt_id=attempt_id), Record())


def save(log: MlperfLog, record: Record, rank: int, lines: list[str]) -> None:
    """Call this under the run's lock."""
    data = records.VERSION + zstandard.compress(msgspec.msgpack.encode(lines), 1)
    MlperfBlock.objects.create(attempt_id=log.pk, rank=rank, data=data)
    log.lines, log.record = log.lines + len(lines), records.encode(record)
    log.save()


def lines_of(attempt_id: int) -> Iterator[str]:
    """In the order of their arrival, with no cursor held open while the caller is busy."""
    blocks, last = MlperfBlock.objects.filter(attempt_id=attempt_id).order_by("id"), 0
    while page := list(blocks.filter(id__gt=last).values_list("id", "data")[:32]):
        last = page[-1][0]
        for _, data in page:
            yield from msgspec.msgpack.decode(zstandard.decompress(records.body(data)))
