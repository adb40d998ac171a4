"""The process's one open run: starting it, finding it, and ending it with the process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trainbeat import _settings as settings
from trainbeat import _wrapper as wrapper
from trainbeat._endings import Ending, Exits
from trainbeat._guard import harmless, swallow, warn
from trainbeat._launcher import Place, find_place
from trainbeat._run import Run
from trainbeat._signals import sigterm

_run: Run | None = None
_injected: Run | None = None  # started by `trainbeat run --inject`, and not yet claimed by the job
_unnamed_runs = 0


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
) -> Run:
    """Start a run, or continue the one of that name, and end any that this process has open.

    It does not wait for the server. It raises only ImportError, if `cpu_stats` is True and psutil is missing.
    """
    if cpu_stats and not settings.disabled():
        try:
            import psutil  # noqa: F401
        except ImportError as error:
            raise ModuleNotFoundError("cpu_stats=True needs psutil: pip install psutil", name="psutil") from error
    options: dict[str, Any] = {
        "config": config,
        "url": url,
        "token": token,
        "cluster": cluster,
        "experiment": experiment,
        "labels": labels,
        "rules": rules,
        "cpu_stats": cpu_stats,
        "metrics_rank": metrics_rank,
        "ping_interval": ping_interval,
    }
    return _open(run, rank, world_size, options)


@harmless
def send_heartbeat(msg_type: str, metrics: Mapping[str, Any] | None = None, step: int | None = None) -> None:
    """Send one heartbeat from this rank, whichever it is. Starts a run if none is open."""
    (open_run() or init())._heartbeat(msg_type, {} if metrics is None else metrics, step)


def open_run() -> Run | None:
    """The run that the job has started and not finished. In a forked child it is one that does nothing."""
    return None if _run is None or _run._finished or (_run is _injected and not _run._forked) else _run


def inject() -> None:
    global _injected
    _injected = _open(None, None, None, {}, injected=True)


def _open(name: str | None, rank: int | None, world_size: int | None, options: Any, injected: bool = False) -> Run:
    global _run, _injected
    try:
        chosen = _choose(name, rank, world_size, options, injected)
        if _run and _run is _injected and _run._live and _same_sender(_run._settings, chosen):
            # A second process for this rank would count as a restart.
            _run._settings, _injected = chosen, None
            _run._describe(**chosen.details)
        else:
            if _run:
                _run._end(Ending("finished"))
            _run = Run(chosen)
        if chosen.url:
            _exits.watch()
            sigterm.watch(_on_sigterm)
            _run._announce(wrapper.DEVICES)
            if not injected:
                _run._announce(wrapper.METRICS)
    except ImportError as error:
        warn(f"nothing is sent, because this Python lacks {error.name}: pip install {error.name}")
        _run = Run(settings.switched_off(name))
    except Exception:
        swallow("init")
        _run = _run if _run and _run._live else Run(settings.switched_off(name))
    return _run


def _choose(name: str | None, rank: int | None, size: int | None, options: Any, injected: bool) -> settings.Settings:
    global _unnamed_runs
    if settings.disabled():
        return settings.switched_off(name)
    if not settings.server_url(options.get("url")):
        warn("TRAINBEAT_URL is not set, so nothing is sent")
        return settings.switched_off(name)
    place = find_place(os.environ)
    if rank is not None and rank != place.rank:
        place = Place(int(rank), place.world_size, None)
    if size is not None:
        place = place._replace(world_size=int(size))
    if not name:
        _unnamed_runs += not injected
        name = settings.default_name(place, nth=max(_unnamed_runs, 1))
    return settings.resolve(name, place, **options)


def _same_sender(old: settings.Settings, new: settings.Settings) -> bool:
    return old.url == new.url and all(old.identity.get(k) == new.identity.get(k) for k in ("run", "cluster", "rank"))


def _on_end(ending: Ending) -> None:
    if _run:
        _run._end(ending)


def _on_sigterm(fatal: bool) -> None:
    if _run:
        _run._on_sigterm(fatal)


def _after_fork() -> None:
    global _unnamed_runs
    _unnamed_runs = 0
    if _run:
        _run._after_fork()


_exits = Exits(_on_end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
