"""Reading along in the wrapped job's output: for its metrics, its console lines and how it ended."""

from __future__ import annotations

import os
import re
import termios
import threading
import time
from collections import defaultdict, deque
from typing import Callable

from trainbeat import _wrapper as wrapper
from trainbeat._console.capture import Capture, ends_its_container
from trainbeat._console.host import Console, TapReader
from trainbeat._console.relay import fds, protocol, records
from trainbeat._console.selection import Neighbours, Selection
from trainbeat._endings import GAP, Traceback, TracebackReader, short_lines
from trainbeat._errors import never_raises
from trainbeat._masking import ANSI
from trainbeat._progress import Beat
from trainbeat._settings import Settings
from trainbeat.cli._logs import LineSplitter, LogReader

LAST_LINES = 60
MAX_KEPT_LINE = 4000  # more than is sent, so that a secret is masked before the cut
DRAIN_SECONDS = 1.0  # seconds to read on after the job ends; a daemon that it left may hold the output for ever
MAX_READER_WAIT = 600.0  # seconds; such a daemon may also keep a reader behind for ever
PAUSE = 0.5  # seconds without output that count as a pause, and between two reads of the console


class Output:
    """The relay passes the output on, so it goes on whatever happens to the wrapper."""

    def __init__(self, settings: Settings) -> None:
        self._capture = Capture(settings.identity.get("launch", ""))
        self._tap = self._capture.open_tap(gets_nested=True)
        self.sinks = [stream.sink for stream in self._capture.streams]  # for the job's stdout and stderr, or both
        self.tracebacks = TracebackReader()
        self.on_line: Callable[[str], None] = lambda line: None
        rank, wrappers, _ = settings.placement
        self.console = Console(Selection(rank, wrappers or 1, rank == 0, Neighbours()), settings.ping_interval)
        self._sends_console = settings.console
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._splitters: defaultdict[int, LineSplitter] = defaultdict(LineSplitter)
        self._own_streams: set[int] = set()  # the others are of ranks that send their own lines
        self._cut_streams: set[int] = set()
        self._has_terminal = os.isatty(0) and os.isatty(1)
        self._prompting: set[int] = set()  # the streams whose line is being typed

    def close_sinks(self) -> None:
        self._capture.close_sinks()

    def resize(self) -> None:
        """Give the job's terminals the size of the real ones at once."""
        self._capture.wake()

    def last_output(self, traceback: Traceback | None) -> str:
        """The last lines, after the end of `traceback` if its start has scrolled out of them."""
        lines = list(self._last_lines)
        if traceback and not set(traceback.text.split("\n")) <= set(lines):
            lines = [traceback.text, GAP, *lines]
        return short_lines("\n".join(lines))

    def forget_tracebacks(self) -> None:
        """Drop the tracebacks printed so far, since the job has survived them."""
        self.tracebacks.last = self.tracebacks.crash = None

    def read_all(self, reader: LogReader, send: Callable[[list[Beat]], None]) -> None:
        """Run until the job's output ends, or `finish` ends the reading. Console heartbeats go to `send`."""
        tap, release, send_at = TapReader(self._tap.fd), never_raises(reader.release), 0.0
        while not tap.ended:
            if not tap.wait(PAUSE):
                release()
            for record in tap.read():
                self._read_record(reader, record)
            if time.monotonic() > send_at:
                send_at = time.monotonic() + PAUSE
                send(self._console_beats(last=False) or [])
        for splitter in self._splitters.values():
            self._read_lines(reader, splitter.feed(b"", last=True))
        release()

    def finish(self, reading: threading.Thread) -> None:
        """Wait until the job's output has been passed on and read, though not for a process that it left behind."""
        reading.join(DRAIN_SECONDS)
        if ends_its_container():
            _wait_for_slow_readers(reading)
        if reading.is_alive():
            self._tap.end()
            # Whoever reads a pipe waits for its end, so only a file or a terminal gets what that process prints.
            self._capture.request(protocol.RELEASE)
            reading.join()

    @property
    def may_repeat_a_rank(self) -> bool:
        """Whether it is about to send every line, though a rank that cannot set a flag may be sending its own."""
        return self.console.selection.lead and not wrapper.has_flag(wrapper.DEVICES) and bool(self.console.waiting())

    def last_beats(self, failed: bool) -> list[Beat]:
        if failed:
            self.console.trouble()
        return self._console_beats(last=True) or []

    @never_raises
    def _console_beats(self, last: bool) -> list[Beat]:
        self._sends_console = self._sends_console and not wrapper.has_flag(wrapper.NO_CONSOLE)
        if self.console.selection.lead and wrapper.has_flag(wrapper.CONSOLE):
            self.console.selection.lead = False
        beats = self.console.flush() if last else self.console.read()
        return beats if self._sends_console else []

    @never_raises
    def _read_record(self, reader: LogReader, record: records.Record) -> None:
        moment, stream, kind, data = record
        if kind == records.OUTPUT:
            self._own_streams.add(stream)
            data = self._without_typing(stream, data)
        if stream in self._own_streams and self._sends_console:
            self.console.add((moment, stream, kind, data))
        if kind == records.CUT:
            self._splitters.pop(stream, None)
            return self._cut_streams.add(stream)
        if stream in self._cut_streams:  # half a line could give a wrong number
            if not (line_end := re.search(rb"[\r\n]", data)):
                return
            data = data[line_end.start() :]
            self._cut_streams.remove(stream)
        self._read_lines(reader, self._splitters[stream].feed(data))

    def _without_typing(self, stream: int, data: bytes) -> bytes:
        """Leave out the rest of a line that stood unfinished while the job read keys, which readline echoes."""
        if stream in self._prompting:
            _, newline, rest = data.partition(b"\n")
            if not (data := newline + rest):
                return data
            self._prompting.remove(stream)
        if self._has_terminal and not data.endswith(b"\n") and _job_reads_keys():
            self._prompting.add(stream)
        return data

    @never_raises
    def _read_lines(self, reader: LogReader, lines: list[str]) -> None:
        for line in lines:
            if line.strip():
                if self._last_lines and "%|" in line and "%|" in self._last_lines[-1]:
                    self._last_lines.pop()  # as on a screen, a bar replaces the one before
                plain = ANSI.sub("", line[:MAX_KEPT_LINE])
                self._last_lines.append(plain)
                self.tracebacks.read(plain)
                self.on_line(plain)
            reader.read(line)


def _wait_for_slow_readers(reading: threading.Thread) -> None:
    """Wait until the output has ended, or has had room for a while. The job would have waited, and the relay cannot."""
    began = full_at = time.monotonic()
    while reading.is_alive() and time.monotonic() < min(full_at + DRAIN_SECONDS, began + MAX_READER_WAIT):
        reading.join(0.01)
        if fds.wait_for([], [1, 2], 0) != {1, 2}:
            full_at = time.monotonic()


def _job_reads_keys() -> bool:
    """Whether the terminal is as readline sets it. ssh and `docker run -it` turn its signals off as well."""
    try:
        flags = termios.tcgetattr(0)[3] & (termios.ICANON | termios.ECHO | termios.ISIG)
        return bool(flags == termios.ISIG and os.tcgetpgrp(0) == os.getpgrp())
    except (OSError, termios.error):
        return False
