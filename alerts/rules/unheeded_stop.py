"""unheeded_stop: the job was asked to stop, and goes on."""

from alerts.rules.base import Rule, Scene, Spec, Verdict
from alerts.rules.params import Param, Params
from alerts.rules.words import Text, span


class UnheededStop(Rule):
    spec = Spec(
        "unheeded_stop",
        "The job was asked to stop, and goes on.",
        (Param("after", "duration", "How long stopping may take.", 600.0, least=0),),
    )
    reads = frozenset()

    firing: bool = False

    def check(self, params: Params, scene: Scene) -> Verdict | None:
        # Judged by when the job was last heard: one that is dead has not ignored us, and is the stall rule's.
        if self.firing or scene.status or scene.stop_asked is None:
            return None
        if scene.life.seen < scene.stop_asked + params["after"]:
            return None
        self.firing = True
        step, waited = scene.life.step, span(params["after"])
        summary = Text(
            f"Asked to stop over {waited.en} ago, and still running at step {step:,}. Does it call should_stop()?",
            f"请求停止已超过 {waited.zh}，任务仍在运行（第 {step:,} 步）。它是否调用了 should_stop()？",
        )
        return Verdict("unheeded_stop", summary, step, since=scene.stop_asked)
