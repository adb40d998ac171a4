"""The object that a training loop talks to."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Callable

from trainbeat import _samples as text_samples
from trainbeat import _wrapper as wrapper
from trainbeat._endings import SIGTERM_EXPIRY, STATUSES, Ending, ending_of, short_lines, shorten_message
from trainbeat._errors import logger, never_raises, warn
from trainbeat._progress import Beat, Progress, are_scores
from trainbeat._ranks import any_rank
from trainbeat._settings import EXIT_REPLY_TIMEOUT, MAX_EXIT_WAIT, Settings, disabled_settings, plan
from trainbeat._signals import exit_timeout, sigterm
from trainbeat._tasks import Task
from trainbeat._values import PLAIN, as_step, clean_text, parse_duration, snapshot

if TYPE_CHECKING:
    from trainbeat._devices import DeviceStats
    from trainbeat._mirror.names import Names
    from trainbeat._sender import Link, Sender

WORK_NOTE_INTERVAL = 0.2  # seconds
PHASE_WAIT = 0.05  # seconds that entering a phase waits for its ping to leave
SEVERITIES = ("critical", "warning", "info")
MAX_TITLE, MAX_TEXT = 200, 1000  # of an alert, in characters
# The types of heartbeat that `send_heartbeat` takes, each with its keys that hold text rather than a metric.
TEXT_KEYS = {
    "train_metrics": (),
    "init_time": (),
    "stage_time": (),
    "device_stats": ("device",),
    "mlperf": ("line",),
    "ping": (),
    "end": ("status", "message"),
}


open_runs: list[Run] = []  # oldest first; a run stays here until its last heartbeats are sent or spooled
before_ending: list[Callable[[], None]] = []  # each sends what it still holds, when a run that mirrors is about to end


class Run:
    """One process's part in a run. `trainbeat.init` makes it. No method raises."""

    def __init__(self, settings: Settings, is_copy: bool = False, link: Link | None = None) -> None:
        self.name: str = settings.identity.get("run", "")
        self._settings = settings
        self._is_wrapper = bool(settings.identity.get("wrapper"))
        self._progress = Progress(settings.ping_interval, stacks=not self._is_wrapper)
        self._progress.is_waiting = self._is_waiting
        self._progress.on_first_step = self._on_first_step
        self._task = Task(watched=bool(settings.url))
        self._pid = os.getpid()
        self._is_copy = is_copy  # a fork or pickle made it, and it sends nothing
        self._finished = False  # the job, or the end of the process, has ended it
        self._presumed_over = False  # the client has ended it on a guess: see `_presume_over`
        self._stopping = self._asks_to_stop = self._in_with = False
        self._dropped_while_closed = 0
        self._names: tuple[str, ...] = ()  # of the last plain `log`
        self._are_scores = False  # whether those are all an eval's
        self._injected = False  # `trainbeat run --inject` started it, and the job's own `init` may take it over
        self._from_integration = False  # an integration started it, and says when it ends
        self._ended_for_now = False  # an `end` was sent, but more heartbeats reopen the rank: see `_end_for_now`
        self._has_trainer = False  # an integration sends a trainer's metrics to it
        self._mirror_names: Names | None = None  # the mirror sets it
        self._sigterm_at = self._work_noted_at = -math.inf
        self._allowance = text_samples.Allowance()
        # Held from the start of an ending until the run is opened again. A SIGTERM handler that interrupts the ending
        # takes it again and does the work itself, since the process dies before the handler returns.
        self._ending = threading.RLock()
        self._reopening = threading.RLock()
        self._sender: Sender | None = None
        self._open_sender: Sender | None = None  # the sender, until nothing more may be sent
        self._devices: DeviceStats | None = None
        if settings.url:
            self._open(link)

    @property
    def url(self) -> str | None:
        """The run's page. None until the server has answered."""
        return self._sender.run_url if self._sender else None

    @property
    def dropped(self) -> int:
        """How many heartbeats this process had to drop."""
        return self._dropped_while_closed + (self._sender.outbox.dropped if self._sender else 0)

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record a step's metrics. Every rank may call this. Each name is kept from one, `metrics_rank` first."""
        sender = self._open_sender
        if sender is None:
            return self._record("train_metrics", metrics, step, logged=True) if self._sender or self._is_copy else None
        # Plain numbers at an int step, the usual call, skip the conversions in `_record`.
        plain = type(metrics) is dict and PLAIN.issuperset(map(type, values := list(metrics.values())))
        has_step = step is not None
        if plain and not has_step and "step" not in metrics:
            step = self._progress.next_step()
        if not (plain and type(step) is int and not step >> 63):
            return self._record("train_metrics", metrics, step, logged=True)
        self._ended_for_now = False
        names = self._names  # one tuple serves every step, which saves memory and comparisons
        if (given := tuple(metrics)) != names:
            if self._settings.mirror and self._mirror_names and not self._mirror_names.logged.issuperset(given):
                return self._record("train_metrics", metrics, step if has_step else None, logged=True)
            names = self._names = given
            self._are_scores = are_scores(names)
        if self._are_scores and has_step:
            return self._record("train_metrics", metrics, step, logged=True)
        if stages := self._progress.advance(step, names):
            self._send_stages(stages)
        if not self._settings.sends_metrics:
            if not sender.outbox.offers.covers(metrics):
                self._record("train_metrics", metrics, step, logged=True)
        elif metrics:
            try:
                sender.outbox.put_row(step, names, values)
            except OverflowError:  # an int beyond a float's range
                self._record("train_metrics", metrics, step)

    @never_raises
    def log_samples(self, samples: Iterable[str | Mapping[str, Any]], step: int | None = None) -> None:
        """Keep a few texts of this step, or of the latest. A sample is a string, or a dict of strings and numbers."""
        sender = self._open_sender or self._reopen()
        if not (sender and self._settings.sends_metrics and self._settings.samples):
            return
        if (step := (self._progress.step or 0) if step is None else as_step(step)) is None:
            return
        if isinstance(samples, (str, Mapping)):
            samples = [samples]
        elif not isinstance(samples, Iterable):
            return warn(f"samples must be a list, not a {type(samples).__name__}")
        if kept := self._allowance.take(samples, step, time.monotonic()):
            beat = {"msg_type": "samples", "time": time.time(), "step": step, "samples": kept}
            sender.outbox.put(beat, text_samples.size_of(kept) // 25)

    @never_raises
    def checkpoint(self, step: int | None = None) -> None:
        """Say that a checkpoint of this step, or of the latest, is safely written. One rank's call is enough."""
        if (step := (self._progress.step or 0) if step is None else as_step(step)) is not None:
            sender = self._open_sender or self._reopen()
            self._describe(checkpoint={"step": step, "time": time.time()})
            if sender and not self._ended_for_now:
                sender.outbox.put(sender.ping())  # to carry it, since the job may be killed before its next

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time one part of a step. The seconds are sent as `<name>_time`, at the step of the next `log`."""
        began = time.perf_counter()
        yield
        self._add_stage(name, time.perf_counter() - began)

    @contextlib.contextmanager
    def init_stage(self, name: str) -> Iterator[None]:
        """Time one part of start-up. The seconds are sent as `<name>_time`."""
        began = time.perf_counter()
        yield
        self._heartbeat("init_time", {_time_name(name): time.perf_counter() - began})

    @contextlib.contextmanager
    def phase(self, name: str, limit: float | str | None = None) -> Iterator[None]:
        """Declare a pause in the steps, such as an eval or a checkpoint, and how long it may take."""
        phase = self._enter_phase(name, limit)
        try:
            yield
        finally:
            self._leave_phase(phase)

    @never_raises
    def alert(self, title: str, text: str = "", severity: str = "warning") -> None:
        """Raise an alert, which is routed like any other. Repeating it while it is open does nothing."""
        if (level := str(severity).lower()) not in SEVERITIES:
            warn(f"severity must be one of {', '.join(SEVERITIES)}, not {severity!r:.40}; sending a warning")
            level = "warning"
        heading = " ".join(short_lines(clean_text(title)).split())[:MAX_TITLE] or "(no title)"
        fields = {"title": heading, "text": short_lines(clean_text(text)[:20_000])[:MAX_TEXT], "severity": level}
        self._record("alert", {}, None, fields)

    @never_raises
    def should_stop(self, sync: bool = True) -> bool:
        """Whether a rule or a person has asked the job to stop.

        Under `torch.distributed` every rank must call this at the same steps, unless `sync` is False.
        """
        asked = self._stopping or (self._sender is not None and self._sender.stop_asked)
        if not self._asks_to_stop and not self._is_wrapper:
            self._asks_to_stop = True
            self._set_wrapper_flag(wrapper.STOPS_ITSELF)
        # A rank whose client is disabled votes too, or the others would wait for it for ever.
        stop = any_rank(asked) if sync and not self._is_copy else asked
        self._stopping = self._stopping or stop
        return stop

    @never_raises
    def flush(self, timeout: float | None = 10) -> bool:
        """Wait until the server has everything logged so far, and say whether it does."""
        if (sender := self._open_sender) is None:
            unsent = self._sender is not None and not self._is_copy and self._sender.outbox.batches
            return not (unsent or self._dropped_while_closed)
        self._send_remaining_stages(sender, self._progress.step is None)
        return sender.flush(math.inf if timeout is None else timeout)

    @never_raises
    def finish(self, status: str | None = None, message: str = "") -> None:
        """End this process's part. The status is `finished`, or what a stop or a SIGTERM made it, unless given."""
        if status is not None and status not in STATUSES:
            warn(f"status must be one of {', '.join(STATUSES)}, not {status!r:.40}")
            status = None
        error = None if status else sys.exc_info()[1]  # as in `finally: run.finish()`
        if error is not None and (isinstance(error, SystemExit) or ending_of(error).status == "stopped"):
            self._end(ending_of(error))
        elif error is not None:  # the job may yet catch it; if it does not, a second end says so
            self._finished = True
            self._end_for_now(Ending("finished", message), wait=1)
        else:
            self._end(Ending(status or "finished", message), exact=status is not None)

    def __enter__(self) -> Run:
        self._in_with = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(ending_of(error))

    def __reduce__(self) -> tuple[Any, ...]:
        # A run that is pickled along with a model or a dataset arrives as one that does nothing, as after a fork.
        return Run, (disabled_settings(self.name), self._sender is not None or self._is_copy)

    # The rest is for the other modules of this package.

    def _open(self, link: Link | None = None) -> None:
        from trainbeat import _devices, _sender  # late, to keep `import trainbeat` quick
        from trainbeat.monitor.link import link_for

        settings = self._settings
        used = link or link_for(settings, self._progress, self._status)
        if os.name == "posix" and not self._is_wrapper:  # a wrapper reads its job's output itself
            from trainbeat._console.hooks import open_tap

            used.tap = open_tap(settings)
        self._sender = self._open_sender = _sender.Sender(settings, self._progress, earlier=self._sender, link=used)
        if settings.devices:
            self._devices = _devices.DeviceStats(settings, self._report_device, is_covered=lambda: used.is_serving)
        open_runs.append(self)
        self._tell_children()

    def _status(self) -> dict[str, Any]:
        """What a monitor needs to know if it has to speak for this rank."""
        return {
            "heard": self.url is not None,
            "ended": self._ended_for_now,
            "stopping": self._stopping,
            **(self._devices.request if self._devices else {}),
        }

    def _on_first_step(self) -> None:
        self._set_wrapper_flag(f"{wrapper.FIRST_STEP}{self._progress.step}")
        self._tell_children()

    @never_raises
    def _tell_children(self) -> None:
        """Let the processes that this one starts know whether it has the run open, and has trained."""
        from trainbeat import _launch

        if self._is_wrapper:
            return
        if self._open_sender:
            _launch.opened(self._settings.identity, has_trained=self._progress.step is not None)
        else:
            _launch.closed(self._settings.identity)

    def _reopen(self) -> Sender | None:
        """The sender of a run that the job still uses, although the client had taken it to be over."""
        if not self._presumed_over or self._pid != os.getpid():
            return self._open_sender
        with self._reopening:
            successors = [run for run in open_runs if run is not self and is_same_sender(run._settings, self._settings)]
            if self._presumed_over and self._sender and not successors:
                self._sender.wait_until_closed(EXIT_REPLY_TIMEOUT + 1)
                self._presumed_over, self._ending = False, threading.RLock()
                self._open()
        return self._open_sender

    def _drop(self) -> None:
        """Count a heartbeat that came to a closed run, and warn of the first."""
        self._dropped_while_closed += 1
        if self._is_copy:
            reason = "belongs to another process; a child that logs must call trainbeat.init itself"
        else:
            reason = "was ended by a later trainbeat.init of the same name" if self._presumed_over else "has ended"
        if self._dropped_while_closed == 1:  # not through `warn`, whose limit a long sweep would reach
            logger.warning("trainbeat: what is logged to the run %s is dropped, because it %s", self.name, reason)

    def _is_waiting(self) -> bool:
        """Whether a trial inside this run, or another run on its thread, has been at work since this one."""
        own = self._progress
        others = (run._progress for run in open_runs.copy() if run._open_sender and not run._ended_for_now)
        return any(
            other.progress_at > own.progress_at and (own.step is None or other.thread == own.thread) for other in others
        )

    @never_raises
    def _record(
        self,
        msg_type: str,
        metrics: Any,
        step: Any,
        fields: Beat | None = None,
        logged: bool = False,
        own_steps: bool = False,
        mirrored: bool = False,
    ) -> None:
        """Convert and buffer one heartbeat.

        What is `logged` comes from every rank, and so may only be offered. With `own_steps`, the step counts something
        else than the job's steps, such as validation batches.
        """
        sender, progress = self._open_sender or self._reopen(), self._progress
        if sender is None:
            return self._drop() if self._sender or self._is_copy else None
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            warn(f"metrics must be a dict of names and numbers, not a {type(metrics).__name__}")
            return sender.outbox.count_dropped()
        if step is None and "step" in metrics:
            metrics = dict(metrics)
            step = metrics.pop("step")
        if logged and not mirrored and self._settings.mirror and self._mirror_names:
            metrics, step = self._mirror_names.take_over(metrics, step, progress.step)
        if step is None:
            if msg_type == "train_metrics":
                step = progress.next_step()
        elif (type(step) is not int or step >> 63) and (step := as_step(step)) is None:
            return sender.outbox.count_dropped()
        elif logged and are_scores(tuple(metrics)):
            own_steps = own_steps or progress.is_past_training(step)
        self._ended_for_now = False
        if step is not None and not own_steps:
            self._send_stages(progress.advance(step, tuple(metrics)))
        elif msg_type not in ("device_stats", "alert"):
            progress.mark_progress()
        if logged and (texts := {name: one for name, one in metrics.items() if text_samples.is_text(one)}):
            metrics = {name: value for name, value in metrics.items() if name not in texts}
            self.log_samples(text_samples.from_columns(texts), step)
        if msg_type != "ping" and (metrics or fields):
            offers, offer = sender.outbox.offers, logged and not self._settings.sends_metrics
            values, pending = snapshot(metrics, offers.may_want if offer else None)
            if offer:
                values = offers.select(values)
            elif logged and (self._settings.placement.world_size or 1) > 1:  # a pipeline's first stage has no loss
                values = {name: value for name, value in values.items() if value is not None}
            beat = progress.beat(msg_type, **(fields or {}))
            if step is not None:
                beat["step"] = step
            if own_steps:
                beat["own_steps"] = True
            if values:
                beat["metrics"] = values
            if values or fields:
                # The size counts in values. One on a device takes more memory, and so does a long line.
                size = len(values) * (10 if pending else 1) + len(beat.get("line", "")) // 50
                sender.outbox.put(beat, size, pending, offer)

    def _note_work(self, count: int) -> None:
        """Say that the job is at work, by a count that is not its step and whose values go elsewhere."""
        self._progress.mark_progress()
        if (sender := self._open_sender) and time.monotonic() > self._work_noted_at + WORK_NOTE_INTERVAL:
            self._work_noted_at = time.monotonic()
            sender.outbox.put(self._progress.beat("train_metrics", step=count, metrics={}, own_steps=True))

    @never_raises
    def _heartbeat(self, msg_type: str, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if msg_type not in TEXT_KEYS:
            return warn(f"msg_type must be one of {', '.join(TEXT_KEYS)}, not {msg_type!r:.40}")
        fields = {}
        if TEXT_KEYS[msg_type] and isinstance(metrics, Mapping):
            fields = {key: clean_text(metrics[key]) for key in TEXT_KEYS[msg_type] if key in metrics}
            metrics = {key: value for key, value in metrics.items() if key not in fields}
        if msg_type == "end":
            return self.finish(**fields)
        self._record(msg_type, metrics, step, fields)

    @never_raises
    def _add_stage(self, name: str, duration: float) -> None:
        self._progress.add_stage(_time_name(name), duration)

    def _send_stages(self, beat: Beat | None) -> None:
        if beat and self._open_sender and self._settings.sends_metrics:
            self._open_sender.outbox.put(beat, len(beat["metrics"]))
        elif beat:
            self._progress.unsummarized.append(beat)

    @never_raises
    def _enter_phase(self, name: str, limit: float | str | None = None) -> Beat:
        phase: Beat = {"phase": clean_text(name)[:64] or "pause"}
        if limit is not None and (duration := parse_duration(limit)):
            phase["phase_limit"] = duration
        elif limit is not None:
            warn(f"a phase's limit must be seconds, or a string such as 30m, not {limit!r:.40}; it is left out")
        # What follows may hold the GIL for minutes, and the server must know why the pings stopped.
        self._set_phases([*self._progress.phases, phase], PHASE_WAIT)
        return phase

    @never_raises
    def _leave_phase(self, phase: Beat) -> None:
        self._set_phases([other for other in self._progress.phases if other is not phase], 0)

    def _set_phases(self, phases: list[Beat], wait: float) -> None:
        self._progress.phases = phases
        if sender := self._open_sender:
            self._progress.mark_progress()
            sender.link.show_phase(phases[-1] if phases else {})
            sender.outbox.put(sender.ping())
            if not (sender.schedule.is_paced and sender.link.is_serving):
                sender.flush(wait if sender.responsive else 0)

    def _send_remaining_stages(self, sender: Sender, include_current_step: bool) -> None:
        if include_current_step:
            self._send_stages(self._progress.take_stages())
        for beat in self._progress.summary():
            sender.outbox.put(beat)

    @never_raises
    def _describe(self, config: Any = None, **details: Any) -> None:
        """Add to what the server knows about the run."""
        if self._open_sender:
            from trainbeat._config import describe_config

            known = self._open_sender.outbox.details
            if config is not None and self._settings.sends_metrics:
                details.update(describe_config({**known.get("config", {}), **config}, self._settings.token))
            self._open_sender.outbox.details = {**known, **details}

    @never_raises
    def _suggest(self, goal: Any = None, total_steps: Any = None) -> None:
        """Send what a framework knows of the goal and the total steps, unless the job has given its own."""
        if self._settings.sends_metrics:
            found = plan(goal, total_steps if total_steps and 0 < total_steps < 2**62 else None)
            self._describe(**{key: value for key, value in found.items() if key not in self._settings.details})

    def _report_device(self, device: str, metrics: dict[str, float]) -> None:
        if self._ended_for_now or (self._is_wrapper and wrapper.has_flag(wrapper.DEVICES)):
            return
        if (sender := self._open_sender) and metrics:
            sender.outbox.put(self._progress.beat("device_stats", device=device, metrics=metrics), len(metrics))

    @never_raises
    def _on_sigterm(self, fatal: bool) -> None:
        """Note a SIGTERM. One that the job handles is reported now, and the run goes on, since SIGKILL may follow."""
        repeated = time.monotonic() - self._sigterm_at < 1
        self._sigterm_at = time.monotonic()
        if sender := self._open_sender:
            sender.link.show_sigterm()
        if sender and not fatal:
            if not repeated and not self._ended_for_now:
                sender.outbox.put(self._end_beat(self._true_ending(Ending("terminated"))))
                sender.send_ending_first()
            sender.flush(0.5 if sender.responsive else 0)

    def _true_ending(self, ending: Ending) -> Ending:
        """Correct the status after a SIGTERM or a stop, when a job may exit with an error or as if it had finished."""
        if ending.crash:
            return ending
        reason = self._sender.stop_reason if self._sender else None
        stopped = Ending("stopped", f"Asked to stop: {reason}" if reason else "")
        if wrapper.has_flag(wrapper.STOPPING):
            return stopped
        if ending.status == "terminated" or time.monotonic() - self._sigterm_at < SIGTERM_EXPIRY:
            return stopped if self._stopping else Ending("terminated", ending.message or "Received SIGTERM")
        # Another node's wrapper may have heard of the stop first, and ended the ranks that this one was talking to.
        if ending.status == "failed" and wrapper.present() and not self._asks_to_stop and self._stop_is_due():
            return Ending("stopped", stopped.message or "Asked to stop")
        return stopped if self._stopping and ending.status == "finished" else ending

    def _stop_is_due(self) -> bool:
        sender = self._sender
        if sender is None or not sender.responsive or wrapper.has_flag(wrapper.STOPS_ITSELF):
            return False
        sender.outbox.put(sender.ping())
        return sender.flush(0.5) and sender.stop_asked

    @property
    def _is_wrappers_run(self) -> bool:
        """Whether this is the run that a wrapper around the job watches."""
        return self._open_sender is not None and self.name == os.environ.get("TRAINBEAT_RUN")

    def _set_wrapper_flag(self, flag: str) -> None:
        if self._is_wrappers_run:
            wrapper.set_flag(flag)

    def _end_beat(self, ending: Ending) -> Beat:
        message = shorten_message(ending.message)
        beat = self._progress.beat("end", status=ending.status, **({"message": message} if message else {}))
        return beat | self._progress.flight_at_ending(ending.status)

    @never_raises
    def _end(self, ending: Ending, exact: bool = False, max_wait: float = MAX_EXIT_WAIT) -> None:
        if self._begin_ending(ending, exact):
            self._close(max_wait)

    @never_raises
    def _presume_over(self) -> None:
        """End a run that the job seems to have left. If it logs again, or turns out to have failed, the run reopens."""
        ending = self._task.ending or Ending("finished")
        if self._begin_ending(ending, presumed=ending.status == "finished"):
            self._close(MAX_EXIT_WAIT)

    def _begin_ending(self, ending: Ending, exact: bool = False, presumed: bool = False) -> bool:
        """Send the ending without waiting. If this gives True, `_close` must follow."""
        for send_held in before_ending if self._settings.mirror else ():
            send_held()
        if exact or ending.status != "finished":
            self._reopen()
        if self._open_sender and ending.status != "terminated":
            sigterm.report_pending()
        sender = self._open_sender
        if not presumed:
            self._finished, self._presumed_over = True, False
        if sender is None or not self._ending.acquire(blocking=False):  # a SIGTERM is heard on two threads
            return False
        self._send_remaining_stages(sender, True)
        already_sent = self._ended_for_now and not exact and ending.status != "failed"
        end = None if already_sent else self._end_beat(ending if exact else self._true_ending(ending))
        self._end_console(end["status"] if end else ending.status)
        sender.begin_closing(end)
        self._open_sender, self._presumed_over = None, presumed
        self._tell_children()
        if self._devices:  # last, since this takes a lock that a signal handler must not wait for
            self._devices.stop()
        return True

    def _end_console(self, status: str = "finished") -> None:
        if (sender := self._open_sender) and (tap := sender.link.tap):
            tap.end_run(status, is_read_on=sender.link.is_serving)

    def _close(self, max_wait: float) -> None:
        sender = self._sender
        assert sender
        try:
            sender.close(exit_timeout(self._sigterm_at, max_wait))
        finally:
            with contextlib.suppress(ValueError):  # a signal handler has closed it meanwhile
                open_runs.remove(self)
        if sender.outbox.batches:
            wrapper.set_flag(wrapper.GAVE_UP)

    @never_raises
    def _end_for_now(self, ending: Ending, wait: float = EXIT_REPLY_TIMEOUT) -> None:
        """End the rank but keep the process in its attempt, so that a test after a fit reopens it."""
        if (sender := self._open_sender) and not self._ended_for_now:
            sigterm.report_pending()
            self._send_remaining_stages(sender, True)
            sender.outbox.put(self._end_beat(self._true_ending(ending)))
            self._ended_for_now = True  # before the wait, or a Ctrl-C during it would send a second ending
            sender.flush(wait if sender.responsive else 0)
            sender.link.show_status()
            self._stopping = sender.stop_asked = False

    def _after_fork(self) -> None:
        """Disable the run in a forked child, which has copies of the buffer and the locks but none of the threads."""
        self._open_sender, self._is_copy, self._presumed_over = None, True, False


@never_raises
def end_runs(endings: Mapping[Run, Ending], max_wait: float = MAX_EXIT_WAIT) -> None:
    """End runs as the process is about to, all at once, so that it waits no longer for many than for one."""
    begun = [run for run, ending in endings.items() if run._begin_ending(ending)]
    with contextlib.ExitStack() as closing:
        for run in begun:
            closing.callback(run._close, max_wait)
    for run in endings:
        if run._sender and not run._is_copy:  # another thread may be the one that is ending it
            run._sender.wait_until_closed(EXIT_REPLY_TIMEOUT + 1)


def is_same_sender(one: Settings, other: Settings) -> bool:
    keys = ("run", "cluster", "rank")
    return one.url == other.url and all(one.identity.get(key) == other.identity.get(key) for key in keys)


def _time_name(name: str) -> str:
    name = str(name)
    return name if name.endswith("_time") else f"{name}_time"
