"""An attempt's events as a log that MLCommons' own parser reads: one whole event a line, in today's form."""

import json
from collections.abc import Iterator
from itertools import islice

from heartbeat.mlperf import archive
from heartbeat.mlperf.parser import Event, parse_line

LINES_A_PIECE = 1000


def log_of(attempt_id: int) -> Iterator[str]:
    lines = (_written(event) for line in archive.lines_of(attempt_id) for event in parse_line(line)[0])
    while piece := "".join(islice(lines, LINES_A_PIECE)):
        yield piece


def _written(event: Event) -> str:
    ms = event.ms or 0.0  # that parser fails on an event without a time
    edge = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}.get(event.key.rpartition("_")[2], "POINT_IN_TIME")
    fields = {
        "namespace": event.namespace,
        "time_ms": int(ms) if ms.is_integer() else ms,
        "event_type": event.event_type or edge,
        "key": event.key,
        "value": event.value,
        "metadata": event.metadata,
    }
    # It also cuts a line at its last marker, even one inside a string.
    return ":::MLLOG " + json.dumps(fields).replace(":::ML", "::\\u003aML") + "\n"
