"""The monitor itself: a process of its own that the first rank starts, or threads of `trainbeat run`."""

from __future__ import annotations

import contextlib
import gzip
import json
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from trainbeat import _settings as settings
from trainbeat import _sockets as sockets
from trainbeat._console.host import HostConsole
from trainbeat._errors import logger, never_raises
from trainbeat._masking import remember
from trainbeat._settings import EXIT_REPLY_TIMEOUT, Settings
from trainbeat._signals import start_thread
from trainbeat._transport import Reply
from trainbeat.monitor import protocol
from trainbeat.monitor.process import Process
from trainbeat.monitor.protocol import Json, Page
from trainbeat.monitor.rank import LOOK_SECONDS, PeerEnding, WatchedRank
from trainbeat.monitor.uplink import LocalLink, Uplink

LISTENER = 3  # the descriptor on which a monitor's process is given its socket
REPORT_WAIT = 1.0  # seconds that anything waits for the server to have a death, or a rank's last heartbeats
MAX_MESSAGE_WAIT = 60.0
FIRST_JOIN_WAIT = 10.0  # the rank that starts a monitor may be killed before it can join
ALIVE_SECONDS = 0.25  # between two signs of life to the ranks


class Monitor:
    def __init__(self, listener: socket.socket, server: Settings, signals: Sequence[int] = ()) -> None:
        """A wrapper adds to `signals` those that it gets, since they explain why a launcher kills its ranks."""
        self.warnings: deque[str] = deque(maxlen=100)  # for the next rank that is answered to show
        self._listener, self._server, self._signals = listener, server, signals
        self._uplink = Uplink(server.url, server.token)
        self.link = LocalLink(self._uplink, protocol.phase_of(os.fsdecode(listener.getsockname())))
        self._joined, self._all_gone = threading.Event(), threading.Event()
        self._spare_threads = threading.Semaphore(0)  # those that listen, less one
        self._consoles = HostConsole()
        self._closed_at_step: int | None = None
        self._lock = threading.Lock()  # for the next four
        self._processes: dict[int, Process] = {}  # by the inode of their file, since a pid outlasts an exec
        self._ranks: list[WatchedRank] = []
        self._closing: list[threading.Thread] = []
        self._bad_endings: deque[tuple[object, PeerEnding]] = deque(maxlen=256)  # each with its run and launch
        start_thread("listener", self._listen)
        start_thread("look", self._look)
        start_thread("alive", self._show_alive)

    def open_ranks(self) -> list[WatchedRank]:
        return [rank for rank in self._ranks if not rank.is_over]

    def highest_step(self) -> int | None:
        """Of the wrapper's own run, among the ranks that run and those that have gone."""
        steps = [self._closed_at_step, *map(self._own_step, self._ranks)]
        return max((step for step in steps if step is not None), default=None)

    def _own_step(self, rank: WatchedRank) -> int | None:
        is_own = rank.identity["run"] == self._server.identity.get("run") and not rank.identity.get("evaluator")
        return rank.step if is_own else None

    def wait_for_ranks(self) -> None:
        """Wait until every process that has joined is gone."""
        self._joined.wait(FIRST_JOIN_WAIT)
        while True:
            time.sleep(0.2)  # more ranks' messages may be in the queue
            if not self._processes:
                return
            self._all_gone.wait()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Take no more messages, and send or spool the rest. Ranks that still run send for themselves from now on."""
        self._stop_listening()
        self._wait_for_deaths()
        for rank in self._ranks:
            self._close_rank(rank)
        yield
        for thread in self._closing:
            thread.join(EXIT_REPLY_TIMEOUT + 1)

    def _listen(self) -> None:
        """Answer messages in turn, with one thread always left listening. A new thread for each would cost more."""
        with contextlib.suppress(OSError, RuntimeError):
            while True:
                connection = self._listener.accept()[0]
                if not self._spare_threads.acquire(blocking=False):
                    start_thread("listener", self._listen)
                self._answer(connection)
                self._spare_threads.release()
        self._stop_listening()

    def _stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _show_alive(self) -> None:
        """This has a thread of its own, or a flood of output would make the ranks take the monitor for frozen."""
        while True:
            for rank in self._ranks:
                rank.show_monitor_alive()
            time.sleep(ALIVE_SECONDS)

    def _look(self) -> None:
        while True:
            for rank in self._ranks:
                rank.look(self._uplink.pace)
                if rank.is_over and not rank.awaits_traceback:
                    self._close_rank(rank)
            time.sleep(LOOK_SECONDS)

    @never_raises
    def _answer(self, connection: socket.socket) -> None:
        with connection:
            try:
                sockets.check_peer(connection)
                connection.settimeout(MAX_MESSAGE_WAIT)
                header, body, descriptors = protocol.read_message(connection)
            except (OSError, ValueError):
                return
            if header["kind"] == "join":
                return self._join(header, dict(zip(header["descriptors"], descriptors)))
            if header["kind"] == "leave":
                self._leave(header["process"])
            result = self._post(body, header["urgent"]) if header["kind"] == "post" else None
            with self._lock:
                warnings = [self.warnings.popleft() for _ in range(len(self.warnings))]
            with contextlib.suppress(OSError):  # the rank has stopped waiting
                connection.sendall(json.dumps([result, warnings]).encode())
                connection.shutdown(socket.SHUT_WR)

    def _join(self, hello: Json, descriptors: dict[str, int]) -> None:
        page = Page(descriptors["page"])
        os.close(descriptors.pop("page"))
        console = self._consoles.add(descriptors.pop("tap"), hello["console"]) if "tap" in descriptors else None
        key, new = os.fstat(descriptors["file"]).st_ino, Process(hello, descriptors)
        with self._lock:
            process = self._processes.setdefault(key, new)
            rank = WatchedRank(hello, page, process, self._server, self.link, console)
            self._ranks = [*self._ranks, rank]
            self._all_gone.clear()
            self._joined.set()
        rank.show_monitor_alive()
        if process is new:
            self._watch(key, process)
        else:
            new.close()

    def _watch(self, key: int, process: Process) -> None:
        try:
            process.wait()
            has_died, code = process.has_died(), process.exit_code()
            ranks = [rank for rank in self._ranks if rank.process is process]
            for rank in ranks if has_died else ():
                with self._lock:
                    peers = [ending for launch, ending in self._bad_endings if launch == _launch(rank.identity)]
                if ending := rank.report_death(code, peers, self._signals):
                    self._note_ending(rank.identity, ending.status)
                    rank.sender.flush(REPORT_WAIT)
            for rank in ranks:
                self._close_rank(rank)
        finally:
            process.reported.set()
            process.close()
            with self._lock:
                del self._processes[key]
                if not self._processes:
                    self._all_gone.set()

    def _post(self, body: bytes, urgent: bool) -> Reply | None:
        text = gzip.decompress(body)
        batch = json.loads(text)
        rank, is_changed = self._find(batch["process"]), False
        for beat in batch["heartbeats"]:
            if beat["msg_type"] == "ping" and rank:
                rank.see_ping(beat)
                is_changed = True
            elif beat["msg_type"] == "end":
                self._wait_for_deaths()  # a rank that has lost a peer fails at once, and its report must come second
                self._note_ending(batch, beat["status"])
        return self._uplink.post(batch, text, urgent, is_changed)

    def _leave(self, process: str) -> None:
        if rank := self._find(process):
            rank.look(self._uplink.pace)
            rank.flush_console()
            rank.sender.flush(REPORT_WAIT)
        elif closing := self._closing:  # `_look` has come first
            closing[-1].join(REPORT_WAIT)

    def _find(self, process: str) -> WatchedRank | None:
        return next((rank for rank in reversed(self._ranks) if rank.identity["process"] == process), None)

    def _wait_for_deaths(self) -> None:
        deadline = time.monotonic() + REPORT_WAIT
        for process in self._processes.copy().values():
            if process.has_gone():
                process.reported.wait(max(deadline - time.monotonic(), 0))

    def _note_ending(self, identity: Json, status: str) -> None:
        if status in ("failed", "stopped"):
            with self._lock:
                self._bad_endings.append((_launch(identity), PeerEnding(identity["rank"], status, time.monotonic())))

    def _close_rank(self, rank: WatchedRank) -> None:
        with self._lock:
            if rank in self._ranks:
                self._closed_at_step = self.highest_step()
                self._ranks = [other for other in self._ranks if other is not rank]
                rank.begin_closing()
                closer = start_thread("close", rank.sender.close, EXIT_REPLY_TIMEOUT)
                self._closing = [*filter(threading.Thread.is_alive, self._closing), closer]


def _launch(identity: Json) -> object:
    return [identity.get(key) for key in ("cluster", "run", "launch")]


def start_in_wrapper(wrapper: Settings, signals: Sequence[int]) -> Monitor | None:
    """The monitor of the ranks under this wrapper, which find it by the wrapper's `process`."""
    if protocol.why_unavailable():
        return None
    try:
        return Monitor(sockets.listen(protocol.address_of(wrapper.identity["process"], wrapper)), wrapper, signals)
    except OSError:  # the ranks will meet the same obstacle, and report it
        return None


class _KeepWarnings(logging.Handler):
    """The monitor has no output of its own, so a rank shows its warnings."""

    def __init__(self, warnings: deque[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings = warnings

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(self.format(record).removeprefix("trainbeat: "))


def main() -> None:
    """Run until every process that has joined is gone, and then for one last delivery."""
    os.setsid()
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # one of the job's pipes would keep its reader waiting
        if descriptor > LISTENER:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    server = Settings({}, {}, settings.server_url(), settings.server_token())
    remember(server.token)
    listener = socket.socket(fileno=LISTENER)
    listener.setblocking(True)
    listener.set_inheritable(False)
    monitor = Monitor(listener, server)
    logger.addHandler(_KeepWarnings(monitor.warnings))
    monitor.wait_for_ranks()
    with monitor.closing():
        pass
