"""All of a job's processes on this machine: whether they do any work, and ending every one."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import NamedTuple

import psutil

from trainbeat._console import relay
from trainbeat.monitor.activity import Activity

PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
TERM_SECONDS, KILL_SECONDS = 10.0, 60.0  # how long processes get to go after each signal
# An idle process stays under each of these, a second. Its threads poll, and its client spools a ping now and then.
IDLE_CPU, IDLE_READ, IDLE_WRITE, IDLE_NETWORK = 0.05, 20_000, 5000, 2000
# These only wait here for work that is done elsewhere.
REMOTE = {"srun", "ssh", "pdsh", "docker", "podman", "nerdctl", "kubectl", "blaunch", "aprun", "jsrun"}


class Counters(NamedTuple):
    cpu: float = 0.0
    read: int = 0
    written: int = 0


class Processes:
    """Make it just before the job starts: every later descendant of this process is the job's."""

    def __init__(self) -> None:
        self._me = psutil.Process()
        self._helpers = set(self._me.children(recursive=True))
        self._seen: set[psutil.Process] = set()  # where orphans are not adopted, this alone finds them
        self._counters: dict[psutil.Process, Counters] = {}
        self._activities: dict[int, Activity] = {}
        self._measured_at = 0.0

    def find(self) -> list[psutil.Process]:
        self._seen = set(filter(is_running, {*self._seen, *self._me.children(recursive=True)} - self._helpers))
        self._helpers.update(filter(_is_relay, self._seen))  # one that has taken the place of a relay that died
        return list(self._seen - self._helpers)

    def collect_orphans(self, child: int) -> None:
        """Adopted processes that have ended stay in the kernel's table until they are waited for."""
        for process in self._me.children():
            if process.pid != child and not is_running(process):
                with contextlib.suppress(OSError):
                    os.waitpid(process.pid, os.WNOHANG)

    def forget_usage(self) -> None:
        self._counters, self._activities = {}, {}

    def were_idle(self, child: int) -> bool | None:
        """Since the last call. None if that cannot be told."""
        now, before, found = time.monotonic(), self._counters, self.find()
        seconds, self._measured_at = now - self._measured_at, now
        try:
            self._counters = {process: _counters(process) for process in found}
            if any(process.name() in REMOTE for process in found):
                return None
        except psutil.Error:  # another user's, or one that has just ended
            self._counters = {}
            return None
        more = self._activities.setdefault(child, Activity(child)).since_last_ping({"seconds": seconds}) or {}
        if not before:
            return None
        if before.keys() != self._counters.keys() or more.get("threads_in_io"):
            return False
        used = [[new - old for new, old in zip(self._counters[process], before[process])] for process in found]
        most = (IDLE_CPU, IDLE_READ, IDLE_WRITE)
        is_quiet = more.get("network_bytes", 0) <= IDLE_NETWORK * seconds * len(found)
        return is_quiet and all(amount <= rate * seconds for row in used for amount, rate in zip(row, most))

    def end(self) -> list[psutil.Process]:
        """Returns those that will not end, as when they wait in a driver."""
        # A stopped process handles SIGTERM only once it is continued.
        _signal(self.find(), signal.SIGTERM, signal.SIGCONT)
        began = time.monotonic()
        while (left := self.find()) and time.monotonic() < began + TERM_SECONDS + KILL_SECONDS:
            if time.monotonic() > began + TERM_SECONDS:
                _signal(left, signal.SIGKILL)
            time.sleep(0.1)
        return left


def adopt_orphans() -> None:
    """A process that has left its session and lost its parent then becomes our child, and not init's."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_running(process: psutil.Process) -> bool:
    """One whose main thread has ended shows as a zombie, while its other threads may still hold a GPU."""
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False


def _is_relay(process: psutil.Process) -> bool:
    try:
        return relay.MAIN in process.cmdline()
    except psutil.Error:
        return False


def _counters(process: psutil.Process) -> Counters:
    cpu = sum(process.cpu_times()[:4])
    if sys.platform != "linux":
        return Counters(cpu)
    io = process.io_counters()
    return Counters(cpu, io.read_chars, io.write_chars)


def _signal(processes: list[psutil.Process], *numbers: int) -> None:
    for number in numbers:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
