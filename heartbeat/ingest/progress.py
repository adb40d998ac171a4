"""What heartbeats say about their sender: its step, its progress, its phase and its ending. No I/O."""

import zlib

import msgspec

from heartbeat import beats, limits
from heartbeat.beats import Beat
from heartbeat.ingest.message import NO_STEP
from heartbeat.models import Attempt, Sender, State

REMEMBERED_BEATS = 16
GAP_DECAY = 0.8


class Tracker:
    """Folds one request's heartbeats into a sender and its attempt, and fills in each one's step and progress."""

    def __init__(self, sender: Sender, attempt: Attempt, backfill: bool, late: bool, now: float) -> None:
        self.sender, self.attempt, self.now = sender, attempt, now
        self.live = not backfill
        # An overtaken batch still holds points and progress, but no longer says what its sender is doing.
        self.current = self.live and not late
        self.beats: list[Beat] = []
        self.reopened = self.ended = False
        self._counted = sender.metrics_step
        self._unremembered: list[Beat] = []
        if self.live:
            sender.last_seen = attempt.last_seen = now
            if attempt.last_progress is None:
                attempt.last_progress = now
            if sender.status == State.LOST:
                sender.status, self.reopened = "", True

    def add(self, beat: Beat) -> None:
        sender = self.sender
        stated = beat.step != NO_STEP
        if beat.msg_type == beats.TRAIN_METRICS:
            self._count(beat)
        elif not stated:
            beat.step = sender.step or 0
        self.beats.append(beat)
        # History sent to a live attempt must not put its steps out of the job's reach.
        if self.live or not self.attempt.is_open:
            self._advance(beat, stated or beat.msg_type == beats.TRAIN_METRICS)
        if beat.msg_type == beats.PING and self.live:
            self._ping(beat)
        elif beat.msg_type == beats.END:
            self._end(beat)

    def finish(self) -> None:
        if self._unremembered:
            self._remember()

    def _count(self, beat: Beat) -> None:
        sender = self.sender
        if beat.step == NO_STEP:
            beat.step = 0 if self._counted is None else min(self._counted + 1, limits.STEP)
        self._counted = beat.step
        if not self.live and self.attempt.is_open and sender.last_seen is not None:
            return
        if not sender.process and sender.metrics_time is not None and beat.step != sender.metrics_step:
            sender.usual_gap = max(beat.time - sender.metrics_time, GAP_DECAY * sender.usual_gap)
        sender.metrics_step, sender.metrics_time = beat.step, beat.time
        if self.attempt.first_step is None:
            self.attempt.first_step = beat.step

    def _advance(self, beat: Beat, has_step: bool) -> None:
        sender, attempt = self.sender, self.attempt
        moved = has_step and (sender.step is None or beat.step > sender.step)
        is_work = beat.msg_type in beats.WORK_TYPES
        if has_step and (attempt.step is None or beat.step > attempt.step):
            attempt.step, beat.progress = beat.step, True
        elif is_work:
            beat.progress = moved or self._is_new(beat)
        if is_work:
            self._unremembered.append(beat)
        if moved or (has_step and self.current and is_work):
            sender.step = beat.step
        if not self.live or not (moved or beat.progress):
            return
        if beat.progress:
            attempt.last_progress = self.now
        if self.current:
            if moved and (sender.phase or sender.stack) and beat.msg_type != beats.PING:
                self._enter("", None, "")
            if sender.status and beat.msg_type != beats.END and self._is_after_the_end(beat, moved):
                sender.status, sender.message, self.reopened = "", "", True

    def _is_after_the_end(self, beat: Beat, moved: bool) -> bool:
        ended = self.sender.end_time or 0
        # An ending with no time of its own is dated on receipt, which may be later than the job's next step.
        return beat.time >= ended or (moved and ended <= self.now)

    def _is_new(self, beat: Beat) -> bool:
        self._remember()
        return _checksum(beat) not in self.sender.recent

    def _remember(self) -> None:
        fresh = [_checksum(beat) for beat in self._unremembered[-REMEMBERED_BEATS:]]
        self.sender.recent = list(dict.fromkeys([*self.sender.recent, *fresh]))[-REMEMBERED_BEATS:]
        self._unremembered = []

    def _ping(self, beat: Beat) -> None:
        self.sender.last_ping = self.now
        if self.current and not self.sender.status:
            self._enter(beat.phase, beat.phase_limit, beat.text)

    def _enter(self, phase: str, limit: float | None, stack: str) -> None:
        sender = self.sender
        sender.phase, sender.phase_limit, sender.stack = phase, limit if phase else None, stack

    def _end(self, beat: Beat) -> None:
        sender, order = self.sender, beats.END_STATUSES
        # An exit hook may say `finished` after an exception hook has said `failed`.
        if sender.status not in order or order.index(beat.status) <= order.index(sender.status):
            sender.status, sender.message = beat.status, beat.text or sender.message
        sender.end_time, self.ended = beat.time, True
        self._enter("", None, "")


def _checksum(beat: Beat) -> int:
    return zlib.crc32(msgspec.msgpack.encode((beat.msg_type, beat.step, beat.metrics, beat.text)))
