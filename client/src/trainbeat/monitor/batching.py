"""Gathers the batches of a host's ranks into one request. It has no socket, thread or clock."""

from __future__ import annotations

import json
import math
from typing import Any, Callable, NamedTuple

from trainbeat._transport import MAX_BEATS, MAX_BYTES, Reply

GATHER_SECONDS = 0.1  # how long a batch waits for those of the other ranks
URGENT_GATHER_SECONDS = 0.01  # the same, for a batch that the job is waiting for
MAX_BATCHES = 256  # the server's limit for a request
FEW_BATCHES = 2  # as in most requests: the lead rank's, and its console lines
ROUTINE_TYPES = ("ping", "stage_time", "device_stats")

Json = dict[str, Any]


class Entry(NamedTuple):
    batch: Json
    reply_to: Callable[[Reply | None], None]
    size: int = 0  # bytes of JSON
    urgent: bool = False
    text: bytes = b""  # its JSON as its sender wrote it, unless the monitor has changed it since


class Batcher:
    def __init__(self) -> None:
        self.due_at = math.inf  # when to `take` and send
        self._entries: list[Entry] = []

    def add(self, entry: Entry, now: float, urgent: bool = False) -> None:
        self._entries.append(entry._replace(urgent=urgent))
        self.due_at = min(self.due_at, now + (URGENT_GATHER_SECONDS if urgent else GATHER_SECONDS))

    def take(self) -> list[Entry]:
        """The entries of one request, oldest first. Any that do not fit stay due."""
        count = beats = size = 0
        for entry in self._entries[:MAX_BATCHES]:
            beats, size = beats + len(entry.batch["heartbeats"]), size + entry.size
            if count and (beats > 2 * MAX_BEATS or size > 2 * MAX_BYTES):
                break
            count += 1
        taken, self._entries = self._entries[:count], self._entries[count:]
        if not self._entries:
            self.due_at = math.inf
        return taken


def is_routine(entries: list[Entry], pace: float) -> bool:
    """Whether this is only the periodic report of a host in a paced job.

    A stack is no news either, since the server reads it only when the stall's limit has passed.
    """
    beats = (beat for entry in entries for beat in entry.batch["heartbeats"])
    return bool(pace) and not any(entry.urgent for entry in entries) and not any(map(_is_news, beats))


def _is_news(beat: Json) -> bool:
    has_lost_gpu = bool(beat.get("metrics", {}).get("gpu_lost"))
    return beat.get("msg_type") not in ROUTINE_TYPES or has_lost_gpu


def encode(entries: list[Entry]) -> bytes:
    """The body of `POST batches`. A few batches have little in common, which is not worth encoding them again for."""
    if len(entries) <= FEW_BATCHES and all(entry.text for entry in entries):
        return b'{"batches":[%s]}' % b",".join(entry.text for entry in entries)
    return json.dumps(merge([entry.batch for entry in entries]), separators=(",", ":")).encode()


def merge(batches: list[Json]) -> Json:
    """A request's content, with what the batches have in common, and each distinct stack, said once."""
    shared = {
        key: value
        for key, value in batches[0].items()
        if key != "heartbeats" and all(key in batch and batch[key] == value for batch in batches)
    }
    stacks: dict[str, int] = {}

    def refer(beat: Json) -> Json:
        return {**beat, "stack": stacks.setdefault(beat["stack"], len(stacks))} if "stack" in beat else beat

    own = [
        {key: value for key, value in batch.items() if key not in shared}
        | {"heartbeats": [refer(beat) for beat in batch["heartbeats"]]}
        for batch in batches
    ]
    return {"shared": shared, "stacks": list(stacks), "batches": own}
