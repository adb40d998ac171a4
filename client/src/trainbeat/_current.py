"""The process's open runs: starting one, ending those that it follows, and finding the caller's."""

from __future__ import annotations

import contextvars
import importlib.util
import os
import threading
from collections.abc import Mapping
from typing import Any

from trainbeat import _flight as flight
from trainbeat import _settings as settings
from trainbeat import _wrapper as wrapper
from trainbeat._errors import log_internal_error, never_raises, warn
from trainbeat._lifetime import is_left, watch
from trainbeat._ranks import Placement, find_placement
from trainbeat._run import Run, is_same_sender, open_runs
from trainbeat._tasks import Task

_own_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)  # by thread or coroutine
_unnamed_runs = 0
_was_injected = False
_lock = threading.RLock()


def init(
    run: str | None = None,
    *,
    config: Any = None,
    url: str | None = None,
    token: str | None = None,
    cluster: str | None = None,
    experiment: str | None = None,
    labels: Mapping[str, object] | None = None,
    rules: Mapping[str, Any] | None = None,
    cpu_stats: bool | None = None,
    metrics_rank: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    ping_interval: float | str | None = None,
    evaluator: bool = False,
    console: bool | None = None,
    goal: Mapping[str, str] | str | None = None,
    total_steps: int | None = None,
    samples: bool = True,
    mirror: bool | None = None,
) -> Run:
    """Start a run, or continue the one of that name, and end the one that this thread started before.

    Runs of other threads and coroutines, and runs in a `with`, stay open. An `evaluator` only adds values to the run.
    With `mirror`, the numbers given to `wandb.log` and `SummaryWriter` are sent too, as they are under `--inject`.
    It does not wait for the server. It raises only ImportError, if `cpu_stats` is True and psutil is missing.
    """
    if cpu_stats and not settings.disabled() and not importlib.util.find_spec("psutil"):
        raise ModuleNotFoundError("cpu_stats=True needs psutil: pip install psutil", name="psutil")
    return _open(**locals())


@never_raises
def send_heartbeat(msg_type: str, metrics: Mapping[str, Any] | None = None, step: int | None = None) -> None:
    """Send one heartbeat from this rank, whichever it is, to the caller's run. Starts a run if none is open."""
    run = open_run()
    if run is None and _own_run.get() is None and _usable_runs():
        return warn("send_heartbeat is dropped where several runs are open and none is this thread's; use run.log")
    (run or init())._heartbeat(msg_type, {} if metrics is None else metrics, step)


def open_run() -> Run | None:
    """The caller's run: its own, else the main thread's, else the only one. In a forked child that does nothing."""
    own, runs = _own_run.get(), _usable_runs()
    if own in runs:
        return own
    if on_this_thread := [run for run in runs if run._task.thread is threading.current_thread()]:
        return on_this_thread[-1]
    if own and not own._finished and not own._injected:  # the client is off, or took the run to be over
        return own
    if on_main_thread := [run for run in runs if run._task.thread is threading.main_thread()]:
        return on_main_thread[-1]
    return runs[0] if len(runs) == 1 and own is None else None  # a trial that is over must not write to its sibling


def _usable_runs() -> list[Run]:
    return [run for run in open_runs.copy() if not run._finished and (run._is_copy or not run._injected)]


def inject() -> None:
    """Start a run that the job's own `init` may later take over."""
    global _was_injected
    _was_injected = True
    _open(injected=True)._injected = True


def open_beside(resolved: settings.Settings) -> Run:
    """Start a run that the job did not ask for. It ends no other, and is never taken for the caller's."""
    run = Run(resolved)
    run._injected = True
    with _lock:
        watch(run)
    return run


def _open(run: str | None = None, injected: bool = False, **options: Any) -> Run:
    opened = None
    try:
        with _lock:
            resolved = _resolve_settings(run, injected, **options)
            opened = _take_over_injected(resolved)
        if opened is None:
            _end_earlier_runs(resolved)
            opened = Run(resolved)
        if resolved.url:
            flight.turn_on(os.environ)
            with _lock:
                watch(opened)
            opened._set_wrapper_flag(wrapper.DEVICES)
            if not (opened._is_wrappers_run or resolved.identity.get("evaluator")):
                wrapper.set_flag(wrapper.OTHER_RUN)
            if not injected:
                opened._set_wrapper_flag(wrapper.METRICS)
            if not resolved.console:
                opened._set_wrapper_flag(wrapper.NO_CONSOLE)
                opened._end_console()  # of an injected run that it has taken over
    except ImportError as error:
        warn(f"nothing is sent, because this Python lacks {error.name}: pip install {error.name}")
    except Exception:
        log_internal_error("init")
    opened = opened or Run(settings.disabled_settings(run))
    _own_run.set(opened)
    if opened._settings.mirror:
        from trainbeat import _mirror  # late, to keep `import trainbeat` quick

        _mirror.start()
    return opened


def _resolve_settings(
    name: str | None, injected: bool, rank: Any = None, world_size: Any = None, **options: Any
) -> settings.Settings:
    global _unnamed_runs
    if not settings.can_send(options.get("url")):
        return settings.disabled_settings(name)
    placement = find_placement(os.environ)
    if rank is not None and rank != placement.rank:
        placement = Placement(int(rank), placement.world_size, None)
    if world_size is not None:
        placement = placement._replace(world_size=int(world_size))
    if not name:
        _unnamed_runs += not injected
        name = settings.default_name(placement, nth=max(_unnamed_runs, 1))
    if options.get("mirror") is None:
        options["mirror"] = _was_injected
    return settings.resolve(name, placement, **options)


def _take_over_injected(resolved: settings.Settings) -> Run | None:
    """Give the job the run that was injected under this name, since a second sender would count as a restart."""
    for run in open_runs.copy():
        if run._injected and run._open_sender and is_same_sender(run._settings, resolved):
            run._settings = resolved._replace(identity=run._settings.identity)
            run._task, run._injected = Task(), False
            run._describe(**resolved.details)
            return run
    return None


def _end_earlier_runs(new: settings.Settings) -> None:
    """End the runs that a new one follows, rather than runs beside."""
    for run in open_runs.copy():
        is_own = run._task.is_callers
        if run._is_copy:
            open_runs.remove(run)
        elif run._injected or (is_own and (not run._in_with or is_same_sender(run._settings, new))) or is_left(run):
            run._presume_over()


def _after_fork() -> None:
    global _unnamed_runs, _lock
    _unnamed_runs, _lock = 0, threading.RLock()
    for run in open_runs:
        run._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
