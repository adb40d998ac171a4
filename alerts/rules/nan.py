"""nan: the loss is not a number, or the gradients keep overflowing."""

import math
from collections.abc import Iterator
from functools import lru_cache

from alerts.rules.base import CRITICAL, Rule, Scene, Spec, Verdict
from alerts.rules.params import ACTION, Param, Params
from alerts.rules.words import Text, number
from heartbeat.beats import Batch, Beat
from heartbeat.losses import NOT_A_LOSS, is_eval_loss, loss_order, plain

CLEAN = {"loss": 20, "eval": 2, "gradient": 20}  # finite values that end an alert; twice as many after each relapse
OVERFLOWS = 5
OVERFLOWS_AT_START = 25  # a loss scaler starts high on purpose, and halves its way down
MOST_NAMES = 16


@lru_cache(maxsize=16_384)
def role(name: str) -> str:
    if loss_order(name) != NOT_A_LOSS:
        return "loss"
    if is_eval_loss(name):
        return "eval"
    return "gradient" if plain(name).removeprefix("train_").startswith(("grad_norm", "gradient_norm")) else ""


class Nan(Rule):
    spec = Spec(
        "nan",
        "The loss is NaN or infinite; or, as a warning, the gradients keep overflowing.",
        (Param("metric", "metric", "The metric to watch; by default the training and eval loss."), ACTION),
        CRITICAL,
    )

    found: bool = False
    gradient: str = ""  # the norm that is watched
    sound: bool = False  # it has been finite
    overflows: int = 0
    overflow_step: int = -1
    bad: dict[str, tuple[int, int]] = {}  # name: its last step, and the finite values still to come
    cause: str = ""
    relapses: int = 0

    def found_metric(self) -> bool:
        return self.found

    def see(self, params: Params, batch: Batch, scene: Scene) -> Iterator[Verdict]:
        metric = params["metric"]
        for beat in batch.beats:
            metrics = beat.metrics
            if not self.found:
                self._find(metric, metrics)
            if self.gradient in metrics:
                yield from self._gradient(beat, metrics[self.gradient])
            # One sum finds out that there is nothing to look for, which is nearly always so.
            if not math.isfinite(sum(metrics.values())):
                for name, value in metrics.items():
                    if not math.isfinite(value):
                        yield from self._not_finite(metric, name, beat, batch)
            if self.bad:
                yield from self._heal(beat)

    def _find(self, metric: str | None, metrics: dict[str, float]) -> None:
        if metric:
            self.found = metric in metrics
        elif any(map(role, metrics)):
            self.found = any(role(name) in ("loss", "eval") for name in metrics)
            self.gradient = next((name for name in metrics if role(name) == "gradient"), self.gradient)

    def _not_finite(self, metric: str | None, name: str, beat: Beat, batch: Batch) -> Iterator[Verdict]:
        kind = ("loss" if name == metric else "") if metric else role(name)
        if kind == "gradient" and not self.gradient:
            self.gradient = name
            yield from self._gradient(beat, math.nan)
        if kind not in ("loss", "eval"):
            return
        self._mark(name, kind, beat.step)
        if self.cause != "nan":
            self.cause, value = "nan", number(beat.metrics[name])
            summary = Text(f"{name} is {value} at step {beat.step:,}.", f"{name} 在第 {beat.step:,} 步变为 {value}。")
            yield Verdict("nan", summary, beat.step, beat.time, hosts=[batch.host] if batch.host else [])

    def _gradient(self, beat: Beat, norm: float) -> Iterator[Verdict]:
        if beat.step <= self.overflow_step:
            return  # another rank's copy
        if 0 <= norm < math.inf:  # InternLM sends -1 for infinity and -2 for NaN
            self.sound, self.overflows = True, 0
            return
        self.overflows, self.overflow_step = self.overflows + 1, beat.step
        if self.overflows >= (OVERFLOWS if self.sound else OVERFLOWS_AT_START):
            self._mark(self.gradient, "gradient", beat.step)
            if not self.cause:
                self.cause, name = "overflow", self.gradient
                summary = Text(
                    f"{name} has overflowed {self.overflows} times in a row, up to step {beat.step:,}.",
                    f"{name} 已连续溢出 {self.overflows} 次（至第 {beat.step:,} 步）。",
                )
                yield Verdict("overflow", summary, beat.step, beat.time, mild=True)

    def _mark(self, name: str, kind: str, step: int) -> None:
        if name in self.bad or len(self.bad) < MOST_NAMES:
            self.bad[name] = (max(step, self.bad.get(name, (0, 0))[0]), CLEAN[kind] << min(self.relapses, 10))

    def _heal(self, beat: Beat) -> Iterator[Verdict]:
        for name, (step, needed) in list(self.bad.items()):
            if beat.step > step and math.isfinite(beat.metrics.get(name, math.nan)):
                self.bad[name] = (beat.step, needed - 1)
                if needed == 1:
                    del self.bad[name]
        if not self.bad:
            self.cause, self.relapses = "", self.relapses + 1
            yield Verdict(step=beat.step)
