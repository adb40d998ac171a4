"""Storing the heartbeats of one sender in one attempt."""

from typing import Any

import msgspec

from heartbeat import lifecycle, limits, prepared, signals, storage
from heartbeat.beats import Batch
from heartbeat.ingest import placement, repeats
from heartbeat.ingest.message import Message
from heartbeat.ingest.progress import Tracker
from heartbeat.models import Attempt, Run, Sender, State


class Part:
    """The heartbeats of a message that fall in one attempt: all of them, unless a relaunch lies in between."""

    def __init__(self, run: Run, sender: Sender, message: Message, now: float) -> None:
        self.run, self.sender, self.message, self.now = run, sender, message, now
        self._sender_before = vars(sender).copy()
        late = repeats.is_late(sender, message)
        if sender.attempt_id != run.attempt_id and not message.backfill and not late:
            placement.catch_up(run, sender, now)
        self.attempt = sender.attempt
        self.is_current = self.attempt.pk == run.attempt_id
        if self.is_current:
            run.attempt = self.attempt  # one object, however it is reached
        self._attempt_before = vars(self.attempt).copy()
        self.tracker = Tracker(sender, self.attempt, message.backfill, late, now)

    def save(self) -> None:
        run, sender, attempt, message, tracker = self.run, self.sender, self.attempt, self.message, self.tracker
        if not tracker.beats:
            return
        tracker.finish()
        sender.host = message.host or sender.host
        sender.dropped = max(sender.dropped, message.dropped)
        attempt.world_size = max(attempt.world_size, message.about.get("world_size", 1))
        if message.rules:
            _override_rules(run, attempt, message)
        batch = Batch(
            run.pk, attempt.pk, sender.rank, sender.host, self.now, tracker.beats, message.backfill, sender.wrapper
        )
        changes = prepared.changes(sender, self._sender_before) + prepared.changes(attempt, self._attempt_before)
        storage.append(batch, *changes)
        if self.is_current:
            describe(run, message.about)
        self._change_state()

    def _change_state(self) -> None:
        run, sender, attempt, tracker = self.run, self.sender, self.attempt, self.tracker
        if tracker.reopened and self.is_current and not attempt.is_open:
            lifecycle.wake(run, attempt)
        elif self.is_current and run.state == State.STALLED and attempt.last_progress == self.now:
            lifecycle.mark_stalled(attempt, False)
        if tracker.ended and sender.status:
            # An ending also speaks for others on the same rank, and a wrapper's for the ranks inside it.
            same = {"host": sender.host} if sender.wrapper else {"rank": sender.rank}
            if tracker.live:
                attempt.senders.filter(status__in=["", State.LOST], wrapper=False, **same).update(status=sender.status)
            lifecycle.settle(run, attempt, self.now)


def describe(run: Run, about: dict[str, Any]) -> None:
    changed = []
    for field, value in about.items():
        before = getattr(run, field)
        if isinstance(value, dict):
            merged = before | value
            # Keys add up over requests, but not without bound.
            value = merged if len(msgspec.json.encode(merged)) <= limits.CONFIG_BYTES else value
        if value != before:
            setattr(run, field, value)
            changed.append(field)
    if changed:
        run.save(update_fields=changed)


def _override_rules(run: Run, attempt: Attempt, message: Message) -> None:
    answers: Any = signals.rules_offered.send(Run, rules=message.rules, run=run, attempt=attempt)
    [(_, (usable, problems))] = answers
    for field, reason in problems:
        message.reject(None, field, reason)
    rules = dict(attempt.rules)
    for name, parameters in usable.items():
        if len(rules) >= limits.RULES and name not in rules:
            message.reject(None, f"rules.{name}", f"is past the limit of {limits.RULES} rules an attempt")
        else:
            rules[name] = rules.get(name, {}) | parameters
    attempt.rules = rules
