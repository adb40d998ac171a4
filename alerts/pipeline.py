"""The worker's pass, from new heartbeats to alerts and their notifications. Start reading at `run_pass`."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Exists, Max, OuterRef, QuerySet
from django.dispatch import receiver

from alerts.incidents import firing_alerts, record_alerts, reopen_alert, resolve_alert
from alerts.judge import peers, roster
from alerts.judge.engine import RuleEngine
from alerts.judge.inheritance import inherit_limits
from alerts.judge.layers import Layers, config_of
from alerts.judge.liveness import Liveness
from alerts.judge.rules.base import EvalContext
from alerts.models import Alert, Recheck, RuleState
from alerts.models.alerts import DIAGNOSED_TYPES
from alerts.notify import routing
from diagnosis import schedule
from diagnosis.jobs import reading as jobs
from diagnosis.jobs.status import JobStatus
from diagnosis.store import BAD_ENDS
from heartbeat import feed, lifecycle, outlook, pulse, signals, standings, summary, waiting_pings
from heartbeat.beats import END
from heartbeat.goals import Goal
from heartbeat.goodput import store as goodput
from heartbeat.ingest.placement import EVALUATOR_SECONDS
from heartbeat.models import Attempt, Began, Inbox, Run, State
from heartbeat.storage import backlog
from heartbeat.timeline.events import Update
from heartbeat.translation import Text, translate
from heartbeat.upsert import upsert

logger = logging.getLogger(__name__)

RUNS_PER_PASS, MAX_RUNS = 200, 2000
# After this long `evaluate_due` starts only passes that are full, since its `now` grows stale. The next call goes on.
MAX_SECONDS = 2.0


@dataclass(frozen=True)
class Times:
    """Ingest has been listening from `since` to `until`, so only silence between those counts against a job."""

    since: float
    until: float
    now: float


@dataclass
class RunEvaluation:
    """One run, during one pass."""

    stored: RuleState
    run: Run
    engine: RuleEngine
    has_backlog: bool  # more batches wait than this pass has taken
    updates: dict[int, list[Update]]  # by attempt
    alerts: dict[str, Alert]  # the open ones, by rule
    attempts: list[Attempt | None] = field(default_factory=list)  # to evaluate, in order; None before the first
    continued_at: float = -math.inf  # when a resubmitted job that continues this run last started
    ping_waited_at: float = -math.inf  # until then ingest was too busy to hear this run
    goal: Goal | None = None


def evaluate_due(now: float) -> int:
    """Evaluate every run that has new heartbeats or is due, and return how many. Several calls may run at once."""
    began, times = time.monotonic(), Times(*pulse.listening(now), now)
    due = RuleState.objects.filter(due__lte=times.until).order_by("due").values_list("pk", flat=True)[:MAX_RUNS]
    changed = Recheck.objects.values_list("run", flat=True)[:MAX_RUNS]
    waiting = list(dict.fromkeys([*due, *changed]))
    evaluated: set[int] = set()
    tried: set[int] = set()  # the backlogs' first rows
    # Each pass chooses its backlogs afresh, so that a new heartbeat never waits for all of a flood.
    while (backlogs := feed.next_backlogs(RUNS_PER_PASS, tried)) or waiting:
        # A busy run always has a backlog. What arrived after this call began is left to the next.
        if tried and not waiting and all(one.received > now for one in backlogs):
            break
        tried.update(one.first_row for one in backlogs)
        run_ids = list(dict.fromkeys([*waiting[:RUNS_PER_PASS], *(one.run_id for one in backlogs)]))
        unfinished = _run_pass_safely(run_ids, times)
        evaluated.update(unfinished)
        waiting = [*waiting[RUNS_PER_PASS:], *(run_id for run_id in unfinished if unfinished[run_id])]
        is_amid_many = len(run_ids) >= RUNS_PER_PASS and len(evaluated) < MAX_RUNS
        if time.monotonic() - began > MAX_SECONDS and not is_amid_many:
            break
    return len(evaluated)


@transaction.atomic
def run_pass(run_ids: list[int], times: Times) -> dict[int, bool]:
    """Process these runs in one transaction, with a number of queries that does not depend on how many they are.

    Skips the runs that another worker holds. For each of the rest, returns whether it needs another pass at once.
    """
    undecided = _undecided(run_ids, times.now)
    states = list(
        RuleState.objects.select_for_update(skip_locked=True).filter(pk__in=run_ids).exclude(pk__in=undecided)
    )
    # If the clock has stepped back since `times` was read, the stored times have moved with it.
    if not states or pulse.listening(times.now)[1] < times.until:
        return {}
    run_ids = [state.pk for state in states]
    Recheck.objects.filter(run__in=run_ids).delete()

    batches = feed.take(run_ids)
    updates = feed.advance_timelines(batches)
    with _logging_faults("the summaries"):
        summary.summarise(updates)
    with _logging_faults("goodput"):
        goodput.account(updates)
    evaluations = _load(states, updates, times.until)
    _evaluate(evaluations, times)
    for one in evaluations:
        record_alerts(one.run, one.engine, one.alerts, times.now)  # this also queues each alert's notifications
    routing.queue_notices(batches)

    # This comes last, since changing a run's state takes the lock that ingest needs.
    unfinished = {one.run.pk: _finish(one, times) for one in evaluations}
    schedule.request(_to_diagnose(evaluations, updates), times.now)
    upsert(RuleState, ["run_id", "memory", "due"], [(state.pk, state.memory, state.due) for state in states])
    return unfinished


def _to_diagnose(evaluations: list[RunEvaluation], updates: list[Update]) -> set[int]:
    """The attempts that have new trouble. A queue of its own diagnoses them, so that this pass does not wait."""
    troubled = {
        update.batch.attempt_id
        for update in updates
        if END in update.kinds and any(beat.status in BAD_ENDS for beat in update.batch.beats if beat.msg_type == END)
    }
    for one in evaluations:
        troubled |= {attempt.pk for attempt in one.attempts if attempt and attempt.status in BAD_ENDS}
        types = {name: alert.type for name, alert in one.alerts.items()}
        troubled |= {change.attempt_id for change in one.engine.changes if types.get(change.rule) in DIAGNOSED_TYPES}
    return troubled - {0}


def _undecided(run_ids: list[int], now: float) -> QuerySet[Run]:
    """The runs that wait, because a newcomer may yet turn out not to be their restart.

    One newcomer after another, as in a quick crash loop, keeps a run's heartbeats waiting no longer than one can.
    """
    overdue = Inbox.objects.filter(run=OuterRef("pk"), evaluated=False, received__lte=now - EVALUATOR_SECONDS)
    return Run.objects.filter(~Exists(overdue), pk__in=run_ids, attempt__provisional_until__gt=now)


def _run_pass_safely(run_ids: list[int], times: Times) -> dict[int, bool]:
    """If a pass fails, try each half of its runs, so that one bad run does not hold back the others."""
    try:
        new = Run.objects.filter(pk__in=run_ids, rule_state=None).order_by("pk").values_list("pk", flat=True)
        RuleState.objects.bulk_create([RuleState(run_id=run_id) for run_id in new], ignore_conflicts=True)
        return run_pass(run_ids, times)
    except (InterfaceError, OperationalError):
        raise
    except Exception:
        if len(run_ids) == 1:
            logger.exception("The rules of run %s could not be evaluated", run_ids[0])
            return {}
    half = len(run_ids) // 2
    return _run_pass_safely(run_ids[:half], times) | _run_pass_safely(run_ids[half:], times)


@contextmanager
def _logging_faults(what: str) -> Iterator[None]:
    """Roll back and log a step that fails, so that it does not cost an alert."""
    try:
        with transaction.atomic():
            yield
    except (InterfaceError, OperationalError):
        raise  # the pass is tried again, so that this step misses nothing
    except Exception:
        logger.exception("Could not update %s", what)


@receiver([signals.run_deleting, signals.run_correcting])
def _lock_rule_state(run: Run, **_: object) -> None:
    """Keep passes off a run while it is deleted, or its attempts are corrected."""
    RuleState.objects.select_for_update().get_or_create(run=run)


def _load(states: list[RuleState], updates: list[Update], until: float) -> list[RunEvaluation]:
    run_ids = [state.pk for state in states]
    # The runs are read after the batches were taken, and before the backlog is. So they reflect no heartbeat that is
    # neither taken nor known to be waiting.
    found = Run.objects.filter(pk__in=run_ids).select_related("attempt", "summary")
    found = found.defer("config", "labels", "attempt__config", "attempt__labels")
    runs = {run.pk: run for run in found}
    resubmitted = Run.objects.filter(continues__in=run_ids).values_list("continues").annotate(Max("attempt__started"))
    continued_at = dict(resubmitted)
    backlogs, waited = backlog.runs_with_rows(run_ids), waiting_pings.last_waited(run_ids, until)
    by_run: dict[int, dict[int, list[Update]]] = defaultdict(dict)
    for update in updates:
        batch, current = update.batch, runs[update.batch.run_id].attempt
        # Backfill matters only to the run's current attempt, and only if that has been heard live.
        if not batch.backfill or (current and current.pk == batch.attempt_id and not current.is_history):
            by_run[batch.run_id].setdefault(batch.attempt_id, []).append(update)
    alerts, goals = firing_alerts(run_ids), standings.goals_of(runs.values())
    evaluations = []
    for state in states:
        run = runs[state.pk]
        engine = _load_engine(state, run, alerts[run.pk])
        evaluation = RunEvaluation(state, run, engine, run.pk in backlogs, by_run[run.pk], alerts[run.pk])
        evaluation.continued_at = continued_at.get(run.pk) or -math.inf
        evaluation.ping_waited_at = waited.get(run.pk, -math.inf)
        evaluation.goal = goals[run.pk]
        evaluations.append(evaluation)
    _continue_from_earlier_runs(evaluations)
    inherit_limits((one.run, one.engine) for one in evaluations)
    wanted = [_attempt_ids(one) for one in evaluations]
    attempts = {run.attempt.pk: run.attempt for run in runs.values() if run.attempt}
    if earlier := {pk for ids in wanted for pk in ids} - attempts.keys():
        attempts |= Attempt.objects.defer("config", "labels").in_bulk(earlier)
    for one, ids in zip(evaluations, wanted, strict=True):
        one.attempts = [attempts[pk] for pk in ids if pk in attempts] or [None]
    return evaluations


def _continue_from_earlier_runs(evaluations: list[RunEvaluation]) -> None:
    linked = {
        pk: one.engine for one in evaluations if (pk := one.run.continues_id) and pk != one.engine.state.continues
    }
    for run_id, memory in RuleState.objects.filter(pk__in=linked).values_list("pk", "memory") if linked else ():
        linked[run_id].continue_from(run_id, RuleEngine(bytes(memory)))


def _load_engine(state: RuleState, run: Run, alerts: dict[str, Alert]) -> RuleEngine:
    engine = RuleEngine(bytes(state.memory))
    if engine.unreadable:
        _recover(engine, run.attempt)
    engine.adopt((name, alert.attempt_id or 0, alert.cause) for name, alert in alerts.items())
    return engine


def _recover(engine: RuleEngine, attempt: Attempt | None) -> None:
    if attempt and attempt.last_seen is not None:
        last_progress, ranks = attempt.last_progress or attempt.last_seen, roster.ranks_of([attempt.pk])[attempt.pk]
        engine.recover(attempt.pk, attempt.last_seen, last_progress, attempt.step or 0, ranks)


@receiver(signals.attempts_withdrawn)
def _withdraw(run: Run, attempt_ids: Collection[int], moved_to: Run | None, now: float, **_: object) -> None:
    """The alerts of these attempts go with them, and the run's own attempt is watched again."""
    stored = RuleState.objects.filter(run=run).first()
    engine = RuleEngine(bytes(stored.memory) if stored else b"")
    restored = engine.restored(run.attempt_id) if attempt_ids and run.attempt_id else None
    was_judged = engine.state.attempt_id in attempt_ids
    alerts = run.alerts.filter(attempt__in=attempt_ids)
    if was_judged and moved_to:
        alerts.update(run=moved_to)
        _watch_afresh(moved_to, Attempt.objects.get(pk=engine.state.attempt_id), Liveness(), now)
    elif was_judged:
        for alert in alerts.filter(state=Alert.State.FIRING):
            resolve_alert(alert, now, "superseded")
    if restored:
        _reopen_alerts(run, restored, attempt_ids, now)
        RuleState.objects.filter(run=run).update(memory=restored.save(), due=now)
    elif was_judged:
        _watch_afresh(run, run.attempt, engine.state.liveness.carried_over(), now)
    if not moved_to:
        alerts.update(attempt=run.attempt_id)


def _reopen_alerts(run: Run, restored: RuleEngine, withdrawn: Collection[int], now: float) -> None:
    """Open again what fired before the newcomer came, unless its rule has been turned off since."""
    config = config_of(run)
    for name in restored.state.firing:
        last = run.alerts.filter(rule=name).exclude(attempt__in=withdrawn).order_by("pk").last()
        if last and not last.is_firing and name in config and config[name].active:
            reopen_alert(last, now)


def _watch_afresh(run: Run, attempt: Attempt | None, learned: Liveness, now: float) -> None:
    engine = RuleEngine()
    engine.state.liveness = learned
    _recover(engine, attempt)
    RuleState.objects.update_or_create({"memory": engine.save(), "due": now}, run=run)


def _attempt_ids(evaluation: RunEvaluation) -> list[int]:
    """The attempt that the rules saw last, then those that have begun since. An older one's spool changes nothing."""
    known, current = evaluation.engine.state.attempt_id, evaluation.run.attempt_id
    later = [pk for pk in evaluation.updates if pk > known or pk == current != known]
    later.sort(key=lambda pk: (pk == current, pk))
    return [known, *later] if known else later


def _evaluate(evaluations: list[RunEvaluation], times: Times) -> None:
    """Run the rules on each run's first attempt, then on each second one, and so on, so that runs share queries."""
    layers = Layers.of_runs([one.run for one in evaluations])
    said = jobs.statuses((attempt.pk for one in evaluations for attempt in one.attempts if attempt), times.until)
    for index in range(max(len(one.attempts) for one in evaluations)):
        ready = [one for one in evaluations if index < len(one.attempts) and _feed(one, index, layers, said, times)]
        _load_ranks([one.engine for one in ready])
        peers.load_curves((one.run, one.engine) for one in ready)
        for one in ready:
            one.engine.judge()


def _feed(evaluation: RunEvaluation, index: int, layers: Layers, said: dict[int, JobStatus], times: Times) -> bool:
    """Give the rules one attempt's updates. Returns whether they know enough to judge it by the clock."""
    run, attempt, engine = evaluation.run, evaluation.attempts[index], evaluation.engine
    since = max(times.since, evaluation.ping_waited_at)
    context = EvalContext(since=since, now=times.until, expected_by=run.expected_by, goal=evaluation.goal)
    following = next(iter(evaluation.attempts[index + 1 :]), None)
    is_rewound = following is not None and following.began == Began.REWIND
    if attempt:
        context.attempt_id, context.started, context.ended = attempt.pk, attempt.started, attempt.ended or 0.0
        context.stop_asked, context.superseded = attempt.stop_requested, attempt.pk != run.attempt_id
        context.is_rewind, context.first_step = attempt.began == Began.REWIND, attempt.first_step
        context.may_be_evaluator = bool(attempt.evidence)
        if job := said.get(attempt.pk):
            context.job, context.since = job, max(context.since, job.suspended_until)
        if saved := attempt.checkpoint:
            context.checkpoint = saved["step"], saved["time"]
        if not context.superseded and (finish := outlook.finish_time(run, times.now)):
            context.seconds_left = finish - times.now
        context.continued = not run.expected_by and (attempt.last_seen or attempt.started) <= evaluation.continued_at
        # A lost attempt has not ended: its stall stands until it returns or another takes its place. Nor has one whose
        # processes go on after a rewind.
        is_lost = attempt.status == State.LOST and not context.superseded
        context.status = "" if is_lost or is_rewound else attempt.status
    if following:
        context.now, context.expected_by = min(times.until, following.started), None
    engine.enter(context, layers.run_config(run, attempt.rules if attempt else {}))
    for update in evaluation.updates.get(context.attempt_id, ()):
        engine.feed(update)
    if not is_rewound and (following or not evaluation.has_backlog):
        return True
    # What happened after the last batch that was fed is not known yet.
    context.now = min(context.now, context.liveness.last_seen)
    return context.liveness.was_heard and not context.status


def _load_ranks(engines: list[RuleEngine]) -> None:
    """Fill in `context.ranks` where a rule will need it."""
    by_attempt = {engine.context.attempt_id: engine for engine in engines}
    wanted = {pk for pk, engine in by_attempt.items() if engine.wants_ranks()}
    checks = {pk: since for pk, engine in by_attempt.items() if (since := engine.missing_since()) is not None}
    wanted |= roster.with_missing_ranks(checks)
    ranks = roster.ranks_of(wanted)
    for pk in wanted:
        by_attempt[pk].context.ranks = ranks[pk]


def _finish(evaluation: RunEvaluation, times: Times) -> bool:
    """Apply the rules' conclusions to the run, and pack their state. Returns whether another pass is needed at once."""
    run, attempt, engine = evaluation.run, evaluation.run.attempt, evaluation.engine
    lost_senders = 0
    if attempt and attempt.pk == engine.state.attempt_id:
        _request_stops(attempt, engine, evaluation.alerts, times.now)
        # This is the only writer of `stalled`. The filter skips a run that has just ended or restarted.
        before, after = (State.RUNNING, State.STALLED) if engine.stalled else (State.STALLED, State.RUNNING)
        if run.state == before:
            Run.objects.filter(pk=run.pk, attempt=attempt, state=before).update(state=after)
        if attempt.is_open and not evaluation.has_backlog and (unheard := engine.give_up_before()) is not None:
            lost_senders = lifecycle.mark_lost(attempt, times.now, unheard)  # this may end the attempt
    due = times.until if lost_senders else engine.due()
    evaluation.stored.memory, evaluation.stored.due = engine.save(), due if math.isfinite(due) else None
    return lost_senders > 0


def _request_stops(attempt: Attempt, engine: RuleEngine, alerts: dict[str, Alert], now: float) -> None:
    reasons = [(one.rule, one.verdict.summary) for one in engine.changes if one.stop and one.attempt_id == attempt.pk]
    if attempt.stop_requested is None:
        # A rule's `action` may have been set while it already fired.
        stopping = [name for name in engine.state.firing if name in alerts and engine.stops(name)]
        stopping = [name for name in stopping if alerts[name].opened > (attempt.stop_withdrawn or 0)]
        reasons += [(name, Text(alerts[name].summary, alerts[name].summary_zh)) for name in stopping]
    if reasons:
        rule, text = reasons[0]
        lifecycle.request_stop(attempt, translate("{label}: {text}", label=rule, text=text), now)
