"""Deleting runs, and expiring old points and records."""

import time

from django.db import transaction
from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Sum

from heartbeat import database, lifecycle, limits, samples, signals
from heartbeat.models import (
    Annotation,
    Chunk,
    ConsoleBlock,
    DeletedRun,
    FlightSummary,
    Inbox,
    Receipt,
    Run,
    Sender,
    Stack,
)
from heartbeat.models.runs import WATCHED_STATES, Details
from heartbeat.storage import inbox

ROWS_AT_ONCE = 2000
DELETED_RUN_SECONDS = 86_400
# A visitor that has not been given an attempt within this long leaves what it has sent where it is.
VISITOR_SECONDS = 3600
STACK_SECONDS = 3600  # for this long after an attempt's end, its stacks are still looked through
KEPT_RUN_FIELDS = tuple(field.name for field in Details._meta.fields)
KEPT_ATTEMPT_FIELDS = ("world_size", "rules", "stop_requested", "stop_reason", "stop_reason_zh")


def tidy(now: float) -> None:
    delete_in_steps(Receipt.objects.filter(created__lt=now - limits.RECEIPT_SECONDS))
    delete_in_steps(DeletedRun.objects.filter(deleted__lt=now - DELETED_RUN_SECONDS))
    Inbox.objects.filter(visitor_id__isnull=False, received__lt=now - VISITOR_SECONDS).update(visitor_id=None)
    _delete_unused_stacks(now)
    database.vacuum(Inbox)


def _delete_unused_stacks(now: float) -> None:
    recent = Q(attempt__ended=None) | Q(attempt__ended__gt=now - STACK_SECONDS)
    for model, field in ((Stack, "stack_digest"), (FlightSummary, "flight_digest")):
        users = Sender.objects.filter(attempt=OuterRef("attempt"), **{field: OuterRef("digest")})
        model.objects.filter(recent, ~Exists(users)).delete()


def delete_in_steps(rows: QuerySet) -> None:
    """Delete rows in short transactions, since on SQLite ingest waits for each."""
    while ids := list(rows.values_list("pk", flat=True)[:ROWS_AT_ONCE]):
        rows.model.objects.filter(pk__in=ids).delete()


def unpinned(rows: QuerySet, run_field: str = "run") -> QuerySet:
    """Those of the rows that retention may delete."""
    return rows.filter(~Exists(Annotation.objects.filter(run=OuterRef(run_field), pinned=True)))


def delete_run(run: Run) -> None:
    delete_in_steps(ConsoleBlock.objects.filter(run=run))
    delete_in_steps(samples.of_run(run.pk))
    delete_in_steps(Chunk.objects.filter(metric__run=run))
    with transaction.atomic():
        signals.run_deleting.send(Run, run=run)
        database.claim_chunks(run.pk, wait=True)
        if locked := lifecycle.locked_runs().filter(pk=run.pk).first():
            _remember_if_live(locked, time.time())
        list(run.senders.select_for_update().values_list("pk"))  # a quiet host's request locks only these
        waiting = Inbox.objects.filter(run=run).aggregate(rows=Count("id"), points=Sum("points", default=0))
        Run.objects.filter(pk=run.pk).delete()
        inbox.count_out(**waiting)


def _remember_if_live(run: Run, now: float) -> None:
    """Keep what a live job has said of its run, for ingest to restore when the job is heard again.

    A job sends its owner, config and rules only once, so its new run would otherwise be watched under other rules.
    """
    attempt = run.attempt
    if attempt and attempt.is_open:
        rules: dict[str, object] = {}
        signals.run_remembering.send(Run, run=run, rules=rules)
        kept = {
            "rules": rules,
            "deleted": now,
            "processes": list(attempt.senders.values_list("process", flat=True).distinct()),
            "step": attempt.step or 0,
            "run": {field: getattr(run, field) for field in (*KEPT_RUN_FIELDS, "is_personal", "chosen_goal")},
            "attempt": {field: getattr(attempt, field) for field in KEPT_ATTEMPT_FIELDS},
        }
        DeletedRun.objects.update_or_create(cluster_id=run.cluster_id, name=run.name, defaults=kept)


def expire_runs(before: float) -> None:
    """Delete the runs that ended or were lost before this time, unless they are pinned."""
    over = Run.objects.exclude(state__in=WATCHED_STATES).exclude(annotation__pinned=True)
    old = over.filter(Q(attempt__ended__lt=before) | Q(attempt=None, created__lt=before))
    old = old.exclude(attempts__imported_files__imported__gte=before)  # an imported run is as old as its import
    for run in list(old.defer("config")[:ROWS_AT_ONCE]):
        if old.filter(pk=run.pk).exists():  # it may have come back while earlier ones were being deleted
            delete_run(run)
