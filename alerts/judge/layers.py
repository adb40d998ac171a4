"""Reads and saves the rules of the server, a cluster, an experiment or a run, and checks those that a job sends."""

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from itertools import product
from typing import Any

import msgspec
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Q
from django.dispatch import receiver

from alerts.judge.config import CLUSTER, EXPERIMENT, JOB, RUN, SERVER, Config, Layer, Mistake, check, resolve
from alerts.models import Recheck, Rule
from heartbeat import limits, signals
from heartbeat.models import Attempt, Cluster, Run
from heartbeat.models.runs import WATCHED_STATES
from heartbeat.phrases import capitalize
from heartbeat.translation import Text, translate


class BadRules(ValueError):
    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__("\n".join(map(str, mistakes)))
        self.mistakes = mistakes


class Layers:
    """The stored rules of the server and of some clusters, experiments and runs, read in one query."""

    def __init__(
        self, cluster_ids: Collection[int] = (), run_ids: Collection[int] = (), experiments: Collection[str] = ()
    ) -> None:
        # By cluster, run, experiment and owner.
        self._layers: dict[tuple[int | None, int | None, str, str], Layer] = defaultdict(dict)
        wide = (Q(cluster=None, run=None) | Q(cluster__in=cluster_ids)) & Q(experiment__in={"", *experiments})
        rules = Rule.objects.filter(wide | Q(run__in=run_ids)).order_by("id")
        for rule in rules:
            self.with_rule(rule)

    @classmethod
    def of_runs(cls, runs: Collection[Run]) -> "Layers":
        return cls({run.cluster_id for run in runs}, [run.pk for run in runs], {run.experiment for run in runs})

    def with_rule(self, rule: Rule) -> "Layers":
        """Lay this rule in its scope, whether or not it is saved."""
        self._layers[rule.cluster_id, rule.run_id, rule.experiment, rule.owner][rule.name] = rule.params
        return self

    def config(
        self,
        cluster_id: int | None = None,
        sent: Layer | None = None,
        run_id: int | None = None,
        experiment: str = "",
        owner: str = "",
    ) -> Config:
        """Merge the layers. The run's own comes after what its job `sent`, so that an operator can override the job."""
        of_experiment = product(dict.fromkeys([None, cluster_id]), dict.fromkeys(["", owner])) if experiment else ()
        layers = (
            (SERVER, self._layers[None, None, "", ""]),
            (CLUSTER, self._layers[cluster_id, None, "", ""] if cluster_id else {}),
            *((EXPERIMENT, self._layers[where, None, experiment, whose]) for where, whose in of_experiment),
            (JOB, sent or {}),
            (RUN, self._layers[None, run_id, "", ""] if run_id else {}),
        )
        return _resolve_cached(msgspec.json.encode([(origin, layer) for origin, layer in layers if layer]))

    def below_experiment_in(self, cluster_id: int, experiment: str) -> Config:
        """Leave out what the experiment has in this cluster alone."""
        self._layers[cluster_id, None, experiment, ""] = {}
        return self.config(cluster_id, experiment=experiment)

    def run_config(self, run: Run, sent: Layer | None = None, with_own: bool = True) -> Config:
        return self.config(run.cluster_id, sent, run.pk if with_own else None, run.experiment, run.owner)


@lru_cache(maxsize=512)
def _resolve_cached(layers: bytes) -> Config:
    return resolve(msgspec.json.decode(layers))


def config_of(run: Run) -> Config:
    return Layers.of_runs([run]).run_config(run, run.attempt.rules if run.attempt else {})


def config_below(cluster: Cluster | None, run: Run | None, experiment: str = "") -> Config:
    """The rules that apply where this scope sets nothing."""
    if run:
        return Layers.of_runs([run]).run_config(run, run.attempt.rules if run.attempt else {}, with_own=False)
    if experiment and cluster:
        return Layers([cluster.pk], experiments=[experiment]).below_experiment_in(cluster.pk, experiment)
    return Layers().config() if cluster or experiment else resolve(())


def lock_on(name: str, run: Run) -> str:
    """The scope for which an operator has locked the run's rule of this name, or ""."""
    setting = config_of(run).get(name)
    return setting.locked_for if setting else ""


def _locked_reason(name: str, scope: str) -> Text:
    scopes = {
        SERVER: translate("the server"),
        CLUSTER: translate("the cluster"),
        EXPERIMENT: translate("the experiment"),
        RUN: translate("the run"),
    }
    return translate(
        "an operator has locked the rule {name} for {scope}, so only an operator may change it",
        name=name,
        scope=scopes[scope],
    )


def _locked_error(name: str, scope: str) -> PermissionDenied:
    return PermissionDenied(str(capitalize(translate("{clause}.", clause=_locked_reason(name, scope)))))


def _not_own_error(name: str) -> PermissionDenied:
    text = translate("Somebody else has set the rule {name} here, so only an operator may change it.", name=name)
    return PermissionDenied(str(text))


@transaction.atomic
def save_rules(
    rules: object,
    cluster: Cluster | None = None,
    run: Run | None = None,
    by_operator: bool = True,
    experiment: str = "",
    owner: str = "",
) -> list[Rule]:
    """Set these rules for one scope, each replacing the scope's rule of that name.

    An experiment's rules that are not `by_operator` apply only to the runs of their `owner`.
    Raises BadRules for a mistake, and PermissionDenied if anyone but an operator locks a rule or changes a locked one.
    """
    below = config_below(cluster, run, experiment)
    scope: dict[str, Any] = {"cluster": None if run else cluster, "run": run, "experiment": experiment}
    for name in rules if not by_operator and isinstance(rules, dict) else ():
        if locked_for := lock_on(name, run) if run else name in below and below[name].locked_for:
            raise _locked_error(name, locked_for)
        if experiment and Rule.objects.filter(name=name, **scope).exclude(owner=owner).exists():
            raise _not_own_error(name)
    # A server or a cluster may set a part, such as a plateau's patience, and leave the metric to each run.
    layer, mistakes = check(rules, below, complete=run is not None)
    if Rule.objects.filter(**scope).exclude(name__in=layer).count() + len(layer) > limits.RULES:
        mistakes.append(Mistake("rules", translate("one scope holds at most {limit} rules", limit=limits.RULES)))
    for name, params in layer.items():
        if params.get("locked") and not by_operator:
            raise PermissionDenied(str(translate("Only an operator may lock a rule.")))
        if name in below and below[name].locked_for:
            if run or experiment:
                # `resolve` needs the key. An owner gets here only if an operator has unlocked it, and that stays so.
                params.setdefault("locked", by_operator)
        elif not params.get("locked"):
            params.pop("locked", None)  # there is nothing to unlock, and it must not undo a later lock
    if run and (locked := {name: params for name, params in layer.items() if params.get("locked")}):
        # A locked rule ignores what the job has sent, so it must be complete without that.
        mistakes += check(locked, Layers.of_runs([run]).run_config(run, with_own=False))[1]
    if mistakes:
        raise BadRules(mistakes)
    whose = {"owner": owner if experiment and not by_operator else ""}
    saved = [Rule.objects.update_or_create({"params": layer[name], **whose}, name=name, **scope)[0] for name in layer]
    _queue_recheck(cluster, run)
    return saved


@transaction.atomic
def delete_rule(rule: Rule, by_operator: bool = True, owner: str = "") -> None:
    if rule.params.get("locked") and not by_operator:
        raise _locked_error(rule.name, rule.scope)
    if rule.experiment and not by_operator and rule.owner != owner:
        raise _not_own_error(rule.name)
    rule.delete()
    _queue_recheck(rule.cluster, rule.run)


def _queue_recheck(cluster: Cluster | None, run: Run | None) -> None:
    """Have the workers judge the runs in this scope again, without waiting for a heartbeat."""
    watched = Run.objects.filter(Q(state__in=WATCHED_STATES) | Q(rule_state__due__isnull=False))
    watched = watched.filter(cluster=cluster) if cluster else watched
    run_ids = [run.pk] if run else watched.values_list("pk", flat=True)
    Recheck.objects.bulk_create([Recheck(run_id=run_id) for run_id in run_ids], batch_size=500)


@receiver(signals.run_changed)
def _run_changed(run: Run, **_: Any) -> None:
    _queue_recheck(None, run)


@receiver(signals.run_remembering)
def _remember_rules(run: Run, rules: Layer, **_: Any) -> None:
    rules.update(run.rules.values_list("name", "params"))


@receiver(signals.run_restored)
def _restore_rules(run: Run, rules: Layer, **_: Any) -> None:
    restored = [Rule(run=run, name=name, params=params) for name, params in rules.items()]
    Rule.objects.bulk_create(restored, ignore_conflicts=True)


def check_job_rules(rules: object, run: Run, attempt: Attempt) -> tuple[Layer, list[tuple[str, str]]]:
    """Return the usable rules among those that a job sent, and each mistake as a field and its reason in English."""
    usable, mistakes = check(rules, _resolve_cached(msgspec.json.encode([(JOB, attempt.rules)])))
    if not mistakes and usable.items() <= attempt.rules.items():
        return usable, []  # a job may send the same rules with every request, which is not worth a query
    layers = Layers.of_runs([run])
    config, wider = layers.run_config(run, attempt.rules), layers.run_config(run, with_own=False)
    usable, mistakes = check(rules, config)
    for name, params in list(usable.items()):
        if scope := next((one[name].locked_for for one in (config, wider) if name in one and one[name].locked_for), ""):
            mistakes.append(Mistake(f"rules.{name}", _locked_reason(name, scope)))
            del usable[name]
        elif "locked" in params:
            mistakes.append(Mistake(f"rules.{name}.locked", translate("only an operator may lock or unlock a rule")))
            del usable[name]
    return usable, [(field, reason.en) for field, reason in mistakes]
