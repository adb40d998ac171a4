"""Capture for a whole process: starting it for a run, and following the process's exit, forks, secrets and prompts."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import os
import sys
import threading
from typing import Any

from trainbeat import _wrapper as wrapper
from trainbeat._console import direct
from trainbeat._console.capture import END_TIMEOUT, EXIT_TIMEOUT, Capture, Tap, ends_its_container, flush_buffers
from trainbeat._console.files import redirect_file_calls
from trainbeat._console.relay import fds
from trainbeat._errors import never_raises, warn
from trainbeat._masking import remember_variable
from trainbeat._os_patches import before_os_exit, replace_in_os
from trainbeat._settings import Settings

_captures: list[Capture] = []
# By a stand-in's identity: the file that it stands for, that file's identity, and its capture. A fork keeps them.
_files: dict[tuple[int, int], tuple[int, tuple[int, int], Capture]] = {}
_lock = threading.RLock()


@never_raises
def open_tap(settings: Settings) -> Tap | None:
    """Capture this process's output if that has not been done, and give a copy of it for a run."""
    with _lock:
        if _captures and fds.wait_for([], [1], 0):  # what is buffered was printed before this run
            flush_buffers()
        for tap in [tap for capture in _captures for tap in capture.taps if tap.is_left]:
            tap.end()
        if not settings.console or _is_under_test():
            return None
        capture = next((capture for capture in _captures if capture.is_installed), None) or _install(settings)
        if capture is None:
            return None
        placement = settings.placement
        if settings.sends_metrics and not capture.is_nested:
            wrapper.set_flag(wrapper.CONSOLE)
        return capture.open_tap(
            rank=placement.rank,
            world_size=placement.world_size or 1,
            lead=settings.sends_metrics,
            ping_interval=settings.ping_interval,
        )


def _install(settings: Settings) -> Capture | None:
    if not (sys.__stdout__ and sys.__stderr__):  # they were closed at the start, and their numbers are other files'
        return None
    try:
        capture = Capture(settings.identity.get("launch", ""))
    except (OSError, RuntimeError) as error:
        warn(f"the job's output is not sent: {error}", "console")
        return None
    # What is still on its way through the relay when a container ends is lost, and that would be a crash's last words.
    if stand_ins := not ends_its_container():
        _keep_files(capture)
    capture.install(stand_ins)
    _captures.append(capture)
    _watch_exit()
    _watch_environment()
    _watch_input()
    return capture


def _keep_files(capture: Capture) -> None:
    for stream in capture.streams:
        with contextlib.suppress(OSError):
            os.lseek(target := stream.descriptors[0], 0, os.SEEK_CUR)
            _files[stream.identity] = (os.dup(target), fds.identity(target), capture)
            redirect_file_calls(_real_file)


def _real_file(descriptor: int) -> int:
    with contextlib.suppress(OSError, KeyError):
        file, identity, capture = _files[fds.identity(descriptor)]
        if fds.has_identity(file, identity):
            capture.sync(EXIT_TIMEOUT)
            return file
    return descriptor


@functools.cache
def _watch_environment() -> None:
    """Tell the taps of a secret as `os.environ` gets it, since the job may print it and die in the next instant."""
    put = os.putenv

    @functools.wraps(put)
    def putenv(name: Any, value: Any) -> None:
        put(name, value)
        _share_variable(os.fsdecode(name), os.fsdecode(value))

    replace_in_os(putenv)


@never_raises
def _share_variable(name: str, value: str) -> None:
    remember_variable(name, value)
    for tap in [tap for capture in _captures if capture.is_connected for tap in capture.taps]:
        tap.send_secrets()


@functools.cache
def _watch_input() -> None:
    """Keep the answers to `input` out of the log. A terminal echoes them itself, but readline does so on stdout."""
    ask = builtins.input

    @functools.wraps(ask)
    def input(*args: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as muting:
            if "readline" in sys.modules and os.isatty(0) and os.isatty(1):
                flush_buffers()
                for capture in _captures:
                    muting.enter_context(capture.muted(str(args[0]) if args else ""))
            return ask(*args, **options)

    if os.isatty(1):
        builtins.input = input


@functools.cache
def _watch_exit() -> None:
    """Let the relay catch up before the process ends."""
    before_os_exit(_at_os_exit)
    atexit.register(_at_exit)


def _at_os_exit(status: object) -> None:
    for capture in _captures:
        capture.sync(END_TIMEOUT)


@never_raises
def _at_exit() -> None:
    for capture in reversed(_captures):
        flush_buffers()
        capture.uninstall()
    direct.remove_all()


def _is_under_test() -> bool:
    """Whether pytest is capturing the output. It reads its temporary file as soon as a test has written."""
    with contextlib.suppress(OSError):
        return "_pytest.capture" in sys.modules and os.fstat(1).st_nlink == 0
    return False


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    direct.remove_all()
    while _captures:
        _captures.pop().forget()


os.register_at_fork(after_in_child=_after_fork)
