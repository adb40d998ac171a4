"""Which Trainbeat run a mirrored value goes to, and whether it is sent already in another way.

A source is one W&B run, or one run's folder of TensorBoard. The first source of each tracker goes to the job's own
run. A later one, such as a sweep's next trial, gets an extra run. Only the job's own run is watched for a hang or a
crash, since it has all the ranks, and so that one fault makes one alert.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Mapping
from typing import Any

from trainbeat import _settings as settings
from trainbeat import _wrapper as wrapper
from trainbeat._config import jsonable
from trainbeat._current import open_beside, open_run
from trainbeat._mirror.names import Names
from trainbeat._ranks import Placement
from trainbeat._run import Run, open_runs
from trainbeat._scalars import JobSteps, is_training_loss
from trainbeat._signals import start_thread

MAX_OPEN_EXTRA_RUNS = 8  # a sweep need not close its writers, and each open run has a thread
TELL_WRAPPER_EVERY = 1.0  # seconds
LEFT_TO_THE_JOBS_RUN = {rule: {"enabled": False} for rule in ("stall", "crash", "idle_gpu")}
TRAINERS_LOGGERS = ("transformers.integrations", "lightning.pytorch.loggers", "pytorch_lightning.loggers")

_mirrors: weakref.WeakKeyDictionary[Run, Mirror] = weakref.WeakKeyDictionary()


def current() -> Mirror | None:
    """The mirror of the caller's run, if that run mirrors. A forked child has none."""
    run = open_run() or next((run for run in open_runs.copy() if run._injected), None)
    if run is None or run._is_copy or not run._settings.mirror:
        return None
    return _mirrors.get(run) or _mirrors.setdefault(run, Mirror(run))


class Target:
    """One Trainbeat run, as it is filled by at most one source of each tracker."""

    def __init__(self, run: Run | None) -> None:
        self.run = run  # None on a rank that leaves the extra runs to `metrics_rank`
        self.sources: dict[str, str] = {}  # by tracker
        self.finished: set[str] = set()  # the trackers whose source is closed
        self._senders: dict[str, str] = {}  # the tracker that gave each name first
        self._steps = JobSteps()
        self._names = (run and run._mirror_names) or Names()
        if run:
            run._mirror_names = self._names

    def log(self, tracker: str, numbers: Mapping[str, Any], step: int) -> None:
        if (run := self.run) is None:
            return
        if new := [name for name in numbers if name not in self._senders]:
            self._senders.update(dict.fromkeys(new, tracker))
            self._see_new_names(run, new)
        own = self._names.logged
        metrics = {name: value for name, value in numbers.items() if self._senders[name] == tracker and name not in own}
        if not metrics:
            return
        if any(is_training_loss(str(name)) for name in own.copy()):  # the job's own calls say which step it is at
            own_steps = step > (run._progress.step or 0)
        else:
            own_steps = self._steps.counts_something_else(metrics, step)
        self._names.note_mirrored(metrics, step)
        run._record("train_metrics", metrics, step, logged=True, own_steps=own_steps, mirrored=True)

    def describe(self, config: Mapping[str, Any], goal: Mapping[str, str] | None = None) -> None:
        """What the job has given to `init` itself comes first."""
        if run := self.run:
            if config:
                run._describe(config={**jsonable(config), **run._settings.details.get("config", {})})
            run._suggest(goal=goal)

    def _see_new_names(self, run: Run, names: list[str]) -> None:
        if run._is_wrappers_run:
            wrapper.add_mirrored(names)
        # HF's Trainer knows its goal as `eval_loss`, and gives it to the trackers as `eval/loss`.
        goal = run._sender.outbox.details.get("goal") if run._sender else None
        if goal and (renamed := goal["metric"].replace("eval_", "eval/", 1)) in names:
            run._suggest(goal={**goal, "metric": renamed})


class Mirror:
    """The targets of one run of the job. It refers to that run weakly, so that it goes when the run does."""

    def __init__(self, run: Run) -> None:
        self._run: Run = weakref.proxy(run)
        self._targets = [Target(self._run)]
        self._by_source: dict[tuple[str, str], Target] = {}
        self._lock = threading.RLock()
        self._told_wrapper_at = 0.0

    def expect_values(self) -> None:
        """Tell the wrapper that a tracker is in use, so that it leaves the values to that."""
        if self._run._is_wrappers_run:
            wrapper.add_mirrored([])

    def log(self, tracker: str, source: str, numbers: Mapping[str, Any], step: int, label: str) -> Target | None:
        """Gives the target that took the values. `label` tells a person which source an extra run is of."""
        if self._run._has_trainer and _is_from_a_trainers_logger():
            return None  # Trainbeat's own callback sends these
        with self._lock:
            target = self._by_source.get((tracker, source)) or self._add_source(tracker, source, label)
            target.finished.discard(tracker)
            target.log(tracker, numbers, step)
        if time.monotonic() > self._told_wrapper_at + TELL_WRAPPER_EVERY and any(map(is_training_loss, numbers)):
            self._told_wrapper_at = time.monotonic()
            self.expect_values()
        if target is not self._targets[0]:
            self.note_work(step)
        return target

    def note_work(self, count: int) -> None:
        """The job is at work, though its own run gets no value from this call."""
        self._run._note_work(count)

    def describe(
        self, tracker: str, source: str, config: Mapping[str, Any], goal: Mapping[str, str] | None = None
    ) -> None:
        """A later source has no run until its first value, and has to say this again then."""
        first = self._targets[0]
        if target := self._by_source.get((tracker, source)) or (None if tracker in first.sources else first):
            target.describe(config, goal)

    def finish(self, tracker: str, source: str, end: bool = False) -> None:
        """Note that a source is closed. Without `end` its extra run stays until the next opens, as it may reopen."""
        if target := self._by_source.get((tracker, source)):
            target.finished.add(tracker)
            if end and target is not self._targets[0]:
                _end(target)

    def _add_source(self, tracker: str, source: str, label: str) -> Target:
        target = next((target for target in self._targets if tracker not in target.sources), None)
        if target is None:
            extra = [target for target in self._targets[1:] if target.run and target.run._open_sender]
            for place, earlier in enumerate(reversed(extra), 1):
                if place >= MAX_OPEN_EXTRA_RUNS or earlier.finished == set(earlier.sources):
                    _end(earlier)
            target = Target(self._open_extra_run(label) if self._run._settings.sends_metrics else None)
            self._targets.append(target)
        target.sources[tracker] = source
        self._by_source[tracker, source] = target
        return target

    def _open_extra_run(self, label: str) -> Run:
        own = self._run._settings
        resolved = settings.resolve(
            f"{self._run.name}-{len(self._targets) + 1}",
            Placement(0, None, None),
            url=own.url,
            token=own.token,
            cluster=own.identity.get("cluster"),
            experiment=own.details.get("experiment"),
            labels={**own.details.get("labels", {}), "source": label[-100:]},
            rules={**own.details.get("rules", {}), **LEFT_TO_THE_JOBS_RUN},
            console=False,
            mirror=False,
        )
        return open_beside(resolved._replace(devices=False))


def _end(target: Target) -> None:
    """On a thread, since an ending waits for the server. If the source logs again, the run reopens."""
    if target.run and target.run._open_sender:
        start_thread("ending", target.run._presume_over)


def _is_from_a_trainers_logger() -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 16)
    return any(str(frame.f_globals.get("__name__")).startswith(TRAINERS_LOGGERS) for frame, _ in frames)
