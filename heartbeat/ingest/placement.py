"""Gives each request its run, and its sender a place there. Start reading at `place`.

Senders give a name, and more than one run may go by it: the run of that name, and the runs that were made for other
jobs which used the name at the same time.
"""

from typing import Any

from django.core.exceptions import PermissionDenied

from heartbeat import beats, lifecycle, prepared
from heartbeat.ingest import attempts, corrections, deleted_runs, details, handover, membership, mlperf, roles, visitors
from heartbeat.ingest.parsing import Message
from heartbeat.ingest.roles import Evidence, Incumbent, Newcomer, Role
from heartbeat.models import Attempt, Run, Sender, State, Visitor
from heartbeat.prepared import Columns
from heartbeat.timeline.progress import AFTER_END_SECONDS

# The worker leaves a run alone for this long after the last heartbeat of a job that a newcomer has replaced, in case
# that job is heard again. The client pings every 10 seconds.
HEARD_AGAIN_SECONDS = 12.0
# Likewise after a newcomer has come to a run that has ended, unless it trains before then. It may be an evaluator.
EVALUATOR_SECONDS = 30.0

RUN, ATTEMPT, SENDER = Columns(Run, "r", ["config"]), Columns(Attempt, "a", ["config"]), Columns(Sender, "s")
IN_CLUSTER = "r.cluster_id = (SELECT id FROM heartbeat_cluster WHERE name = %s)"
# All three are locked because Postgres, after waiting for the run, reads afresh only the rows that it locks.
CURRENT_SENDER_SQL = [
    f"""SELECT {RUN.sql}, {ATTEMPT.sql}, {SENDER.sql} FROM heartbeat_run r
    JOIN heartbeat_attempt a ON a.id = r.attempt_id JOIN heartbeat_sender s ON s.attempt_id = a.id
    WHERE {IN_CLUSTER} AND r.{name} = %s AND s.process = %s AND s.rank = %s AND s.wrapper = %s
    {prepared.LOCK}OF r, a, s"""
    for name in ("name", "sent_name")
]
CURRENT_ATTEMPT_SQL = f"""SELECT {RUN.sql}, {ATTEMPT.sql} FROM heartbeat_run r
    JOIN heartbeat_attempt a ON a.id = r.attempt_id WHERE {IN_CLUSTER} AND r.name = %s{prepared.LOCK}OF r, a"""
OTHER_RUNS_SQL = f"SELECT r.id FROM heartbeat_run r WHERE {IN_CLUSTER} AND r.sent_name = %s ORDER BY r.id"

Place = tuple[Run, Sender | Visitor]


def find(message: Message) -> tuple[list[Run], Sender | Visitor | None]:
    """Lock the runs that go by the message's name, and find its sender. A known sender's run comes alone."""
    identity = _identity(message)
    # Nearly every request comes from a known sender of the current attempt, and that takes one statement.
    for sql in CURRENT_SENDER_SQL if message.process else CURRENT_SENDER_SQL[:1]:
        if rows := prepared.execute(sql, [message.cluster, message.run, *identity.values()]):
            sender = _current_sender(list(rows[0]))
            return [sender.run], sender
    runs = lock_runs(message)
    if message.process and runs:
        identity["run_id"] = [run.pk for run in runs]
    elif runs and runs[0].attempt_id:
        identity["attempt_id"] = runs[0].attempt_id
    else:
        return runs, None
    known: Sender | Visitor | None = None
    if rows := prepared.select(Sender, "id", **identity):
        known = Sender.objects.select_related("attempt").defer("attempt__config").get(pk=rows[-1][0])
    elif message.process and (rows := prepared.select(Visitor, "id", **identity)):
        known = Visitor.objects.get(pk=rows[-1][0])
    if isinstance(known, Sender):
        runs = [run for run in runs if run.pk == known.run_id]
    return runs, known


def lock_current_senders(messages: list[Message]) -> list[Sender | None]:
    """For each message, its sender if that is in the current attempt of the named run, and nobody has locked it."""
    each = [[message.cluster, message.run, *_identity(message).values()] for message in messages]
    found = prepared.first_rows(f"{CURRENT_SENDER_SQL[0]} SKIP LOCKED", each)
    return [_current_sender(row) if row else None for row in found]


def _current_sender(row: list[Any]) -> Sender:
    run, attempt, sender = RUN.take(row), ATTEMPT.take(row), SENDER.take(row)
    sender.run, run.attempt, sender.attempt = run, attempt, attempt
    return sender


def _identity(message: Message) -> dict[str, Any]:
    return {"process": message.process, "rank": message.rank, "wrapper": message.wrapper}


def lock_runs(message: Message) -> list[Run]:
    """The run that has the name, if there is one, and then the others that go by it."""
    # Thousands of ranks join within seconds, one at a time under this lock, so these queries avoid the ORM too.
    if rows := prepared.execute(CURRENT_ATTEMPT_SQL, [message.cluster, message.run]):
        row = list(rows[0])
        runs = [RUN.take(row)]
        runs[0].attempt = ATTEMPT.take(row)
    else:
        runs = list(lifecycle.locked_runs().filter(cluster__name=message.cluster, name=message.run))
    if message.process and (others := prepared.execute(OTHER_RUNS_SQL, [message.cluster, message.run])):
        found = lifecycle.locked_runs().filter(pk__in=[pk for [pk] in others]).order_by("pk")
        runs += found.prefetch_related("attempt")
    return runs


def place(runs: list[Run], known: Sender | Visitor | None, message: Message, now: float) -> Place:
    """Decide where the message goes, and correct an earlier decision that it shows to be wrong."""
    if isinstance(known, Sender):
        lifecycle.claim(runs[0], message.user)
        return _place_known(runs[0], known, message, now)
    allowed = runs_for_token(runs, message)
    attempt = attempt_of_peers(allowed, known, message, now)
    if attempt:
        run = next(run for run in runs if run.pk == attempt.run_id)
        lifecycle.claim(run, message.user)
        membership.refuse_lone_end(attempt, message)
        attempt = attempt if message.wrapper else attempts.at_time(attempt, message.beats[0].time)
        return _place_known(run, _join(run, attempt, known, message, now), message, now)
    if not known and not (runs and runs[0].name == message.run):
        named = lifecycle.lock_run(message.cluster, message.run, now)
        if named.attempt_count:  # another request has made it first
            return place(*find(message), message, now)
        return place([named, *runs], None, message, now)
    if not known and (sender := deleted_runs.restore(runs[0], message, now)):
        return sender.attempt.run, sender
    run = next(run for run in runs if run.pk == known.run_id) if known else likeliest_run(allowed, message, now)
    try:
        lifecycle.claim(run, message.user)
    except PermissionDenied:
        if known or not message.launch or message.evaluator:
            raise
        return _begin_job(corrections.make_own_run(run, message.user, now, is_personal=True), None, message, now)
    return _place_newcomer(run, known, message, now)


def runs_for_token(runs: list[Run], message: Message) -> list[Run]:
    """The runs that a new sender may be placed in. A key or a job id can be guessed, so only the token counts here."""
    if not message.user:
        return [run for run in runs if run.name == message.run or not run.is_personal]
    return [run for run in runs if run.owner == message.user] or [run for run in runs if run.name == message.run]


def attempt_of_peers(runs: list[Run], visitor: Visitor | None, message: Message, now: float) -> Attempt | None:
    if not (runs and message.process) or message.evaluator:
        return None
    attempt = attempts.of_launch(runs, message, now)
    if attempt and visitor and not message.wrapper and not (message.launch and message.launch == attempt.launch):
        # Any job that restarts has this rank free for a moment, so a visitor needs more to go by than that.
        return attempt if membership.has_declared_rank(attempt, message) or message.wrapped_by else None
    return attempt


def likeliest_run(runs: list[Run], message: Message, now: float) -> Run:
    """The run that a new launch most likely restarts or evaluates."""
    if len(runs) == 1:
        return runs[0]
    if message.evaluator and message.launch and (parent := attempts.by_key(runs, message.launch)):
        return next(run for run in runs if run.pk == parent.run_id)

    def likeness(run: Run) -> tuple[bool, ...]:
        attempt, said = run.attempt, message.run_fields
        if attempt is None:
            return False, False, not roles.differ(message.owner, run.owner), True
        is_silent = attempt.is_open and now - (attempt.last_seen or 0) >= roles.SILENT_SECONDS
        is_down = is_silent or attempt.status in (State.FAILED, State.TERMINATED, State.LOST)
        return (
            roles.is_restart_of(message.launch, attempt.launch) or roles.is_child_of(message.launch, attempt.launch),
            attempt.job_id == said.get("job_id"),
            not roles.differ(message.owner, attempt.owner),
            attempt.config_hash == said.get("config_hash"),
            is_down and not message.evaluator,
        )

    return max(runs, key=likeness)  # of equals, the first: the one that has the name


def _place_newcomer(run: Run, visitor: Visitor | None, message: Message, now: float) -> Place:
    """Place a sender whose launch has no attempt."""
    if not run.attempt_count and not run.owner and message.owner and not message.evaluator:
        details.update_run(run, {"owner": message.owner})
    if run.attempt is None:
        if not message.evaluator:
            return _begin_job(run, visitor, message, now)
        # Values need an attempt. The job will take this one over, if it is only later to be heard.
        lifecycle.make_current(run, lifecycle.begin_attempt(run, message.beats[0].time, now), now)
    if not visitor and not message.evaluator:
        membership.refuse_lone_end(run.attempt, message)
        if sender := mlperf.join_late_rank(run, message):
            return run, sender
    if not message.process:
        return run, _unnamed_evaluator(run, message, now) or _displaced_unnamed(run, message, now)
    role, visitor, evidence = _judge(run, visitor, message, now)
    if role is Role.VISITOR:
        return run, visitor
    if role is Role.OWN_RUN and not (evidence.trains and _takes_over(run.attempt, visitor, message)):
        return _begin_job(corrections.make_own_run(run, message.owner, now), visitor, message, now)
    return _begin_job(run, visitor, message, now, evidence)


def stays_visitor(run: Run, visitor: Visitor, message: Message, now: float) -> bool:
    """Whether the launch of this visitor is still one, after a message that says nothing of what it does."""
    has_no_attempt = attempt_of_peers([run], visitor, message, now) is None
    return has_no_attempt and _judge(run, visitor, message, now)[0] is Role.VISITOR


def _takes_over(attempt: Attempt | None, visitor: Visitor, message: Message) -> bool:
    said = visitor.details | message.run_fields
    owner, job_id = message.owner or said.get("owner", ""), said.get("job_id", "")
    if attempt is None or not attempt.is_open:
        return False
    return handover.gives_way(attempt, message.launch, owner, job_id, visitor.first_seen)


def _judge(run: Run, visitor: Visitor | None, message: Message, now: float) -> tuple[Role, Visitor, Evidence]:
    """Add the message to what is known of its launch, and decide the launch's role. A new Visitor is not yet saved."""
    assert run.attempt
    visitor = visitor or visitors.make(run, message, now)
    first = visitors.first_of_launch(visitor, message)
    since = first.first_seen
    if message.backfill and message.launch and message.beats[0].time > run.attempt.first_time:
        since = min(since, message.beats[0].time + AFTER_END_SECONDS)  # with room for the two clocks to differ
    old, evidence = _incumbent(run, run.attempt, since), Evidence.load(first.evidence)
    evidence.add(message.beats, message.rank, old)
    first.evidence = evidence.dump()
    if first is not visitor:
        first.save(update_fields=["evidence"])
    owner = message.owner or visitor.details.get("owner", "")
    new = Newcomer(since, evidence, message.launch, owner, message.evaluator)
    return roles.decide(new, old, now), visitor, evidence


def _incumbent(run: Run, attempt: Attempt, since: float) -> Incumbent:
    status, heard = attempt.status, attempt.last_seen or 0.0
    if not status:
        named = {"process <> %s": ""}
        # Once one rank has failed, the others only linger.
        dying = prepared.select(Sender, "status", named, 1, attempt_id=attempt.pk, status=["failed", "terminated"])
        status = dying[0][0] if dying else ""
        if heard > since and membership.first_named(attempt, wrapper=False):
            # A wrapper or a side script may outlive the ranks.
            alive: dict[str, Any] = {"attempt_id": attempt.pk, "wrapper": False, "status": ""}
            if not prepared.select(Sender, "id", named | {"last_seen > %s": since}, 1, **alive):
                heard = since
    owner, progress = attempt.owner or run.owner, min(heard, attempt.last_progress or 0.0)
    return Incumbent(status, attempt.launch, owner, attempt.step or 0, attempt.train_metric, heard, progress)


def _begin_job(
    run: Run, visitor: Visitor | None, message: Message, now: float, evidence: Evidence | None = None
) -> Place:
    """Give the launch the run's next attempt. With `evidence`, that is provisional."""
    before, first_time = run.attempt, message.beats[0].time
    waited = now - visitor.first_seen if visitor else 0.0
    wait_until = _worker_waits_until(before, evidence, message, now) if before and evidence else None
    attempt = attempts.begin(run, message, first_time - waited, now)
    if evidence and not message.backfill:
        attempt.started, attempt.provisional_until = now - waited, wait_until
        is_certain = evidence.trains or (before and roles.is_restart_of(message.launch, before.launch))
        attempt.evidence = {} if is_certain else evidence.dump()
        attempt.save(update_fields=["started", "provisional_until", "evidence"])
    return run, _join(run, attempt, visitor, message, now)


def _worker_waits_until(before: Attempt, evidence: Evidence, message: Message, now: float) -> float | None:
    """How long to keep a new attempt from the worker, so that a correction costs no false alert or card."""
    if not message.is_from_client or roles.is_restart_of(message.launch, before.launch):
        return None
    if before.is_open:
        return (before.last_seen or 0) + HEARD_AGAIN_SECONDS
    may_be_evaluator = before.train_metric and not (evidence.trains or evidence.ending)
    return now + EVALUATOR_SECONDS if may_be_evaluator else None


def _join(run: Run, attempt: Attempt, visitor: Visitor | None, message: Message, now: float) -> Sender:
    if visitor is None or visitor.pk is None:
        return attempts.join(attempt, message)
    corrections.move_lines_of(visitor, attempt)
    visitors.bring_along(visitor, run, message, now)
    return attempts.join(attempt, message, seqs=visitor.seqs)


def _place_known(run: Run, sender: Sender, message: Message, now: float) -> Place:
    """A sender that has an attempt stays there, unless this message shows that some placement was wrong."""
    attempt = sender.attempt
    if not sender.process:
        is_evaluator = message.evaluator or not attempt.is_open
        return run, (is_evaluator and _unnamed_evaluator(run, message, now)) or sender
    if message.backfill or message.is_overtaken(sender.seqs):
        return run, sender
    if attempt.pk != run.attempt_id:
        return _return_to_watch(run, sender, message, now)
    # Thousands of ranks ping while a job starts up, and a ping with no step is no evidence.
    if attempt.evidence and any(beat.step > 0 or beat.msg_type in roles.TELLING_TYPES for beat in message.beats):
        return run, _reconsider(run, sender, message, now) or sender
    return run, sender


def _reconsider(run: Run, sender: Sender, message: Message, now: float) -> Visitor | None:
    """Judge again a launch that was given an attempt before it had trained. If it is an evaluator, take that back."""
    attempt = sender.attempt
    earlier = run.attempts.filter(number__lt=attempt.number)
    before = earlier.exclude(last_seen=None).last() or earlier.last()
    evidence, role = Evidence.load(attempt.evidence), Role.ATTEMPT
    if before:
        old = _incumbent(run, before, attempt.started)
        evidence.add(message.beats, message.rank, old)
        role = roles.decide(Newcomer(now, evidence, attempt.launch, has_attempt=True), old, now)
    attempt.evidence = evidence.dump() if before and not evidence.trains else {}
    if before and (evidence.trains or evidence.ending) and attempt.provisional_until:
        heard_again_by = (before.last_seen or 0) + HEARD_AGAIN_SECONDS
        attempt.provisional_until = heard_again_by if before.status == State.LOST else None
    attempt.save(update_fields=["evidence", "provisional_until"])
    if before is None or role is not Role.VISITOR:
        return None
    corrections.dissolve(run, before, attempt, now)
    return run.visitors.filter(**_identity(message)).last()


def _return_to_watch(run: Run, sender: Sender, message: Message, now: float) -> Place:
    """Handle a live heartbeat from outside the current attempt."""
    attempt, current = sender.attempt, run.attempt
    assert current
    if sender.wrapper and (followed := _attempt_to_follow(run, sender, current, message)):
        sender.attempt, sender.status = followed, ""
        sender.save(update_fields=["attempt", "status"])
    elif attempt.is_history and attempt.number > current.number:
        if not (sender.wrapper and current.is_open):
            lifecycle.make_current(run, attempt, now)  # it sent its backlog first
    elif _is_still_running(run, sender, message, now):
        if handover.step_aside(run, attempt, now):
            return _place_newcomer(run, run.visitors.filter(**_identity(message)).last(), message, now)
        corrections.give_back(run, attempt, now)
        sender.status = ""
        sender.save(update_fields=["status"])
    return run, sender


def _attempt_to_follow(run: Run, wrapper: Sender, current: Attempt, message: Message) -> Attempt | None:
    """A wrapper belongs with its newest ranks, which a launcher may have restarted inside it."""
    if wrapper.status in beats.END_STATUSES:
        return None
    if its_ranks := attempts.of_wrapped_ranks([run], wrapper.process):
        return its_ranks if its_ranks.pk != wrapper.attempt_id else None
    # Its ranks do not name it. It follows a restart unless it is all that was heard of a job that is still running.
    is_alone = not wrapper.attempt.senders.filter(wrapper=False).exists() and not wrapper.attempt.is_history
    is_taken = current.senders.filter(rank=wrapper.rank, wrapper=True).exists()
    is_watcher = wrapper.attempt.is_history and not current.is_open and wrapper.attempt.number > current.number
    return None if is_taken or is_watcher or (is_alone and message.launch) else current


def _is_still_running(run: Run, sender: Sender, message: Message, now: float) -> bool:
    """Whether this message shows that a job which was thought to have been restarted is running after all."""
    attempt = sender.attempt
    successor = run.attempts.filter(number__gt=attempt.number, last_seen__isnull=False).defer("config").first()
    if successor is None or attempts.rewinds_after(run, attempt):
        return False
    if roles.is_restart_of(successor.launch, attempt.launch):
        return False
    endings = {beat.status for beat in message.beats if beat.msg_type == beats.END}
    # A dying process sends its backlog. One whose clock is behind is told from that by going on.
    if message.beats[-1].time < successor.first_time and (endings or now - successor.started < AFTER_END_SECONDS):
        return False
    does_work = not beats.WORK_TYPES.isdisjoint(message.names)
    if sender.status in beats.END_STATUSES and not does_work:
        return False
    if endings and not (message.is_dated or message.launch):
        return False  # it may be a backlog too, sent without its times
    if endings & {"terminated", "stopped"} or attempt.senders.filter(status__in=["failed", "terminated"]).exists():
        return False  # it was on its way out
    if attempt.world_size == 1:
        return True
    # When a job of several ranks is restarted, some of the old ranks may linger, and then fail.
    if sender.wrapper or (endings and not (attempt.launch and successor.launch)):
        return False
    return does_work or not attempt.job_id or attempt.job_id != successor.job_id


def _unnamed_evaluator(run: Run, message: Message, now: float) -> Visitor | None:
    """The visitor for values with no `process`, if they are an evaluator's."""
    attempt = run.attempt
    assert attempt
    if not message.evaluator:
        has_only_values = message.names.keys() - {beats.END} == {beats.TRAIN_METRICS} and not message.rules
        if not has_only_values or message.backfill or not attempt.train_metric:
            return None
        if attempt.is_open and (beats.END in message.names or membership.first_named(attempt, wrapper=False) is None):
            return None
    stored = run.visitors.filter(**_identity(message)).last()
    visitor = stored or visitors.make(run, message, now)
    evidence = Evidence.load(visitor.evidence)
    evidence.add(message.beats, message.rank, _incumbent(run, attempt, now))
    visitor.evidence = evidence.dump()
    if message.evaluator or not evidence.trains:
        return visitor
    if stored:
        visitors.bring_along(stored, run, message, now)
    return None


def _displaced_unnamed(run: Run, message: Message, now: float) -> Sender:
    """The sender of an unnamed job that a named one has replaced, if this is its next step; or else a new one."""
    current, step = run.attempt, message.beats[0].step
    if current and current.number > 1 and not message.backfill and membership.names_its_processes(current):
        earlier = run.senders.filter(attempt__number=current.number - 1, status=State.LOST, **_identity(message))
        sender = earlier.filter(metrics_step__lt=step, last_seen__isnull=False).last()
        is_its_metric = sender and sender.attempt.train_metric in message.names.get(beats.TRAIN_METRICS, ())
        if sender and is_its_metric and current.is_open and not membership.names_its_processes(sender.attempt):
            corrections.give_back(run, sender.attempt, now)
            return sender
    return attempts.join_unnamed(run, message, now)
