"""no_learning: the training loss has not fallen since the run began.

A loss that is too noisy to show a small fall gets the benefit of the doubt. One that need not fall is not judged.
"""

import math
from collections.abc import Iterator, Set
from statistics import fmean

import msgspec

from alerts.judge.params import ACTION, Param, Params
from alerts.judge.rules.base import EvalContext, Verdict
from alerts.judge.rules.curve import CurveRule, deviation
from alerts.judge.rules.loss_rule import MAX_VALUE
from alerts.judge.rules.witnesses import Witnesses
from heartbeat.beats import Batch, Beat
from heartbeat.losses import ADVERSARIAL, POLICY, is_learning_rate, name_distance
from heartbeat.phrases import format_number
from heartbeat.translation import translate

LATEST_START = 1000  # a run first seen after this step has been resumed, and may rightly be flat
HEAD, TAIL = 8, 16  # this many of the first values are compared with this many of the last
LEARNED, DOUBT = 0.01, 0.04  # a fall by the first share is learning; the noise must rule out one by the second
STANDARD_ERRORS = 3.0
GIVE_UP_FACTOR = 4  # a run that is in doubt for this many times `steps` is judged no further


class NoLearning(CurveRule):
    name = "no_learning"
    help = translate("The loss has not fallen since the run began.")
    parameters = (
        Param("steps", "count", translate("How many steps to wait after the warm-up."), 1500, least=1),
        ACTION,
    )
    muted_by = "divergence"
    inherited = ("settled",)

    settled: bool = False  # it has learned, or is not judged
    head: list[float] = []
    tail: list[float] = []
    since_step: int = 0  # its first step, or the last at which the learning rate rose
    learning_rate: float = 0.0  # the highest so far
    first_eval_loss: float | None = None
    witnesses: Witnesses = msgspec.field(default_factory=Witnesses)

    def see(self, params: Params, batch: Batch, context: EvalContext) -> Iterator[Verdict]:
        if self.settled:
            return
        names: Set[str] = frozenset()
        for beat, value, before in self.curve.points(None, batch, witnesses=self.witnesses):
            if before < 0:
                self.head, self.tail, self.since_step = [], [], beat.step
            if beat.metrics.keys() != names:  # most heartbeats have the names of the one before
                names = beat.metrics.keys()
                is_gan = any(name_distance(name).train == ADVERSARIAL for name in names)
                rate_names = list(filter(is_learning_rate, names))
            is_exempt = (before < 0 and beat.step > LATEST_START) or is_gan or self._is_policy_loss()
            if abs(value) < MAX_VALUE and beat.step >= before:
                self._add(beat, value, rate_names)
            waited = (beat.step - self.since_step) / params["steps"]
            if is_exempt or self._has_learned() or (waited > GIVE_UP_FACTOR and self._is_in_doubt()):
                yield from self._settle(beat.step)
                return
            if waited >= 1 and not self.firing and len(self.tail) == TAIL and not self._is_in_doubt():
                self.firing = True
                summary = translate(
                    "{metric} has not fallen: it began at {first}, and is {value} at step {step:,}.",
                    metric=self.curve.name,
                    first=format_number(fmean(self.head), 4),
                    value=format_number(fmean(self.tail), 4),
                    step=beat.step,
                )
                yield Verdict("no_learning", summary, beat.step)

    def _is_policy_loss(self) -> bool:
        return self.witnesses.has_reward or name_distance(self.curve.name).train >= POLICY

    def _add(self, beat: Beat, value: float, rate_names: list[str]) -> None:
        if len(self.head) == 1 and 0 < self.head[0] < value / 2:  # as when a sum of one loss is divided by the interval
            self.head = [value]
        elif len(self.head) < HEAD:
            self.head.append(value)
        else:
            self.tail = [*self.tail[1 - TAIL :], value]
        for rate in map(beat.metrics.__getitem__, rate_names):
            if rate > self.learning_rate:
                self.learning_rate, self.since_step = rate, beat.step
        if self.first_eval_loss is None and self.witnesses.eval_loss.values:
            self.first_eval_loss = self.witnesses.eval_loss.values[0]

    def _has_learned(self) -> bool:
        evals, first_eval = self.witnesses.eval_loss.values, self.first_eval_loss
        if evals and first_eval is not None and first_eval - evals[-1] > LEARNED * abs(first_eval):
            return True
        if len(self.tail) < TAIL:
            return False
        fall, error = self._fall()
        fell_at_once = self.head[0] - fmean(self.tail) > LEARNED * abs(self.head[0]) + 5 * deviation(self.tail)
        return fell_at_once or fall - error > LEARNED * abs(fmean(self.head))

    def _is_in_doubt(self) -> bool:
        """A loss that never changes at all is a placeholder."""
        if len(self.tail) < TAIL:
            return False
        fall, error = self._fall()
        return len({*self.head, *self.tail}) == 1 or max(0.0, fall) + error > DOUBT * abs(fmean(self.head))

    def _fall(self) -> tuple[float, float]:
        """How far the loss has fallen, and by how much the noise may make that wrong."""
        error = STANDARD_ERRORS * deviation(self.tail) * math.sqrt(1 / HEAD + 1 / TAIL)
        return fmean(self.head) - fmean(self.tail), error

    def _settle(self, step: int) -> Iterator[Verdict]:
        if self.firing:
            yield Verdict(step=step)
        self.settled, self.firing, self.head, self.tail, self.witnesses = True, False, [], [], Witnesses()

    def found_metric(self) -> bool:
        return self.settled or super().found_metric()
