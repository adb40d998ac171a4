"""max_duration: the attempt has run for too long."""

from alerts.rules.base import NEVER, Rule, Scene, Spec, Verdict
from alerts.rules.params import ACTION, Param, Params
from alerts.rules.words import Text, span


class MaxDuration(Rule):
    spec = Spec(
        "max_duration",
        "The attempt has run for too long.",
        (Param("after", "duration", "How long it may run.", required=True, least=0), ACTION),
        on_by_default=False,
    )
    reads = frozenset()

    firing: bool = False

    def due(self, params: Params, scene: Scene) -> float:
        return NEVER if self.firing or scene.status or not scene.life.begun else scene.started + params["after"]

    def check(self, params: Params, scene: Scene) -> Verdict | None:
        over = scene.life.begun and not scene.status and scene.now >= scene.started + params["after"]
        if over == self.firing:
            return None
        self.firing = over
        step, allowed = scene.life.step, span(params["after"])
        summary = Text(
            f"Still running after {allowed.en}, at step {step:,}.", f"运行已超过 {allowed.zh}，当前第 {step:,} 步。"
        )
        return Verdict("max_duration", summary, step, since=scene.started) if over else Verdict()
