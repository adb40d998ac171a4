"""An attempt's quality target, and whether it was reached."""

import math

import msgspec

from heartbeat.mlperf import benchmarks
from heartbeat.mlperf.benchmarks import EVAL, MAX, MIN, Goal
from heartbeat.mlperf.parser import as_number
from heartbeat.mlperf.reader import EVALS
from heartbeat.mlperf.record import Record
from heartbeat.models import Attempt, Run

VALUE_LABEL, MODE_LABEL = "mlperf_target", "mlperf_mode"


class Target(msgspec.Struct):
    metric: str
    value: float
    mode: str | None  # none where nothing says which way is better
    source: str  # "benchmark", "log" or "run"
    strict: bool = False

    def is_met(self, value: float) -> bool:
        if not math.isfinite(value) or value == self.value:
            return value == self.value and not self.strict
        return (value > self.value) == (self.mode == MAX)


def targets_of(run: Run, attempt: Attempt, record: Record, benchmark: str | None) -> list[Target]:
    """Labels beat a `target` rule, which beats the log's `target_accuracy`, which beats the benchmark's own."""
    goals = benchmarks.find(benchmark, record.launch.start).goals
    logged = {name.lower(): name for result in record.results for name in result.values}
    targets = {
        (metric := logged.get(goal.metric.lower(), goal.metric)): Target(
            metric, _in_logged_unit(goal, metric, record), goal.mode, "benchmark", goal.strict
        )
        for goal in goals
    }
    main = next(iter(targets or logged.values()), EVAL)

    def override(metric: str, value: object, mode: object, source: str) -> None:
        before, number = targets.get(metric), as_number(value)
        number = number if number is not None and math.isfinite(number) else before.value if before else None
        direction = str(mode) if mode in (MIN, MAX) else before.mode if before else None
        if number is not None and (not before or (number, direction) != (before.value, before.mode)):
            targets[metric] = Target(metric, number, direction, source)

    override(main, record.target, None, "log")
    for name, rule in attempt.rules.items():
        is_target = rule.get("type", name) == "target" and rule.get("enabled", True)
        if is_target and str(rule.get("metric")).startswith(tuple(EVALS)):
            override(rule["metric"], rule.get("value"), rule.get("mode"), "run")
    override(main, run.labels.get(VALUE_LABEL), run.labels.get(MODE_LABEL), "run")
    return list(targets.values())


def _in_logged_unit(goal: Goal, metric: str, record: Record) -> float:
    """Older logs give BLEU and other shares in percent."""
    is_percent = goal.mode == MAX and any(1 < result.values.get(metric, 0) <= 100 for result in record.results)
    return round(goal.value * 100, 6) if is_percent else goal.value


def has_reached(targets: list[Target], record: Record) -> bool | None:
    """Whether one eval met every target; none if that cannot be told."""
    comparable = [result.values for result in record.results if all(t.metric in result.values for t in targets)]
    if not targets or not comparable or any(target.mode is None for target in targets):
        return None
    return any(all(target.is_met(values[target.metric]) for target in targets) for values in comparable)
