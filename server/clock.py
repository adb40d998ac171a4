"""Noticing steps of the server's clock. `server.stored_times` then moves the stored deadlines with it.

A running process sees a step by comparing the wall clock with a monotonic one. Across a restart, a step back shows as
stored times that lie in the future, and a step forward cannot be told from an outage, so it is treated as one.
"""

import logging
import math
import threading
import time
from collections.abc import Callable

from django.db import transaction

from alerts.models import Silence
from heartbeat import prepared, pulse
from heartbeat.models import ComponentHealth
from server import stored_times
from server.models import Clock
from server.stored_times import Step

logger = logging.getLogger(__name__)

# Work that read the clock before a step back may store that time afterwards. It has finished after this long.
SETTLE_SECONDS = 10
# For this long after a gap, retention does not count the skipped time, in case the clock is set back again.
DISTRUST_SECONDS = 3600
STORED_TIMES_SQL = "SELECT (SELECT MAX(at) FROM server_clock), (SELECT MAX(at) FROM heartbeat_vital)"


def _monotonic() -> float:
    """Unlike time.monotonic on Linux, this counts a suspend, so a suspend looks like an outage rather than a step."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class StepDetector:
    """One process's view of the clock."""

    def __init__(self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = _monotonic) -> None:
        self._wall, self._monotonic = wall, monotonic
        self._lock = threading.Lock()
        self._offset: float | None = None  # the wall clock less the monotonic one, at the last check
        self._checked_at = 0.0
        self._moved_at = -math.inf  # when this process last moved the stored times
        self._is_settled = True

    def now(self) -> float:
        """The time, once the stored times agree with it."""
        with self._lock:
            recorded, stored = _stored_times()
            checked_at, now = self._monotonic(), self._wall()
            offset, is_behind = now - checked_at, stored > now + pulse.SKEW_SECONDS
            seen = 0.0 if self._offset is None else offset - self._offset
            if abs(seen) > pulse.SKEW_SECONDS or (is_behind and self._offset is None):
                self._apply_step(seen)
                self._moved_at, self._is_settled = checked_at, seen > 0
            elif (is_behind or not self._is_settled) and abs(checked_at - self._moved_at) >= SETTLE_SECONDS:
                # Another machine's clock may be ahead of ours for good, so this is not taken for a step.
                self._clamp_future_times()
                self._moved_at, self._is_settled = checked_at, not is_behind
            elif recorded <= now - 1:
                _record_time(now)
            self._offset, self._checked_at = offset, checked_at
            return self._wall()

    @transaction.atomic
    def _apply_step(self, seen: float) -> None:
        """`seen` is the step that this process saw, or 0 if it has just started."""
        clock = _lock_clock_row(self._wall())
        stored_times.lock()
        (_, stored), now, is_restart = _stored_times(), self._wall(), not seen
        seconds = seen or min(0.0, now - stored)
        # Every process sees the step, and only the first still finds the row on the old clock.
        is_first = now - clock.at > seconds - 1 if seconds > 0 else stored - now > -seconds / 2
        if not is_first or abs(seconds) <= pulse.SKEW_SECONDS or (seen < 0 and clock.at < now + 1):
            return
        logger.warning("The server's clock has stepped by %+.0f s. Stored times have been moved with it.", seconds)
        undoes_gap = clock.gap_start - pulse.SKEW_SECONDS <= now < clock.gap_end
        if undoes_gap and not clock.gap_was_step:
            right_since = -math.inf  # the clock came up ahead, so all that was stored before is right
        else:
            right_since = now - (pulse.OUTAGE_SECONDS if is_restart else self._monotonic() - self._checked_at)
        if seconds > 0:
            _open_gap(clock, now - seconds, now, was_step=True)
        stored_times.move(Step(seconds, now, right_since, clock.gap_silences if undoes_gap else []))
        if is_restart:
            ComponentHealth.objects.filter(name=pulse.INGEST).update(since=now)  # the step has hidden the outage
        if now < clock.gap_end:
            clock.gap_start = clock.gap_end = 0
        clock.at = now
        clock.save()

    @transaction.atomic
    def _clamp_future_times(self) -> None:
        """Pull back to the present whatever has been stored as happening in the future."""
        clock = _lock_clock_row(self._wall())
        stored_times.lock()
        clock.at = self._wall()
        stored_times.move(Step(0, clock.at, -math.inf))
        clock.save()


def _stored_times() -> tuple[float, float]:
    """When the time was last recorded, and the latest of that and of the components' times. Every task asks."""
    [(recorded, worked)] = prepared.execute(STORED_TIMES_SQL, [])
    return recorded or 0.0, max(recorded or 0.0, worked or 0.0)


def _lock_clock_row(now: float) -> Clock:
    return Clock.objects.select_for_update().get_or_create(pk=1, defaults={"at": now})[0]


@transaction.atomic
def _record_time(now: float) -> None:
    """Record the time, and any gap before it."""
    clock = _lock_clock_row(now)
    # A short outage must not end the distrust that a longer gap began.
    if now - clock.at > max(pulse.OUTAGE_SECONDS, _distrusted_seconds(clock, clock.at)):
        _open_gap(clock, clock.at, now, was_step=False)
    clock.at = max(clock.at, now)
    clock.save()


def _open_gap(clock: Clock, start: float, end: float, was_step: bool) -> None:
    clock.gap_start, clock.gap_end, clock.gap_was_step = start, end, was_step
    clock.gap_silences = list(Silence.objects.filter(starts__gt=start, starts__lt=end).values_list("pk", flat=True))


def _distrusted_seconds(clock: Clock, now: float) -> float:
    return clock.gap_end - clock.gap_start if now < clock.gap_end + DISTRUST_SECONDS else 0.0


def trusted_time(now: float) -> float:
    """The time to delete old data by. A recent gap does not count, since the clock may yet come back."""
    clock = Clock.objects.first()
    return now - _distrusted_seconds(clock, now) if clock else now


now = StepDetector().now
