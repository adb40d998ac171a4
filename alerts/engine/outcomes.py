"""What verdicts change: alerts, stop requests and the run's state."""

from typing import Any

from alerts import incidents
from alerts.models import Alert
from alerts.rules.evaluator import OPEN, RESOLVE, Evaluator, Event
from heartbeat import lifecycle
from heartbeat.models import Run, State

MOST_HOSTS = 64


def record_alerts(evaluators: dict[int, Evaluator], now: float) -> None:
    """Open, update and resolve the alerts of each run, given by its id."""
    eventful = {run_id: evaluator for run_id, evaluator in evaluators.items() if evaluator.events}
    firing = Alert.objects.filter(run__in=eventful, state=Alert.State.FIRING)
    alerts = {(alert.run_id, alert.rule): alert for alert in firing}
    for run_id, evaluator in eventful.items():
        for event in evaluator.events:
            key = (run_id, event.rule)
            if event.kind == RESOLVE:
                if key in alerts:
                    incidents.resolve_alert(alerts.pop(key), now, event.reason)
            elif key in alerts:
                incidents.update_alert(alerts[key], now, **_evidence(event))
            elif event.kind == OPEN:
                alerts[key] = incidents.open_alert(
                    now,
                    run_id=run_id,
                    attempt_id=event.attempt_id or None,
                    rule=event.rule,
                    type=event.type,
                    severity=event.severity,
                    since=now if event.verdict.since is None else event.verdict.since,
                    **_evidence(event),
                )


def _evidence(event: Event) -> dict[str, Any]:
    verdict = event.verdict
    evidence = {
        "cause": verdict.cause,
        "summary": verdict.summary.en,
        "summary_zh": verdict.summary.zh,
        "step": verdict.step,
        "hosts": verdict.hosts[:MOST_HOSTS],
    }
    # A job that hung and then fell silent has no stack to show now, but its last one is still the best clue.
    return evidence | ({"detail": verdict.detail} if verdict.detail else {})


def record_state(run: Run, evaluator: Evaluator, current: bool, now: float) -> bool:
    """True if senders were given up on, which may have ended the attempt. `current`: no heartbeat is waiting."""
    attempt = run.attempt
    if attempt is None or attempt.pk != evaluator.memory.attempt_id:
        return False
    for event in evaluator.events:
        if event.stop and event.attempt_id == attempt.pk:
            lifecycle.request_stop(attempt, f"{event.rule}: {event.verdict.summary.en}", now)
    if run.state == (State.RUNNING if evaluator.stalled else State.STALLED):
        lifecycle.mark_stalled(attempt, evaluator.stalled)
    if current and attempt.is_open and (unheard := evaluator.give_up_before()) is not None:
        return lifecycle.mark_lost(attempt, now, unheard) > 0
    return False
