"""Speaks for one rank of one run when it cannot: it has died, or C code in it holds the GIL."""

from __future__ import annotations

import base64
import math
import os
import re
import signal
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from trainbeat import _wrapper as wrapper
from trainbeat._console.host import TapConsole, queue
from trainbeat._console.screen import Line
from trainbeat._devices import DeviceStats
from trainbeat._endings import SIGTERM_EXPIRY, Ending, cause_of_exit, shorten_message
from trainbeat._errors import never_raises
from trainbeat._progress import WAITING, Beat, Progress
from trainbeat._sender import Link, Sender
from trainbeat._settings import Settings
from trainbeat._signals import start_thread
from trainbeat.monitor.activity import Activity
from trainbeat.monitor.presence import TICK_SECONDS
from trainbeat.monitor.process import Process
from trainbeat.monitor.protocol import Json, Page
from trainbeat.monitor.stacks import parse_dump, take_stack

LOOK_SECONDS = 0.5  # between two looks at each rank
FROZEN_AFTER = 2 * TICK_SECONDS
MIN_STACK_AFTER = 2.0  # seconds of a freeze; with the usual ping interval, the stack is taken after that instead
MIN_USAGE = 0.1  # seconds; CPU time is counted in hundredths, so a shorter time would give a wrong share
HEARD_WAIT = 30.0  # seconds that console lines wait for the rank's own first batch, which begins its attempt
LIBRARY = re.compile(r"-packages/|/lib/python\d|^<")
NO_STACK = "C code that holds the GIL"
TEARDOWN = (0.5, 120.0)  # a SIGKILL that comes this many seconds after a peer's ending is the launcher's


class PeerEnding(NamedTuple):
    rank: int
    status: str
    at: float


class Death(NamedTuple):
    code: int | None  # as `subprocess` gives it; None if it is not known
    had_sigterm: bool = False
    was_asked_to_stop: bool = False
    wrapper_signals: Sequence[int] = ()
    is_interactive: bool = False
    earlier_peer: PeerEnding | None = None  # which failed or was stopped shortly before


def ending_of_death(death: Death) -> Ending:
    """How a process that sent no ending has ended. One that its launcher or its user tore down has not failed."""
    code, peer = death.code, death.earlier_peer
    cause = "Killed by a signal, or by a crash in C" if code is None else cause_of_exit(code)
    was_killed = code in (None, -signal.SIGKILL)
    if death.had_sigterm or code == -signal.SIGTERM or signal.SIGTERM in death.wrapper_signals:
        return Ending("stopped") if death.was_asked_to_stop else Ending("terminated", "Received SIGTERM")
    if code == 0:
        return Ending("stopped" if death.was_asked_to_stop else "finished")
    if code in (-signal.SIGINT, 128 + signal.SIGINT) or (was_killed and signal.SIGINT in death.wrapper_signals):
        return Ending("stopped", "Interrupted (Ctrl-C)")
    if was_killed and death.is_interactive:  # as when a notebook's kernel is restarted
        return Ending("stopped", "Killed in an interactive session")
    if was_killed and peer:
        status = "stopped" if peer.status == "stopped" else "terminated"
        return Ending(status, f"Killed after rank {peer.rank} had {peer.status}")
    return Ending("failed", cause)


class WatchedRank:
    """Its batches have the rank's identity, the flag `by_monitor`, and a `seq` of their own."""

    def __init__(
        self, hello: Json, page: Page, process: Process, server: Settings, link: Link, console: TapConsole | None
    ) -> None:
        self.identity: Json = hello["identity"]
        self.process = process
        self.is_over = False  # the rank has closed the run, or its process has gone
        self.rules: object = hello["details"].get("rules")
        self.last_stack = ""  # of its latest ping
        self._page = page
        self._is_interactive = hello["interactive"]
        self._settings = server._replace(
            identity={**self.identity, "by_monitor": True},
            details=hello["details"],
            sends_metrics=hello["leads"],
            cpu_stats=hello["cpu_stats"],
            ping_interval=hello["ping_interval"],
        )
        self._progress = Progress(self._settings.ping_interval, stacks=False)
        self.sender = Sender(self._settings, self._progress, link=link)
        self._lock = threading.RLock()
        self._devices: DeviceStats | None = None
        self._readings: dict[str, Beat] = {}  # each device's latest, until the next ping takes it along
        self._devices_sent: set[str] = set()
        self._counters = process.counters()
        self._activity = Activity(process.pid)
        self._pinged_at = time.monotonic()
        self._ticks = page.numbers[Page.TICKS]
        self._still_for = self._longest_freeze = 0.0
        self._stack: tuple[str, float] | None = None  # of this freeze, and when it was taken
        self._next_stack_at = 0.0  # in seconds of this freeze
        self._has_reported_sigterm = False
        self._console, self._console_due_at = console, 0.0
        self._has_unsent = False  # in the page
        self._step = page.number(Page.STEP)
        self._joined_at = self._stepped_at = time.monotonic()

    @property
    def awaits_traceback(self) -> bool:
        return self._console is not None and self._console.awaits_traceback

    @property
    def step(self) -> int | None:
        return self._page.number(Page.STEP)

    @property
    def phase(self) -> Json:
        return self._page.read(Page.PHASE)

    @property
    def _status(self) -> Json:
        return self._page.read(Page.STATUS)

    def show_monitor_alive(self) -> None:
        self._page.numbers[Page.MONITOR_AT] = int(time.monotonic() * 1000)

    @never_raises
    def look(self, pace: float) -> None:
        """Call this every LOOK_SECONDS. Time is counted in calls, so that suspending the whole job freezes no rank."""
        with self._lock:
            self.is_over |= self._page.number(Page.CLOSED) is not None or self.process.reported.is_set()
            status, self.sender.schedule.pace = self._status, pace
            self._follow_step()
            if self.is_over or status.get("heard") or time.monotonic() > self._joined_at + HEARD_WAIT:
                self._read_console()
            if self.is_over:
                return
            if status.get("heard") and self.sender.outbox.details:  # the rank's own are newer
                self.sender.outbox.details = {}
            if "gpus" in status and not self._devices:
                self._devices = DeviceStats(self._settings, self._keep_reading, lambda: self._status["gpus"])
            if not self._devices_sent.issuperset(self._readings):  # so that a new run soon has a chart
                self._send_readings()
            if (ticks := self._page.numbers[Page.TICKS]) != self._ticks:
                self._longest_freeze = max(self._longest_freeze, self._still_for)
                self._ticks, self._still_for, self._stack, self._next_stack_at = ticks, 0.0, None, 0.0
            else:
                self._still_for += LOOK_SECONDS
            if self._still_for >= FROZEN_AFTER and not self.process.is_stopped:
                self._speak_for_frozen(status)

    def _follow_step(self) -> None:
        """Count what the process uses anew once its step stands still, or healthy steps would pass for the hang."""
        if (step := self._page.number(Page.STEP)) != self._step:
            self._step, self._stepped_at = step, time.monotonic()
        elif self._counters["seconds"] <= self._stepped_at:
            self._counters = self.process.counters()

    @never_raises
    def _read_console(self) -> None:
        if self._console and (self.is_over or time.monotonic() >= self._console_due_at):  # once for each batch
            self._console_due_at = time.monotonic() + self.sender.schedule.pack_interval - LOOK_SECONDS / 2
            self._console.note_idle(time.monotonic() - self._stepped_at)
            queue(self.sender.outbox, beats := self._console.read())
            # A packed batch has its `seq`, so it does no harm if the rank sends one that has been delivered.
            if beats and (self._settings.sends_metrics or not self.sender.schedule.is_paced):
                self.sender.pack()
                if not self._settings.sends_metrics:  # its sender does not look each second, as the lead's does
                    self.sender.send_soon()
            self._show_unsent(self._console.waiting())

    def _show_unsent(self, lines: list[Line]) -> None:
        """Leave the rank what it needs to go on with its output if this process is killed."""
        bodies = [base64.b64encode(body).decode() for body in self.sender.bodies_in_memory()]
        if not (bodies or lines or self._has_unsent):
            return
        self._has_unsent = bool(bodies or lines)
        while not self._page.write(Page.UNSENT, {"batches": bodies, "lines": lines}):
            bodies, lines = bodies[1:], lines if bodies else lines[len(lines) // 2 + 1 :]

    @never_raises
    def flush_console(self, close: bool = False) -> None:
        with self._lock:
            if self._console:
                queue(self.sender.outbox, self._console.close() if close else self._console.flush())

    def _speak_for_frozen(self, status: Json) -> None:
        if self.process.fields("status").get("CoreDumping") == "1":  # which takes minutes for a large process
            return self._end(Ending("failed", "Killed by a crash in C; it is writing a core dump"))
        if not self._has_reported_sigterm and self.process.has_unread_sigterm():
            self._has_reported_sigterm = True  # now, since the scheduler's SIGKILL will take the monitor too
            self._send_ending(ending_of_death(self._death(-signal.SIGTERM)))
        if self._still_for >= max(self._next_stack_at, MIN_STACK_AFTER, self._settings.ping_interval):
            self._next_stack_at = math.inf
            start_thread("stack", self._take_stack, status, self._ticks)
        if time.monotonic() - self._pinged_at >= self.sender.schedule.ping_interval:
            self._ping()

    @never_raises
    def _take_stack(self, status: Json, ticks: int) -> None:
        def is_frozen() -> bool:
            return self._page.numbers[Page.TICKS] == ticks and self._page.number(Page.CLOSED) is None

        stack = take_stack(self.process, status, is_frozen, is_unusual=self._still_for > 2 * self._longest_freeze)
        with self._lock:
            if is_frozen() and not self.is_over:
                self._stack = (stack or NO_STACK, time.monotonic())
                self._next_stack_at = math.inf if stack else 1.5 * self._still_for
                self._ping()

    def _ping(self) -> None:
        ping = self._beat("ping", **self._page.read(Page.PHASE))
        if self._status.get("waiting"):
            ping.update(WAITING)
        elif self._stack:
            ping.update(stack=self._stack[0], stack_age=round(time.monotonic() - self._stack[1], 3))
        self.see_ping(ping)
        self.sender.outbox.put(ping)
        self.sender.send_soon()

    def see_ping(self, ping: Beat) -> None:
        """Add to a late rank's ping what its process has used since the last one, and send the device stats too."""
        self.last_stack = ping.get("stack", "")
        with self._lock:
            before, self._counters, self._pinged_at = self._counters, self.process.counters(), time.monotonic()
            is_since_last_step = before["seconds"] > self._stepped_at and self._step == self._page.number(Page.STEP)
            if "stack" in ping and is_since_last_step and self._counters["seconds"] > before["seconds"] + MIN_USAGE:
                used = {
                    name: round(value - before[name], 3) for name, value in self._counters.items() if name in before
                }
                ping["process_usage"] = used
            if more := self._activity.since_last_ping(ping.get("process_usage")):
                ping["process_usage"] |= more
            self._send_readings()

    def _keep_reading(self, device: str, metrics: dict[str, float]) -> None:
        with self._lock:
            if metrics and not self._status.get("ended"):
                # With no step it takes the rank's latest. One of its own might be from before a rewind.
                beat = {"msg_type": "device_stats", "time": time.time(), "device": device, "metrics": metrics}
                self._readings[device] = beat
                if "gpu_percent" in metrics:
                    self._activity.gpu_percents[device] = metrics["gpu_percent"]

    def _send_readings(self) -> None:
        if self._readings and self._status.get("heard") and not self.is_over:  # they must not be what begins an attempt
            for beat in self._readings.values():
                self.sender.outbox.put(beat, len(beat["metrics"]))
            self._devices_sent.update(self._readings)
            self._readings = {}
            self.sender.send_soon()

    @never_raises
    def report_death(self, code: int | None, peers: list[PeerEnding], signals: Sequence[int]) -> Ending | None:
        """Send the ending of a process that has died with this code, unless the rank has sent its own."""
        if (given := self._page.number(Page.EXIT_CODE)) is not None:
            code = given
        recent = (peer for peer in peers if TEARDOWN[0] < time.monotonic() - peer.at < TEARDOWN[1])
        ending = ending_of_death(self._death(code)._replace(earlier_peer=next(recent, None), wrapper_signals=signals))
        with self._lock:
            has_ended = self.is_over or self._page.number(Page.CLOSED) is not None or self._status.get("ended")
            if self._console and not self.is_over and ending.status in ("failed", "terminated"):
                self._console.trouble()
            if has_ended or self.process.is_our_child:  # a wrapper reports its own command
                return None
            self._end(ending)
        return ending

    def _death(self, code: int | None) -> Death:
        sigterm_at = self._page.number(Page.SIGTERM_AT)
        has_handled_one = sigterm_at is not None and time.monotonic() - sigterm_at / 1000 < SIGTERM_EXPIRY
        return Death(
            code,
            had_sigterm=has_handled_one or self.process.has_unread_sigterm(),
            was_asked_to_stop=bool(self._status.get("stopping")) or wrapper.has_flag(wrapper.STOPPING),
            is_interactive=self._is_interactive,
        )

    def _end(self, ending: Ending) -> None:
        ended_at = time.time()  # before any wait, since the first rank to fail gets the blame
        if ending.status == "failed":
            words = self._console.last_words() if self._console else ""
            _, crashed, dump = self.process.take_dump().rpartition("Fatal Python error")
            stack = parse_dump(dump) if crashed else ""
            own = [line for line in stack.splitlines() if not LIBRARY.search(line)] or stack.splitlines()
            place = f", at {os.path.basename(own[-1])}" if own else ""
            # An alert quotes the last line.
            ending = ending._replace(message="\n".join(filter(None, [words, stack, ending.message + place])))
        self._send_ending(ending, time=ended_at)
        self.is_over = True

    def _send_ending(self, ending: Ending, **fields: object) -> None:
        if not self._status.get("heard"):  # the server takes an `end` with nothing before it for a stray one
            self.sender.outbox.put(self._beat("ping", **fields))
        message = {"message": shorten_message(ending.message)} if ending.message else {}
        self.sender.outbox.put(self._beat("end", status=ending.status, **message, **fields))
        self.sender.send_ending_first()

    def _beat(self, msg_type: str, **fields: object) -> Beat:
        self._progress.step = self._page.number(Page.STEP)
        return self._progress.beat(msg_type, **fields)

    def begin_closing(self) -> None:
        self.is_over = True
        if self._devices:
            self._devices.stop()
        self.flush_console(close=True)
        self.sender.begin_closing(None)
