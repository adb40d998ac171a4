"""Rules as they are stored for the server, a cluster and a run, and as a job sends them."""

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q
from django.dispatch import receiver

from alerts.models import Recheck, Rule
from alerts.rules.config import CLUSTER, JOB, RUN, SERVER, Config, Layer, Mistake, check, resolve
from heartbeat import limits, signals
from heartbeat.models import Attempt, Cluster, Run, State

WATCHED = (State.EXPECTED, State.RUNNING, State.STALLED)


class BadRules(ValueError):
    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__("\n".join(map(str, mistakes)))
        self.mistakes = mistakes


class Layers:
    """The stored rules that bear on some clusters and runs, from one query."""

    def __init__(self, cluster_ids: Collection[int] = (), run_ids: Collection[int] = ()) -> None:
        self._layers: dict[tuple[int | None, int | None], Layer] = defaultdict(dict)
        rules = Rule.objects.filter(Q(cluster=None, run=None) | Q(cluster__in=cluster_ids) | Q(run__in=run_ids))
        for cluster_id, run_id, name, params in rules.order_by("id").values_list("cluster", "run", "name", "params"):
            self._layers[cluster_id, run_id][name] = params

    def config(self, cluster_id: int | None = None, sent: Layer | None = None, run_id: int | None = None) -> Config:
        """What is set for the run itself beats what its job `sent`: an operator must be able to step in."""
        layers = (
            (SERVER, self._layers[None, None]),
            (CLUSTER, self._layers[cluster_id, None] if cluster_id else {}),
            (JOB, sent or {}),
            (RUN, self._layers[None, run_id] if run_id else {}),
        )
        return _resolved(msgspec.json.encode(layers))


@lru_cache(maxsize=512)
def _resolved(layers: bytes) -> Config:
    return resolve(msgspec.json.decode(layers))


def config_of(run: Run) -> Config:
    return Layers([run.cluster_id], [run.pk]).config(run.cluster_id, run.attempt.rules if run.attempt else {}, run.pk)


def config_below(cluster: Cluster | None, run: Run | None) -> Config:
    """What is in force where this scope sets nothing."""
    if run:
        return Layers([run.cluster_id]).config(run.cluster_id, run.attempt.rules if run.attempt else {})
    return Layers().config() if cluster else resolve(())


@transaction.atomic
def save_rules(rules: object, cluster: Cluster | None = None, run: Run | None = None) -> list[Rule]:
    """Set these rules for one scope, each replacing the scope's rule of that name. Raises BadRules."""
    # A server or a cluster may set a part, such as a plateau's patience, and leave the metric to each run.
    layer, mistakes = check(rules, config_below(cluster, run), complete=run is not None)
    scope: dict[str, Any] = {"cluster": None if run else cluster, "run": run}
    if Rule.objects.filter(**scope).exclude(name__in=layer).count() + len(layer) > limits.RULES:
        mistakes.append(Mistake("rules", f"one scope holds at most {limits.RULES} rules"))
    if mistakes:
        raise BadRules(mistakes)
    saved = [Rule.objects.update_or_create({"params": layer[name]}, name=name, **scope)[0] for name in layer]
    _recheck(cluster, run)
    return saved


@transaction.atomic
def delete_rule(rule: Rule) -> None:
    rule.delete()
    _recheck(rule.cluster, rule.run)


def _recheck(cluster: Cluster | None, run: Run | None) -> None:
    if run:
        run_ids = [run.pk]
    else:
        runs = Run.objects.filter(cluster=cluster) if cluster else Run.objects.all()
        run_ids = list(runs.filter(Q(state__in=WATCHED) | Q(watch__due__isnull=False)).values_list("pk", flat=True))
    Recheck.objects.bulk_create([Recheck(run_id=run_id) for run_id in run_ids], batch_size=500)


@receiver(signals.run_changed)
def _run_changed(run: Run, **_: Any) -> None:
    _recheck(None, run)


@receiver(signals.rules_offered)
def _rules_offered(rules: object, run: Run, attempt: Attempt, **_: Any) -> tuple[Layer, list[Mistake]]:
    usable, mistakes = check(rules, _resolved(msgspec.json.encode([(JOB, attempt.rules)])))
    if mistakes:  # only then is it worth a query: a stored rule may hold the type or the metric
        usable, mistakes = check(
            rules, Layers([run.cluster_id], [run.pk]).config(run.cluster_id, attempt.rules, run.pk)
        )
    return usable, mistakes
