"""The olympic score of a set of runs: drop the fastest and the slowest, and average the rest."""

from statistics import fmean

import msgspec
from django.db.models import Max, QuerySet

from heartbeat.mlperf import benchmarks
from heartbeat.mlperf import record as records
from heartbeat.mlperf.notes import Note, note
from heartbeat.mlperf.record import Record
from heartbeat.mlperf.report import benchmark_of
from heartbeat.mlperf.targets import has_reached, targets_of
from heartbeat.models import Attempt, MlperfLog, Run

FAILURES = frozenset({"not_converged", "missed_target", "unfinished"})


class Entry(msgspec.Struct):
    run_id: int
    name: str
    attempt: int
    status: str | None
    time_to_train_s: float | None
    counted: bool = False
    reason: Note | None = None  # why it is not counted


class Score(msgspec.Struct):
    benchmark: str | None = None
    score_s: float | None = None
    runs_required: int | None = None
    reason: Note | None = None  # why there is no score, or why it is provisional
    runs: list[Entry] = []


def score(runs: QuerySet[Run]) -> Score:
    """Each run takes part with the last attempt that has MLPerf events."""
    logs = MlperfLog.objects.filter(attempt__run__in=runs.order_by().values("pk"))
    latest = logs.values("attempt__run").annotate(last=Max("pk")).values("last")
    entries, names = [], set()
    for log in MlperfLog.objects.filter(pk__in=latest).select_related("attempt__run").order_by("attempt__run_id"):
        run, attempt, record = log.attempt.run, log.attempt, records.decode(log.record)
        benchmark = benchmark_of(run, attempt, record)
        names |= {benchmark} if benchmark else set()
        reason = _unfitness(run, attempt, record, benchmark)
        entries.append(Entry(run.pk, run.name, attempt.number, record.status, record.launch.seconds, False, reason))
    if not entries:
        return Score(reason=note("no_runs"))
    if len(names) > 1:
        return Score(reason=note("mixed_benchmarks", names=", ".join(sorted(names))), runs=entries)
    return _olympic(next(iter(names), None), entries)


def _unfitness(run: Run, attempt: Attempt, record: Record, benchmark: str | None) -> Note | None:
    if not record.launch.stopped:
        return note("running" if attempt.is_open else "unfinished")
    if not record.succeeded:
        return note("not_converged", status=record.status or "?")
    if has_reached(targets_of(run, attempt, record, benchmark), record) is False:
        return note("missed_target")
    return note("untimed") if record.launch.seconds is None else None


def _olympic(name: str | None, entries: list[Entry]) -> Score:
    rules = benchmarks.find(name)
    result = Score(name, runs_required=rules.runs, runs=entries)
    failures = sum(entry.reason is not None and entry.reason.key in FAILURES for entry in entries)
    if failures > rules.dropped:
        result.reason = note("too_many_failures", count=failures, allowed=rules.dropped)
        return result
    ranked = sorted((entry for entry in entries if not entry.reason), key=lambda entry: entry.time_to_train_s or 0)
    ended = len(ranked) + failures
    if ended > 2 * rules.dropped:
        for place, entry in enumerate(ranked):
            entry.counted = rules.dropped <= place < ended - rules.dropped
            entry.reason = None if entry.counted else note("fastest" if place < rules.dropped else "slowest")
        result.score_s = round(fmean(entry.time_to_train_s or 0 for entry in ranked if entry.counted), 6)
    if ended < rules.runs:
        key = "too_few_runs" if result.score_s is None else "provisional"
        result.reason = note(key, needed=rules.runs, count=ended)
    return result
