"""One request's transaction."""

import msgspec
from django.db import transaction

from heartbeat import lifecycle, signals
from heartbeat.ingest import mlperf, names, placement, repeats
from heartbeat.ingest.message import Message, Rejection
from heartbeat.ingest.part import Part
from heartbeat.models import Attempt, Run, Sender


class Reply(msgspec.Struct):
    accepted: int
    rejected: list[Rejection]
    run_id: int
    run_url: str
    stop: dict[str, str] | None


def ingest(message: Message, now: float, username: str | None = None) -> Reply:
    """Store a message, from a token that may be a user's. It is committed when this returns."""
    with transaction.atomic():
        run, sender = placement.lock(message, now)
        if username:
            lifecycle.check_claim(run, username)
            message.about["owner"] = username
        attempt = repeats.earlier_attempt(run, sender, message) or _store(run, sender, message, now)
    signals.received.send(Run, run_id=run.pk)
    stop = {"reason": attempt.stop_reason} if attempt.is_stopping else None
    return Reply(len(message.beats), message.rejected, run.pk, run.url, stop)


def _store(run: Run, sender: Sender | None, message: Message, now: float) -> Attempt:
    names.admit(run, message)
    if mlperf.concerns(message, sender):
        return mlperf.store(run, sender, message, now)
    part = Part(run, sender or placement.join(run, message, message.beats[0], now), message, now)
    for beat in message.beats:
        if not message.process and placement.has_relaunched(part.sender, beat, message, now):
            part.save()
            part = Part(run, placement.join(run, message, beat, now, relaunched=True), message, now)
        part.tracker.add(beat)
    repeats.remember(run, part.sender, message, now)
    part.save()
    return part.attempt
