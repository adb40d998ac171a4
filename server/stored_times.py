"""Moves the stored times that live work depends on when the server's clock steps.

Ages and waits keep their lengths. What has ended keeps the time at which it was recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from axes.models import AccessAttempt
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Greatest, Least

from alerts.holds import HOLD_SECONDS
from alerts.judge.engine import RuleEngine
from alerts.models import Alert, Channel, Delivery, Event, RateLimit, RuleState, Silence
from alerts.notify.notifier import LEASE_SECONDS
from diagnosis.hosts.models import Fault, GoneProcess, Host, HostEvent
from diagnosis.hosts.states import SUSPECT_SECONDS
from diagnosis.jobs.models import AttemptJob, Job, Watcher
from diagnosis.models import PendingDiagnosis
from heartbeat import feed, lifecycle
from heartbeat.models import Attempt, ComponentHealth, DeviceSummary, Inbox, Run, Sender, Visitor, WaitingPing
from heartbeat.models.runs import WATCHED_STATES
from heartbeat.pulse import SKEW_SECONDS
from recovery.models import Action, Wrapper


@dataclass
class Step:
    """A step of the clock."""

    seconds: float  # negative for a step back
    now: float  # on the new clock
    # A time between this and now may have been stored after the step, so it stays.
    right_since: float
    booked: Sequence[int] = ()  # silences that seem to have begun only because the clock was ahead

    @property
    def kept(self) -> tuple[float, float]:
        """The range of times that stay as they are."""
        return max(self.right_since, 0.0), self.now + SKEW_SECONDS

    def moved(self, time: float) -> float:
        """When something happened, on the new clock. Zero stands for never."""
        return time if not time or self.kept[0] <= time <= self.kept[1] else min(time + self.seconds, self.now)

    def move_past(self, rows: QuerySet, *fields: str) -> None:
        """Apply `moved` to these columns."""
        for field in fields:
            stale = rows.filter(**{f"{field}__gt": 0}).exclude(**{f"{field}__range": self.kept})
            stale.update(**{field: Least(F(field) + self.seconds, self.now)})

    def move_deadlines(self, rows: QuerySet, *fields: str) -> None:
        for field in fields:
            if self.seconds > 0:
                stale = rows.filter(**{f"{field}__gt": 0}).exclude(**{f"{field}__range": self.kept})
                stale.update(**{field: F(field) + self.seconds})
            elif self.seconds:
                stale = rows.filter(**{f"{field}__gt": self.now})
                stale.update(**{field: Greatest(F(field) + self.seconds, self.now)})


def lock() -> None:
    """Keep the rules and ingest off the live runs, taking the locks in the order that the rules do."""
    list(RuleState.objects.select_for_update().filter(due__isnull=False).order_by("pk").values_list("pk"))
    list(lifecycle.locked_runs().filter(state__in=WATCHED_STATES).order_by("pk").values_list("pk"))


def move(step: Step) -> None:
    step.move_past(ComponentHealth.objects.all(), "at", "since")
    step.move_past(WaitingPing.objects.all(), "at")
    for failed_login in AccessAttempt.objects.all():
        failed_login.attempt_time = datetime.fromtimestamp(step.moved(failed_login.attempt_time.timestamp()), UTC)
        failed_login.save(update_fields=["attempt_time"])
    _move_runs(step)
    _move_alerts(step)
    _move_silences(step)
    _move_diagnoses(step)
    _move_hosts(step)
    _move_actions(step)
    _move_jobs(step)


def _move_runs(step: Step) -> None:
    watched = Q(state__in=WATCHED_STATES) | Q(rule_state__due__isnull=False)
    ahead = Q(attempt__last_seen__gt=step.now) | Q(attempt__ended__gt=step.now)
    # A list, since the updates change what the filter finds.
    runs = Run.objects.filter(pk__in=list(Run.objects.filter(watched | ahead).values_list("pk", flat=True)))
    step.move_past(runs, "created")
    # After a clock that came up ahead, this would bring forward an announcement that was made on the right one.
    if step.right_since > 0:
        step.move_deadlines(runs, "expected_by")
        step.move_deadlines(Attempt.objects.filter(run__in=runs), "expected_by")
    attempts = Attempt.objects.filter(run__in=runs)
    step.move_past(attempts, "started", "ended", "last_seen", "last_progress", "stop_requested", "stop_withdrawn")
    attempts.exclude(provisional_until=None).update(provisional_until=None)
    senders = Sender.objects.filter(attempt__in=runs.values("attempt"))
    step.move_past(senders, "last_seen", "last_ping", "sigterm_at", "stack_taken", "still_since")
    step.move_past(Visitor.objects.filter(run__in=runs), "first_seen")
    step.move_past(DeviceSummary.objects.filter(run__in=runs), "seen")
    step.move_past(Inbox.objects.all(), "received")
    states = list(RuleState.objects.select_for_update().filter(run__in=runs))
    for state in states:
        engine = RuleEngine(bytes(state.memory))
        if not engine.unreadable:
            state.memory = engine.move_times(step.moved)
        state.due = state.due and min(state.due, step.now)  # the rules work it out again
    RuleState.objects.bulk_update(states, ["memory", "due"], batch_size=200)
    feed.move_timelines(runs.exclude(attempt=None).values_list("attempt", flat=True), step.moved)


def _move_alerts(step: Step) -> None:
    pending = Delivery.objects.filter(due__isnull=False)
    current = Q(state=Alert.State.FIRING) | Q(pk__in=pending.values("alert")) | Q(resolved__gt=step.now)
    alerts = Alert.objects.filter(pk__in=list(Alert.objects.filter(current).values_list("pk", flat=True)))
    step.move_past(alerts, "since", "opened", "revised", "resolved", "acknowledged_at", "stack_taken")
    step.move_past(Event.objects.filter(alert__in=alerts), "at")
    step.move_past(Delivery.objects.filter(Q(alert__in=alerts) | Q(sent__gt=step.now)), "sent")
    step.move_past(pending, "first_tried")
    step.move_deadlines(pending, "due")
    timed = [Delivery.Kind.REMINDER, Delivery.Kind.ESCALATION]
    pending.filter(tries=0, due__gt=step.now).exclude(kind__in=timed).update(due=step.now)  # any wait is judged again

    channels = Channel.objects.all()
    step.move_past(channels, "failing_since", "broken_since", "last_sent")
    step.move_deadlines(channels, "retry_at", "leased_until")
    channels.filter(leased_until__gt=step.now + LEASE_SECONDS).update(leased_until=step.now + LEASE_SECONDS)
    for rate_limit in RateLimit.objects.select_for_update():
        rate_limit.posts = [step.moved(time) for time in rate_limit.posts]
        rate_limit.save(update_fields=["posts"])


def _move_diagnoses(step: Step) -> None:
    pending = PendingDiagnosis.objects.all()
    step.move_past(pending, "since", "requested")
    pending.update(due=Least("due", step.now), leased_until=0)  # each is looked at again


def _move_hosts(step: Step) -> None:
    step.move_past(Host.objects.all(), "seen", "reported", "job_seen", "cleared", "repaired", "troubled")
    Host.objects.exclude(suspect_until=None).update(suspect_until=step.now)  # each is judged again
    step.move_past(Fault.objects.filter(ended=None), "began")
    step.move_past(GoneProcess.objects.all(), "time", "received")
    before = min(step.now, step.now - step.seconds)
    step.move_past(HostEvent.objects.filter(time__gt=before - SUSPECT_SECONDS), "time")


def _move_jobs(step: Step) -> None:
    # Before `seen` is moved: a watcher that has reported since the step has measured its offset on the new clock.
    Watcher.objects.exclude(seen__range=step.kept).update(clock_offset=F("clock_offset") + step.seconds)
    step.move_past(Watcher.objects.all(), "seen", "polled")
    step.move_past(Job.objects.filter(is_retired=False), "changed")
    step.move_past(AttemptJob.objects.filter(job__is_retired=False), "ended", "unsettled_since", "suspended_until")


def _move_actions(step: Step) -> None:
    current = Q(outcome="") | Q(watcher_id__isnull=False) | Q(attempt__alerts__state=Alert.State.FIRING)
    ids = Action.objects.filter(current | Q(created__gt=step.now)).values_list("pk", flat=True)
    step.move_past(Action.objects.filter(pk__in=list(ids)), "created", "taken", "finished")
    step.move_past(Wrapper.objects.all(), "seen")
    step.move_deadlines(
        Alert.objects.filter(held_until__gt=step.now - max(step.seconds, 0) - HOLD_SECONDS), "held_until"
    )


def _move_silences(step: Step) -> None:
    """A silence that has begun keeps its length. One that was booked for a later time keeps that time."""
    before = step.now - step.seconds
    for silence in Silence.objects.filter(starts__lte=before, ends__gt=min(before, step.now)).exclude(
        pk__in=step.booked
    ):
        seconds = step.moved(silence.starts) - silence.starts
        Silence.objects.filter(pk=silence.pk).update(starts=F("starts") + seconds, ends=F("ends") + seconds)
