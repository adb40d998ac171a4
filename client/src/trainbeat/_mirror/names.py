"""Who sends a metric that the job gives both to a tracker and to `run.log`. From its first `log`, the job does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainbeat._values import as_step


class Names:
    """The metric names of one run that mirrors."""

    def __init__(self) -> None:
        self.logged: set[str] = set()  # by the job itself
        self._mirrored_steps: dict[str, int] = {}  # the latest step of each name that only the mirror has sent

    def note_mirrored(self, metrics: Mapping[str, Any], step: int) -> None:
        self._mirrored_steps.update(dict.fromkeys(metrics, step))

    def take_over(self, metrics: Mapping[str, Any], step: Any, run_step: int | None) -> tuple[Mapping[str, Any], Any]:
        """Keep the mirror from sending these names again, and leave out those that it has just sent at this step.

        Gives the metrics and the step that the job's own call should send.
        """
        self.logged.update(metrics)
        if not (sent := {name: self._mirrored_steps.pop(name) for name in metrics if name in self._mirrored_steps}):
            return metrics, step
        if step is None and run_step in sent.values():
            step = run_step  # the tracker's call has counted this step already
        at = None if step is None else as_step(step)
        return {name: value for name, value in metrics.items() if name not in sent or sent[name] != at}, step
