"""Goodput of one run, and of many over a period."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from copy import deepcopy
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from django.db.models import F, Q, QuerySet
from django.db.models.expressions import RawSQL
from django.db.models.fields.json import KeyTransform
from msgspec import Meta

from heartbeat import database, feed, prepared
from heartbeat.goodput import causes, store
from heartbeat.goodput.ledger import PARTS, TIME, TRAINING, UNKNOWN, Ledger
from heartbeat.goodput.periods import AttemptFacts, AttemptLedger, Period, periods
from heartbeat.goodput.store import Marks
from heartbeat.mlperf import copies
from heartbeat.mlperf.parser import as_number
from heartbeat.models import Attempt, Inbox, MlperfLog, Run, TimeLedger, TimeMarks
from heartbeat.storage import inbox

GPUS_LABEL = "gpus"
# Where an attempt, and then its run, may say how many GPUs it has. Given a path such as `labels__gpus`, Django
# leaves a traceback in a reference cycle, which keeps all of a report's ledgers in memory until a garbage collection.
GPU_KEYS = [
    KeyTransform(key, f"{owner}{field}")
    for field, key in (("labels", GPUS_LABEL), ("config", "number_of_nodes"), ("config", "accelerators_per_node"))
    for owner in ("", "run__")
]
MAX_GPUS = 10**7
LISTED_RUNS, RUNS_PER_QUERY = 100, 1000
# Heartbeats that the worker has not taken yet are read too, up to about this much for a report.
WAITING_ROWS, WAITING_POINTS = 8192, 400_000


class Loss(msgspec.Struct):
    cause: Annotated[str, Meta(description="As in a diagnosis")]
    failures: Annotated[int, Meta(description="The attempts that had it, and cost time in the period")]
    seconds: float
    gpu_hours: float | None


class Split(msgspec.Struct, kw_only=True):
    wall_s: Annotated[float, Meta(description="The sum of `seconds`")]
    seconds: Annotated[dict[str, float], Meta(description=f"By part: {', '.join(PARTS)}")]
    productive_share: Annotated[float | None, Meta(description="Training's share of the whole, from 0 to 1")]
    shares: Annotated[dict[str, float], Meta(description="Each part's share of the whole, from 0 to 1")]
    gpu_hours: dict[str, float] | None
    gpu_hours_lost: Annotated[float | None, Meta(description="All but training and unknown")]
    lost_by_cause: Annotated[list[Loss], Meta(description="The time that failures cost, the costliest cause first")]


class RunGoodput(Split, kw_only=True):
    run_id: int
    name: str
    cluster: str
    gpus: int | None  # of its latest attempt
    gpus_from: Annotated[str | None, Meta(description="label, devices, log or ranks")]


class TotalGoodput(Split, kw_only=True):
    run_count: int
    runs_without_gpus: Annotated[int, Meta(description="Each is one GPU in the shares, and is not in `gpu_hours`")]
    runs: Annotated[list[RunGoodput], Meta(description=f"The {LISTED_RUNS} that lost most")]


class _Charge(NamedTuple):
    cause: str
    attempt_id: int
    seconds: float
    gpus: int  # 0 if unknown


class _Tally(NamedTuple):
    """One run's figures, before they are rounded and named."""

    run_id: int
    seconds: Marks
    gpu_seconds: Marks
    gpus: int | None
    gpus_from: str | None
    charges: list[_Charge]

    @property
    def weighted(self) -> Marks:
        """Its weight among other runs. One whose GPUs are unknown has a single rank, and so counts as one GPU."""
        return self.gpu_seconds if self.gpus else self.seconds

    def loss(self) -> tuple[float, float]:
        seconds, weighted = self.seconds.tolist(), self.weighted.tolist()
        lost = sum(weighted) - weighted[TRAINING] - weighted[UNKNOWN]
        return round(lost / 3600, 6), round(sum(seconds) - seconds[TRAINING], 3)

    def described(self, name: str, cluster: str) -> RunGoodput:
        split = _split(self.seconds, self.gpu_seconds if self.gpus else None, self.seconds, self.charges)
        return RunGoodput(
            **split, run_id=self.run_id, name=name, cluster=cluster, gpus=self.gpus, gpus_from=self.gpus_from
        )


def for_run(run: Run, now: float) -> RunGoodput:
    repeated = copies.find(MlperfLog.objects.filter(attempt__run=run))
    return _tallies([run.pk], repeated, -math.inf, math.inf, now)[0].described(run.name, run.cluster.name)


def for_runs(runs: QuerySet[Run], since: float, until: float, now: float, listed: int = LISTED_RUNS) -> TotalGoodput:
    """Wall-clock seconds add up over the runs, and the shares weigh each by its GPUs.

    `listed` says how many of the runs that lost most are described one by one.
    """
    recent = TimeLedger.objects.filter(last__gte=since).values("attempt__run_id")
    waiting = Inbox.objects.filter(evaluated=False).values("run_id")
    chosen = runs.filter(Q(pk__in=recent) | Q(attempt__status="") | Q(pk__in=waiting)).order_by("pk")
    ids, found = list(chosen.values_list("pk", flat=True)), []
    repeated = copies.find(MlperfLog.objects.filter(attempt__run__in=chosen.order_by().values("pk")))
    for start in range(0, len(ids), RUNS_PER_QUERY):
        part = ids[start : start + RUNS_PER_QUERY]
        tallies = _tallies(part, repeated, since, until, now, share=len(part) / len(ids))
        found += [tally for tally in tallies if max(tally.seconds.tolist()) > 0.0005]
    each = np.array([(tally.seconds, tally.gpu_seconds, tally.weighted) for tally in found])
    seconds, gpu_seconds, weighted = each.reshape(-1, 3, len(PARTS)).sum(axis=0)
    split = _split(
        seconds, gpu_seconds if gpu_seconds.any() else None, weighted, [one for tally in found for one in tally.charges]
    )
    worst = heapq.nlargest(listed, found, key=_Tally.loss)
    named = Run.objects.filter(pk__in=[tally.run_id for tally in worst]).values_list("pk", "name", "cluster__name")
    names = {run_id: (name, cluster) for run_id, name, cluster in named}
    described = [tally.described(*names[tally.run_id]) for tally in worst if tally.run_id in names]
    without_gpus = sum(tally.gpus is None for tally in found)
    return TotalGoodput(**split, run_count=len(found), runs_without_gpus=without_gpus, runs=described)


def _listed(ids: Iterable[int]) -> RawSQL:
    """For `__in`. As parameters, a thousand ids take the ORM longer than the query takes the database."""
    return RawSQL(", ".join(f"{pk:d}" for pk in ids), [])


def _lineages(run_ids: list[int]) -> dict[int, list[int]]:
    """For each run, its id and those of the earlier submissions that it continues."""
    continues: dict[int, int] = {}
    wanted = set(run_ids)
    later = Run.objects.filter(continues__isnull=False).values_list("pk", "continues")
    while wanted and (links := dict(later.filter(pk__in=_listed(wanted)))):
        continues |= links
        wanted = set(links.values()) - continues.keys()
    lineages = {run_id: [run_id] for run_id in run_ids}
    for lineage in lineages.values():
        while (earlier := continues.get(lineage[-1])) and earlier not in lineage:
            lineage.append(earlier)
    return lineages


def _tallies(
    asked: list[int], left_out: Container[int], since: float, until: float, now: float, share: float = 1
) -> list[_Tally]:
    """A tally for each run, from its attempts and those that it continues, but for the attempts left out.

    These runs are a `share` of the report's, and so get that share of the waiting heartbeats that it may read.
    """
    lineages = _lineages(asked)
    run_ids = list({run_id for lineage in lineages.values() for run_id in lineage})
    entries = defaultdict(list)
    with database.snapshot():
        diagnosed = Attempt.objects.annotate(cause=F("diagnosis__cause"), diagnosed_step=F("diagnosis__step"))
        rows = list(diagnosed.filter(run_id__in=_listed(run_ids)).values_list(*AttemptFacts._fields, *GPU_KEYS))
        attempts = [AttemptFacts(*row[: -len(GPU_KEYS)]) for row in rows]
        said = {row[0]: row[-len(GPU_KEYS) :] for row in rows}
        continued = set(Run.objects.filter(continues__in=_listed(run_ids)).values_list("continues", flat=True))
        ledgers = _ledgers(run_ids, list(said), share)
        attempts = [attempt for attempt in attempts if attempt.id in ledgers and attempt.id not in left_out]
        counts = Counter(attempt.run_id for attempt in attempts)
        alone = {pk for pk in asked if counts[pk] == 1 and len(lineages[pk]) == 1 and pk not in continued}
        wanted = [one.id for one in attempts if one.run_id not in alone or _is_cut(ledgers[one.id], since, until)]
        marks = dict(prepared.by_key(TimeMarks, "attempt_id, data", wanted))
    for attempt in attempts:
        entry = AttemptLedger(attempt, ledgers[attempt.id], marks.get(attempt.id), attempt.run_id in continued)
        entries[attempt.run_id].append(entry)
    # Reading a ledger changes it, so each run that continues another gets a copy.
    earlier = {pk: deepcopy([entries[other] for other in others]) for pk, (_, *others) in lineages.items() if others}
    tallies = []
    for run_id in asked:
        gpus = {one.attempt.number: count for one in entries[run_id] if (count := _gpus(one, said[one.attempt.id]))}
        own_periods = list(periods(list(chain(entries[run_id], *earlier.get(run_id, ()))), now))
        tallies.append(_tally(run_id, own_periods, gpus, since, until))
    return tallies


def _ledgers(run_ids: list[int], attempt_ids: list[int], share: float) -> dict[int, Ledger]:
    states = prepared.by_key(TimeLedger, "attempt_id, state", attempt_ids)
    ledgers = {attempt_id: store.decode(state) for attempt_id, state in states}
    waiting = prepared.select(
        Inbox, "id, points", limit=math.ceil(share * WAITING_ROWS), run_id=run_ids, evaluated=False
    )
    first = inbox.within(waiting, math.ceil(share * WAITING_POINTS))
    return store.advance(ledgers, feed.advance_timelines(list(inbox.load(first, read_only=True)), save=False))


def _is_cut(ledger: Ledger, since: float, until: float) -> bool:
    """Whether either time falls among the marks that the ledger has handed over. If not, its totals are enough."""
    begin, end = (ledger.begin or 0) + ledger.clock_error, ledger.marks[0][TIME] + ledger.clock_error
    return begin <= since <= end or begin <= until <= end


def _tally(run_id: int, found: list[Period], counts: dict[int, tuple[int, str]], since: float, until: float) -> _Tally:
    """`counts` has the GPUs of each attempt that has told, by its number."""
    gpus, source = counts[max(counts)] if counts else (None, None)

    def gpus_in(period: Period) -> int:
        """An attempt that died before it could tell is taken to have had as many as the latest."""
        return counts.get(period.entry.attempt.number, (gpus or 0,))[0]

    seconds = gpu_seconds = np.zeros(len(PARTS))
    for period in found:
        if period.entry.attempt.run_id == run_id:
            spent = period.between(since, until)
            seconds = seconds + spent
            gpu_seconds = gpu_seconds + spent * gpus_in(period)
    charges = [
        _Charge(causes.cause_of(failed), failed.id, lost, gpus_in(period))
        for failed, period, lost in causes.charges(found, since, until)
        if period.entry.attempt.run_id == run_id and lost > 0.0005
    ]
    return _Tally(run_id, seconds, gpu_seconds, gpus, source, charges)


def _gpus(entry: AttemptLedger, said: tuple[Any, ...]) -> tuple[int, str] | None:
    """`said` has the values of GPU_KEYS."""
    label, nodes, per_node = [of_run if own is None else own for own, of_run in zip(said[::2], said[1::2], strict=True)]
    if label is not None and (labelled := _count(label)):
        return labelled, "label"
    seen, ranks = entry.ledger.gpus, entry.attempt.world_size
    if seen >= ranks:
        return seen, "devices"
    if nodes is not None and (logged := _count(nodes) * _count(per_node)):
        return logged, "log"
    return (ranks, "ranks") if ranks > 1 else None


def _count(value: object) -> int:
    number = as_number(value)
    return int(number) if number is not None and 1 <= number <= MAX_GPUS else 0


def _split(seconds: Marks, gpu_seconds: Marks | None, weighted: Marks, charges: list[_Charge]) -> dict[str, Any]:
    """The fields of a Split. All shares come from `weighted`, so that they agree."""
    parts = _named(seconds, 3)
    hours = None if gpu_seconds is None else _named(gpu_seconds / 3600, 6)
    return {
        "wall_s": round(sum(parts.values()), 3),
        "seconds": parts,
        "productive_share": _share(weighted),
        "shares": _named(weighted / (weighted.sum() or 1), 6),
        "gpu_hours": hours,
        "gpu_hours_lost": hours and round(sum(hours.values()) - hours["training"] - hours["unknown"], 6),
        "lost_by_cause": _losses(charges),
    }


def _losses(charges: list[_Charge]) -> list[Loss]:
    """A run whose GPUs are unknown weighs as one GPU in the order, as it does in the shares."""
    by_cause = defaultdict(list)
    for charge in charges:
        by_cause[charge.cause].append(charge)
    ordered = sorted(by_cause.items(), key=lambda pair: -sum(one.seconds * (one.gpus or 1) for one in pair[1]))
    return [
        Loss(
            cause,
            failures=len({one.attempt_id for one in own}),
            seconds=round(sum(one.seconds for one in own), 3),
            gpu_hours=round(sum(one.seconds * one.gpus for one in own) / 3600, 6) or None,
        )
        for cause, own in ordered
    ]


def _named(amounts: Marks, digits: int) -> dict[str, float]:
    return {part: max(0.0, round(amount, digits)) for part, amount in zip(PARTS, amounts.tolist(), strict=True)}


def _share(amounts: Marks) -> float | None:
    whole = float(amounts.sum())
    return round(max(0.0, float(amounts[TRAINING])) / whole, 6) if whole > amounts[UNKNOWN] + 1e-6 else None
