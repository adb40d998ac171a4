"""The one thread that batches, pings, retries and spools."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import random
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

from trainbeat import _spool as spool
from trainbeat import _wrapper as wrapper
from trainbeat._console import host as console
from trainbeat._errors import log_internal_error, never_raises, show_address, warn
from trainbeat._git import GitLookup
from trainbeat._mark import Mark
from trainbeat._outbox import Outbox
from trainbeat._progress import Beat, Progress
from trainbeat._schedule import Schedule
from trainbeat._settings import EXIT_REPLY_TIMEOUT, Settings, is_quiet, spool_dir, spool_limit
from trainbeat._signals import start_thread
from trainbeat._transport import Batch, Connection, Reply, parse_batch, replacement_batches, warn_of_rejected

if TYPE_CHECKING:
    from trainbeat._console.capture import Tap
    from trainbeat._console.screen import Line

MAX_BACKOFF = 14.0


class Link:
    """A sender's way to its host's monitor. This one leads nowhere, so the sender posts to the server itself."""

    def __init__(self, problem: str = "") -> None:
        self.phase = random.SystemRandom().random()  # see `Schedule`
        self.tap: Tap | None = None  # the process's output, which the sender reads while no monitor does
        self._problem = problem

    @property
    def problem(self) -> str:
        """Why a rank has no monitor, for the run's page."""
        return self._problem

    @property
    def is_serving(self) -> bool:
        """Whether a monitor is watching this rank."""
        return False

    @property
    def has_looked_in(self) -> bool:
        """Whether the monitor has finished starting."""
        return False

    def join(self, identity: dict[str, Any]) -> None:
        """Have the monitor watch this sender, and start one if need be."""

    def post(self, body: bytes, is_urgent: Callable[[], bool]) -> Reply | None:
        """The server's reply. None means that the sender should post the batch, which the server may have by now."""
        return None

    def take_unsent(self) -> tuple[list[bytes], list[Line]]:
        """The batches and the console lines that the monitor still had for this rank when it died."""
        return [], []

    def show_phase(self, phase: Beat) -> None:
        """Tell the monitor at once, since the job may take the GIL before any thread can."""

    def show_status(self) -> None:
        """Tell the monitor the run's status at once, since the process may be killed before its next tick."""

    def show_sigterm(self) -> None:
        """Tell the monitor that a SIGKILL from now on is no failure."""

    def leave(self, wait: bool) -> None:
        """Say that the run is closed, and perhaps `wait` a moment for the monitor to send what it has for it."""


class Sender:
    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        history: bool = False,
        earlier: Sender | None = None,
        link: Link | None = None,
    ) -> None:
        """A sender of `history` neither pings nor spools: the job is not its own, and the log file keeps the data.

        To the server, one that follows an `earlier` sender is that same process. One with which a monitor speaks for a
        rank sends only what it is given, and leaves the warnings to the rank's own.
        """
        self._by_monitor = by_monitor = bool(settings.identity.get("by_monitor"))
        self._git = None if by_monitor else GitLookup(settings.details.get("owner", "runs"))
        self._history = history
        self._may_print = settings.placement.rank == 0 and not (history or is_quiet())
        self._is_wrapper = bool(settings.identity.get("wrapper"))
        own_id = os.urandom(8).hex()
        self._process: str = earlier._process if earlier else settings.identity.get("process") or own_id
        self._connection = Connection(settings.url, settings.token)
        name = own_id if earlier or by_monitor else self._process
        folder = spool.Spool(spool_dir(), name, self._connection.display_url, spool_limit())
        identity = {**settings.identity, "process": self._process}
        self.outbox = Outbox(identity, settings.details, folder)
        self._mark = None if history else Mark(identity)
        self.link = link or Link()
        self.link.join(identity)
        self.schedule = Schedule(settings.ping_interval, self.link.phase)
        if earlier:
            self.outbox.continue_from(earlier.outbox)
        self.last_reply = Reply(0, {})
        self.run_url: str | None = earlier.run_url if earlier else None
        self._run_id: object = None
        self.stop_asked = False  # in the latest reply
        self.stop_reason = ""
        self._progress = progress
        self._ping_interval = settings.ping_interval
        self._leads = settings.sends_metrics
        # One process a host delivers what earlier jobs left in the spool. Rank 0 also delivers other hosts' files.
        delivers = not (history or by_monitor or settings.placement.local_rank)
        self._leftovers = self._deliver_leftovers(any_host=settings.placement.rank == 0) if delivers else iter(())
        self._lock = threading.Lock()  # never held across a request
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        # Calls of `flush` are numbered: the last one made, the last that was packed for, and the last delivered.
        self._flush_requested = self._flush_packed = self._flush_delivered = 0
        self._ping_at = self._pack_at = self._retry_at = 0.0
        self.failures = 0
        self._unauthorized = False
        self._request_began: float | None = None
        self._last_delivery = 0.0
        self._give_up_on_devices_at = math.inf
        self._pings = not (history or by_monitor)
        self._ending_first = self._pack_now = False
        self._closing = self._closed = self._spooled = self._sent_all = False
        self._closing_since = 0.0
        self._console: console.TapConsole | None = None
        self._console_lock = threading.Lock()
        self._thread = start_thread("sender", self._work)

    @property
    def responsive(self) -> bool:
        """Whether the server is answering promptly, so that a short wait for it is worthwhile."""
        began = self._request_began
        return not self.failures and (began is None or time.monotonic() - began < 0.5)

    def ping(self) -> Beat:
        problem = self.link.problem
        return {**self._progress.ping(), **({"no_monitor": problem} if problem else {})}

    def flush(self, timeout: float) -> bool:
        """Send now, and wait up to `timeout` until the server has everything that was put before this call."""
        self._flush_requested = flush_number = self._flush_requested + 1
        self._wake.put(None)
        deadline = time.monotonic() + timeout
        while self._flush_delivered < flush_number:
            left = deadline - time.monotonic()
            if left <= 0 or self._closed or (self._unauthorized and self._flush_packed >= flush_number):
                return False
            time.sleep(min(left, 0.001 if timeout < 1 else 0.01))
        return True

    def send_soon(self) -> None:
        """Pack now. Unlike after a `flush`, the batch may wait a moment for those of the host's other ranks."""
        self._pack_now = True
        self._wake.put(None)

    def pack(self) -> None:
        """Pack on the caller's thread. The batch leaves at its usual time."""
        with self._lock:
            self.outbox.pack()

    def bodies_in_memory(self) -> list[bytes]:
        """The batches that are neither delivered nor spooled."""
        with self._lock:
            return [batch.body for batch in self.outbox.batches if batch.body]

    def send_ending_first(self) -> None:
        """The process may soon be killed: send its ending ahead of any backlog, and spool that backlog."""
        self._give_up_on_devices_at = min(self._give_up_on_devices_at, time.monotonic() + 1)
        self._ending_first = True
        self.flush(0)

    def begin_closing(self, end: Beat | None) -> None:
        """Send the rest, with `end` last. `close` waits for it, so several senders can close at once."""
        if self._closing:  # a signal handler has interrupted the ending just after this
            return
        self._remove_mark()
        self._closing_since = time.monotonic()
        self._give_up_on_devices_at = self._closing_since + 1
        self._pings = False
        if end and not self._ping_at:  # the server takes an `end` with nothing before it for a stray one
            self.outbox.put(self.ping())
        if end:
            self.outbox.put(end)
        self._closing, self._retry_at = True, 0
        self._wake.put(None)

    def close(self, max_wait: float) -> None:
        """Deliver what the server takes promptly, and spool the rest."""
        began, ending_first = self._closing_since, False
        try:
            while self._thread.is_alive():
                if time.monotonic() > min(max(began, self._last_delivery) + EXIT_REPLY_TIMEOUT, began + max_wait):
                    break
                if not ending_first and time.monotonic() > began + max_wait - 2 * EXIT_REPLY_TIMEOUT:
                    ending_first = True
                    self.send_ending_first()
                if not self.responsive and self._lock.acquire(timeout=0.05):  # use the wait to spool a large buffer
                    try:
                        self.outbox.pack()
                        self.outbox.save()
                    finally:
                        self._lock.release()
                self._thread.join(0 if self.outbox.behind and not self.responsive else 0.05)
        finally:  # Ctrl-C cuts the wait short, and loses nothing
            self.stop()
            self._spool_unsent()
            self._spooled = True
            self.link.leave(wait=False)
        if self._mark and not self._sent_all:  # the server has no ending to set against an agent's word of a kill
            self._mark.wait_until_seen()

    def stop(self) -> None:
        """End the thread at once, without sending or spooling the rest."""
        self._remove_mark()
        self._closed = True
        self._wake.put(None)

    def _remove_mark(self) -> None:
        if self._mark:
            self._mark.remove()

    def wait_until_closed(self, timeout: float) -> None:
        """Wait for a `close` on another thread, or for one that a signal handler has interrupted on this one."""
        deadline = time.monotonic() + timeout
        while not (self._spooled or self._sent_all) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _spool_unsent(self) -> None:
        self._read_console(last=True)
        self._close_tap()
        if not self._lock.acquire(timeout=1):  # stuck on a dead disk or device
            warn("the last heartbeats could be neither sent nor spooled")
            return
        try:
            self.outbox.pack_last()
            self.outbox.save()
            if (left := self.outbox.abandon()) and not (self._unauthorized or self._by_monitor):
                warn(f"{left} unsent heartbeats wait in {self.outbox.spool.folder}; `trainbeat sync` sends them")
        finally:
            self._lock.release()
        if self.outbox.dropped:
            warn(f"{self.outbox.dropped} heartbeats were dropped in all")

    def _work(self) -> None:
        if self._git:
            self._git.wait()
        while not self._closed:
            self._read_console(last=False)
            try:
                pause = self._send_next()
            except Exception:
                log_internal_error("the sender")
                pause = self.schedule.pack_interval
            if pause is None:
                if self._read_console(last=True):  # after the ending, which a backlog of lines must not hold up
                    continue
                self._close_tap()
                self.link.leave(wait=not self.outbox.batches)
                self._sent_all = not self.outbox.batches
                break
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(pause, 0))
                while True:
                    self._wake.get_nowait()
        self._connection.close()

    def _send_next(self) -> float | None:
        """Pack, then send a ping and a batch if they are due. Gives the seconds to wait, or None when all is done."""
        flush_number, closing, now, outbox = self._flush_requested, self._closing, time.monotonic(), self.outbox
        ending_first, schedule = self._ending_first, self.schedule
        if pack_now := self._pack_now:
            self._pack_now = False
        if self._progress.became_late():
            self._ping_at = min(self._ping_at, schedule.soon(now))
        ping_due = now >= self._ping_at and self._pings
        backlog = bool(outbox.batches or self.failures)
        with self._lock:
            if self._closed:
                return None
            if self._git and outbox.defaults is not self._git.details:
                outbox.defaults = self._git.details
                outbox.resend_details()
            if ping_due:
                self._ping_at = schedule.next_ping(now)
                for beat in self._progress.summary():
                    outbox.put(beat)
            # A ping goes in the same batch as the other heartbeats, unless that would make it wait behind them.
            ping_in_batch = ping_due and not backlog and not outbox.needs_packing
            if ping_in_batch:
                outbox.put(self.ping())
            urgent = ping_in_batch or pack_now or closing or ending_first or flush_number > self._flush_packed
            if urgent or now >= self._pack_at or outbox.needs_packing:
                self._pack_at = (
                    now + 5 * schedule.pack_interval if self.failures else schedule.next_pack(now, self._leads)
                )
                outbox.pack(force=now >= self._give_up_on_devices_at)
                if self.failures and not self._history:
                    outbox.save()
            if ending_first and outbox.behind:
                return 0
            if ending_first and outbox.packed_all:
                self._ending_first = False
                self._give_up_on_devices_at = self._give_up_on_devices_at if self._closing else math.inf
                if len(outbox.batches) > 1:
                    outbox.put_endings_first()
                    outbox.save()
            self._flush_packed = flush_number
            batch = outbox.batches[0] if outbox.batches else None
            ping_alone = bool(self.failures) or (ping_due and not (ping_in_batch and outbox.packed_all))
            may_ping = self._pings and now >= self._retry_at
            ping = outbox.single_batch(self.ping()) if ping_alone and may_ping else None
        if now >= self._retry_at:
            if ping:
                self._send(ping)
            if batch and not (self._pings and self.failures):
                self._send(batch)
        return self._next_wait(flush_number, closing)

    @never_raises
    def _read_console(self, last: bool) -> bool:
        """Put the process's output in the outbox, unless a monitor sends it. Says whether there was any."""
        link, tap = self.link, self.link.tap
        is_ours = not link.is_serving or (last and not link.has_looked_in)
        if not (tap and (is_ours or self._console) and self._console_lock.acquire(timeout=1)):
            return False
        try:
            if not tap.is_open:
                return False
            self._console = reader = self._console or console.HostConsole().add(tap.fd, tap.info)
            bodies, lines = link.take_unsent()
            for number, body in enumerate(bodies):
                with self._lock:
                    self.outbox.batches.append(Batch(f"monitor-{number:04}", parse_batch(body)[1], body))
            reader.take_over(lines)
            reader.note_idle(time.monotonic() - self._progress.progress_at)
            console.queue(self.outbox, beats := reader.flush(is_ours) if last else reader.read(is_ours))
            return bool(beats or bodies)
        finally:
            self._console_lock.release()

    def _close_tap(self) -> None:
        if self.link.tap and self._console_lock.acquire(timeout=1):
            self.link.tap.close()
            self._console_lock.release()

    def _next_wait(self, flush_number: int, closing: bool) -> float | None:
        outbox, now = self.outbox, time.monotonic()
        if outbox.behind:
            return 0
        if self.failures:
            return None if closing and self._unauthorized else min(self._retry_at - now, self.schedule.pack_interval)
        if outbox.batches:
            return 0
        if outbox.packed_all:
            self._flush_delivered = flush_number
        elif closing or flush_number > self._flush_delivered:
            self._pack_at = now + 0.05
            return 0.05
        if not self._closed and next(self._leftovers, None):
            return 0
        if self._by_monitor and not (self._leads or closing):  # it seldom has anything, and is woken when it does
            return self._pack_at - now if self.schedule.is_paced else self._ping_interval
        # It looks each second whether the job is late, however seldom it sends.
        next_look = self.schedule.next_pack(now, leads=True)
        return None if closing else min(self._pack_at, next_look, self._ping_at if self._pings else math.inf) - now

    def _deliver_leftovers(self, any_host: bool) -> Iterator[object]:
        for folder, url in spool.abandoned(self.outbox.spool.folder.parent, any_host):
            if url == self._connection.display_url:
                yield from spool.deliver(folder, self._connection)

    def _send(self, batch: Batch) -> None:
        try:
            body = batch.read()
        except OSError:  # `trainbeat sync` took it while this process was suspended
            with self._lock:
                self.outbox.remove(batch)
            return
        self._request_began = began = time.monotonic()
        if reply := self.link.post(body, self._is_urgent):
            warn_of_rejected(reply)
        else:
            reply = self._connection.post(body)
        self._request_began = None
        with self._lock:
            if self._closed:
                return
            self.last_reply = reply
            if reply.status == 200:
                self.outbox.delivered(batch)
                self._on_success(reply)
            elif reply.status in (400, 413):
                self.failures = 0
                self.outbox.replace(batch, replacement_batches(batch, body, reply))
            else:
                self._on_failure(batch, reply, began)

    def _is_urgent(self) -> bool:
        """Whether the job, or a backlog, is waiting for the batch that is being sent."""
        return self._closing or self._flush_requested > self._flush_delivered or len(self.outbox.batches) > 1

    def _on_success(self, reply: Reply) -> None:
        self.failures, self._unauthorized, self._last_delivery = 0, False, time.monotonic()
        run_id = reply.body.get("run_id")
        if self._run_id not in (None, run_id):  # the run was deleted, or this job was given one of its own
            self.outbox.resend_details()
            self.run_url, self._ping_at = None, time.monotonic()
        self._run_id = run_id
        self.outbox.offers.update(reply.body)
        self.schedule.pace = reply.body.get("interval") or 0.0
        if self.run_url is None and reply.body.get("run_url"):
            self.run_url = str(reply.body["run_url"])
            if not self._by_monitor:
                self._show_address()
        if (stop := reply.body.get("stop")) is not None:
            self.stop_reason = str((isinstance(stop, dict) and stop.get("reason")) or "no reason given")
        self.stop_asked = stop is not None

    def _show_address(self) -> None:
        """One process of a job prints it. A wrapper does so only on a terminal: a pipe gets the job's output alone."""
        flag = f"{wrapper.ADDRESS}-{self._run_id}"
        is_wanted = self._may_print and not wrapper.has_flag(flag) and (not self._is_wrapper or os.isatty(2))
        if is_wanted:
            wrapper.set_flag(flag)
        show_address(str(self.run_url), is_wanted)

    def _on_failure(self, batch: Batch, reply: Reply, began: float) -> None:
        self.failures += 1
        batch.failures += 1
        self._unauthorized = reply.status in (401, 403)
        backoff = min(0.5 * 2 ** min(max(self.failures, batch.failures) - 1, 5), 1.4 * self._ping_interval)
        # A host's ranks come back together, and its phase keeps 512 hosts from coming back in the same instant.
        wait = min(max(backoff * (0.7 + 0.3 * self.schedule.phase), reply.retry_after), MAX_BACKOFF)
        self._retry_at = began + (min(wait, 0.5) if self._closing else wait)
        if self._history:
            return
        if self._unauthorized and not self._by_monitor:
            warn(f"{reply.problem}. Heartbeats are spooled; `trainbeat sync` sends them with a good token", "token")
        elif self.failures > 1 and not self._by_monitor:
            warn(f"{reply.problem}. Heartbeats are kept, and sent when it is back", "unreachable")
        batches = self.outbox.batches
        if batch.failures >= 3 and batches and batches[0] is batch and not self._closing:
            batches.rotate(-1)  # pings get through and this does not, so it must not hold up the rest
        self.outbox.save()
