"""absent: an announced run has not started, or a terminated one has not come back."""

from alerts.rules.base import NEVER, Rule, Scene, Spec, Verdict
from alerts.rules.params import Param, Params
from alerts.rules.rhythm import SHORTEST_LIMIT
from alerts.rules.words import Text, span


class Absent(Rule):
    spec = Spec(
        "absent",
        "An expected run has not started, or a terminated one has not come back.",
        (Param("after", "duration", "How long a requeue may take.", 1800.0, least=0),),
    )
    reads = frozenset()
    outlasts_end = True

    firing: bool = False
    announced: bool = False

    def _deadline(self, params: Params, scene: Scene) -> float:
        if scene.expected_by is not None:
            return scene.expected_by
        # Nobody waits for a job that a wrapper ended on our request, or whose return was announced and then cancelled.
        if scene.status == "terminated" and scene.life.ends and scene.stop_asked is None and not self.announced:
            return scene.ended + params["after"]
        return NEVER

    def due(self, params: Params, scene: Scene) -> float:
        if self.firing:
            return NEVER
        deadline = self._deadline(params, scene)
        # It may have started while we were down: give it time to get through.
        return scene.since + SHORTEST_LIMIT if deadline < scene.since else deadline

    def check(self, params: Params, scene: Scene) -> Verdict | None:
        self.announced |= scene.expected_by is not None and bool(scene.status)
        if self.firing:
            self.firing = scene.now >= self._deadline(params, scene)
            return (
                None
                if self.firing
                else Verdict(resolution="ended" if scene.status or not scene.life.begun else "recovered")
            )
        if scene.now < self.due(params, scene):
            return None
        self.firing = True
        if scene.expected_by is not None:
            summary = Text("The run was announced, but has not started in time.", "任务已预告，但未按时启动。")
            return Verdict("not_started", summary, since=scene.expected_by)
        step, waited = scene.life.step, span(params["after"])
        summary = Text(
            f"Terminated at step {step:,}, and not back within {waited.en}.",
            f"在第 {step:,} 步被终止，{waited.zh}内未恢复。",
        )
        return Verdict("not_back", summary, step, since=scene.ended)
