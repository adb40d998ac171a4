"""Changes of state: attempts begin and end, and runs are stopped or expected.

Each change is made under a lock on the run's row, the one that ingest takes.
"""

from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import F, Max, QuerySet

from heartbeat import signals
from heartbeat.access import user_operates
from heartbeat.beats import END_STATUSES, NO_STEP, Beat
from heartbeat.models import Attempt, Began, Cluster, Run, Sender, State
from heartbeat.models.runs import Details
from heartbeat.timeline.progress import SIGTERM_SECONDS
from heartbeat.translation import Text


def locked_runs() -> QuerySet[Run]:
    # `no_key` lets other transactions go on inserting rows that refer to the run.
    return Run.objects.select_for_update(of=["self"], no_key=True).defer("config")


def lock_run(cluster: str, name: str, now: float) -> Run:
    """Lock the run of this name, making it if need be."""
    stored_cluster = Cluster.objects.get_or_create(name=cluster)[0]
    return locked_runs().get_or_create(cluster=stored_cluster, name=name, defaults={"created": now})[0]


def claim(run: Run, username: str | None) -> None:
    """Make a user the owner of a run that they are the first to send to, and keep them out of others' runs."""
    if username and not run.owner and not run.attempt_count:
        run.owner = username
        run.save(update_fields=["owner"])
    check_owner(run, username)


def check_owner(run: Run, username: str | None) -> None:
    """Raise PermissionDenied if this user's token may not send to the run."""
    if not username or run.owner == username:
        return
    # An operator may add to a run that no user owns, since they can already stop or delete any run.
    if user_operates(username, run.cluster.name) and not User.objects.filter(username=run.owner).exists():
        return
    whose = f"belongs to {run.owner}" if run.owner else "was begun with another token"
    raise PermissionDenied(f"The run {run.name} {whose}. Give yours another name.")


def begin_attempt(run: Run, first_time: float, now: float, **fields: Any) -> Attempt:
    """Make the run's next attempt. It is `lost` until a live heartbeat opens it."""
    run.attempt_count += 1
    run.save(update_fields=["attempt_count"])
    if before := run.attempt:
        began = Began.RERUN if before.status in (State.FINISHED, State.STOPPED) else Began.RESTART
        fields = {"began": began, "train_metric": before.train_metric} | fields
    return Attempt.objects.create(
        run=run, number=run.attempt_count, started=now, first_time=first_time, status=State.LOST, ended=now, **fields
    )


def rewind(run: Run, before: Attempt, first: Beat, now: float) -> Attempt:
    """Make the attempt in which the processes of `before` go on. Those that have yet to cross over are not lost."""
    kept = [field.name for field in Details._meta.fields] + ["launch", "train_metric", "rules", "provisional_until"]
    if before.status in ("", State.LOST):
        kept += ["stop_requested", "stop_reason", "stop_reason_zh", "stop_withdrawn"]
        before.refresh_from_db(fields=["last_seen"])  # as it was before this heartbeat
        before.status, before.ended = State.STOPPED, before.last_seen or now
        before.save(update_fields=["status", "ended"])
    fields = {name: getattr(before, name) for name in kept} | {"step": None if first.step == NO_STEP else first.step}
    attempt = begin_attempt(run, first.time, now, began=Began.REWIND, **fields)
    if run.attempt_id == before.pk:
        run.attempt = before
        make_current(run, attempt, now)
    return attempt


def make_current(run: Run, attempt: Attempt, now: float) -> None:
    """Make this the attempt that the run's state describes, and end the one before."""
    if run.attempt and run.attempt.is_open:
        # The ranks of the older attempt that have not ended by now never will.
        _give_up(run.attempt.senders.filter(status=""))
        end_if_no_rank_is_open(run, run.attempt, run.attempt.last_seen or now)
    run.attempt = attempt
    run.save(update_fields=["attempt"])
    _copy_status_to_run(run, attempt)


def open_attempt(run: Run, attempt: Attempt) -> None:
    """Open an attempt that is new, was lost, or had ended and has made progress since."""
    if attempt.status != State.LOST:
        attempt.stop_requested, attempt.stop_reason, attempt.stop_reason_zh = None, "", ""
    attempt.status, attempt.ended, attempt.expected_by = "", None, run.expected_by or attempt.expected_by
    attempt.save(update_fields=["status", "ended", "expected_by", "stop_requested", "stop_reason", "stop_reason_zh"])
    run.state, run.expected_by = State.RUNNING, None
    run.save(update_fields=["state", "expected_by"])


def reopen(attempt: Attempt) -> None:
    """Undo the end that a newcomer had put to an attempt. The rules give up again on ranks that are gone."""
    attempt.senders.filter(status=State.LOST, last_seen__isnull=False).update(status="")
    attempt.status, attempt.ended = "", None
    attempt.save(update_fields=["status", "ended"])


def _give_up(senders: QuerySet[Sender]) -> int:
    """End these open senders, which have fallen silent. Returns their number."""
    killed = senders.filter(sigterm_at__gte=F("last_seen") - SIGTERM_SECONDS).update(status=State.TERMINATED)
    return killed + senders.update(status=State.LOST)


def end_if_no_rank_is_open(run: Run, attempt: Attempt, ended: float) -> None:
    open_senders = attempt.senders.filter(status="")
    if open_senders.filter(wrapper=False).exists():
        return
    # A wrapper outlives the job that it watches, so it holds an attempt open only where no rank has been heard.
    if open_senders.exists() and not attempt.senders.filter(wrapper=False).exists():
        return
    attempt.status = _worst_status(attempt)
    attempt.ended = attempt.ended or ended
    attempt.save(update_fields=["status", "ended"])
    _copy_status_to_run(run, attempt)


def _worst_status(attempt: Attempt) -> str:
    statuses = set(attempt.senders.values_list("status", flat=True).distinct())
    worst = next((status for status in END_STATUSES if status in statuses), None)
    if worst is None:
        return State.LOST
    vanished = attempt.senders.filter(status=State.LOST, wrapper=False, last_seen__isnull=False)
    # A rank that dies without an `end`, as when it is killed for memory, is why the launcher ended the others.
    if worst == State.TERMINATED and vanished.exists():
        return State.FAILED
    if worst == State.FINISHED and vanished.exists():
        reached = attempt.senders.filter(status=State.FINISHED).aggregate(step=Max("step"))["step"] or 0
        return State.FAILED if vanished.filter(step__lt=reached).exists() else worst
    return worst


def _copy_status_to_run(run: Run, attempt: Attempt) -> None:
    if run.attempt_id == attempt.pk and attempt.status:
        run.state = State.EXPECTED if run.expected_by else attempt.status
        run.save(update_fields=["state"])


@transaction.atomic
def mark_lost(attempt: Attempt, now: float, heard_before: float) -> int:
    """Give up on the senders not heard since `heard_before`; the attempt ends if no other is open.

    Returns how many that was. A lost sender reopens with its next heartbeat.
    """
    run = locked_runs().get(pk=attempt.run_id)
    attempt.refresh_from_db()
    lost = _give_up(attempt.senders.filter(status="", last_seen__lte=heard_before))
    if lost and attempt.is_open:
        end_if_no_rank_is_open(run, attempt, attempt.last_seen or now)
    return lost


@transaction.atomic
def request_stop(attempt: Attempt, reason: Text, now: float) -> bool:
    """Ask the job to stop, in every reply until the attempt ends. False if it has ended already."""
    run = locked_runs().get(pk=attempt.run_id)
    attempt.refresh_from_db()
    if attempt.status not in ("", State.LOST):
        return False
    if attempt.stop_requested is None:
        attempt.stop_requested, attempt.stop_reason, attempt.stop_reason_zh = now, reason.en, reason.zh
        attempt.save(update_fields=["stop_requested", "stop_reason", "stop_reason_zh"])
        signals.run_changed.send(Run, run=run, now=now)
    return True


@transaction.atomic
def withdraw_stop(attempt: Attempt, by: str, now: float) -> bool:
    """Take back a request to stop. False if there is none. A job that has seen the request stops all the same."""
    run = locked_runs().get(pk=attempt.run_id)
    attempt.refresh_from_db()
    if not attempt.is_stopping:
        return False
    attempt.stop_requested, attempt.stop_reason, attempt.stop_reason_zh, attempt.stop_withdrawn = None, "", "", now
    attempt.save(update_fields=["stop_requested", "stop_reason", "stop_reason_zh", "stop_withdrawn"])
    signals.run_changed.send(Run, run=run, now=now, by=by)
    return True


@transaction.atomic
def close_lost(run_id: int, now: float) -> bool:
    """Record that a lost run will not come back."""
    run = locked_runs().filter(pk=run_id, state=State.LOST).first()
    if run is None or run.attempt is None:
        return False
    run.attempt.senders.filter(status__in=["", State.LOST]).update(status=State.STOPPED)
    end_if_no_rank_is_open(run, run.attempt, now)
    signals.run_changed.send(Run, run=run, now=now)
    return True


@transaction.atomic
def expect(cluster: str, name: str, within: float, now: float, owner: str | None = None) -> Run:
    """Say that a run's next attempt is due to start."""
    run = lock_run(cluster, name, now)
    (check_owner if run.expected_by else claim)(run, owner)
    run.expected_by = now + within
    if not (run.attempt and run.attempt.is_open):
        run.state = State.EXPECTED
    run.save(update_fields=["expected_by", "state"])
    signals.run_changed.send(Run, run=run, now=now)
    return run


@transaction.atomic
def cancel_expected(cluster: str, name: str, now: float, username: str | None = None) -> Run | None:
    run = locked_runs().filter(cluster__name=cluster, name=name, expected_by__isnull=False).first()
    if run is None:
        return None
    check_owner(run, username)
    run.expected_by = None
    if run.state == State.EXPECTED:
        run.state = run.attempt.status if run.attempt else State.STOPPED
    run.save(update_fields=["expected_by", "state"])
    signals.run_changed.send(Run, run=run, now=now)
    return run
