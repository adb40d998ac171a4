"""Passes one process's output on, and gives copies of it to its taps."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import termios
import threading
import time

from . import protocol
from .fds import continue_at_input, identity, read_all, wait_for, write_all
from .protocol import lock, take_spare
from .records import (
    END,
    MAX_BACKLOG,
    MAX_DATA,
    MAX_READ,
    NESTED_OUTPUT,
    OUTPUT,
    Backlog,
    Record,
    column_after,
    pack,
    stream_number,
    unpack,
)

MAX_WRAPPER_BACKLOG = 64 * 2**20  # the wrapper reads metrics from every line
POLL = 0.2  # seconds between looks at a terminal's size
COPIES_PAUSE = 0.5  # seconds between two reads of the copies, which have their own times
LINGER = 5.0  # seconds that a tap may go unread once the job is gone


class Tap:
    def __init__(self, descriptor: int, gets_nested: bool) -> None:
        self.descriptor, self.gets_nested = descriptor, gets_nested
        self.backlog = Backlog(MAX_WRAPPER_BACKLOG if gets_nested else MAX_BACKLOG)
        self.ended = False
        self.written_at = time.monotonic()
        self._columns: dict[int, int] = {}  # by stream
        self._lock = threading.Lock()  # nested streams write from their own threads

    def put(self, stream: int, kind: int, data: bytes, moment: float = 0.0) -> None:
        now, is_full = moment or time.time(), False
        for start in range(0, len(data) or 1, MAX_DATA):
            with self._lock:
                if self.ended:
                    return
                self.ended = kind == END
                self.backlog.add((now, stream, kind, data[start : start + MAX_DATA]))
            if not is_full:  # as it goes, or a large read would push its own start out of the backlog
                self.flush()
                is_full = bool(self.backlog)

    def flush(self) -> None:
        with self._lock:
            try:
                while self.backlog:
                    _, stream, kind, data = record = self.backlog.first()
                    os.write(self.descriptor, pack(record, column := self._columns.get(stream, 0)))
                    self.backlog.pop()
                    if kind in (OUTPUT, NESTED_OUTPUT):
                        self._columns[stream] = column_after(column, data)
                    self.written_at = time.monotonic()
            except BlockingIOError:
                pass
            except OSError:  # nobody is left to read it
                self.ended, self.backlog = True, Backlog(0)

    def close(self) -> None:
        with self._lock:
            self.ended, self.backlog = True, Backlog(0)
            os.close(self.descriptor)


class Stream:
    """What the job writes to `sink` is read from `source` and written to `target`."""

    by_sink: dict[tuple[int, int], Stream] = {}
    _locks: dict[tuple[int, int], threading.Lock] = {}  # by target, to keep one rank's lines out of another's

    def __init__(self, sink: tuple[int, int], source: int, target: int, spare: int, taps: dict[int, Tap]) -> None:
        self.sink, self.source, self.target, self.taps = sink, source, target, taps
        self.number = stream_number(sink)
        self.is_terminal = os.isatty(source)
        kind = os.fstat(target).st_mode
        self.is_pipe = stat.S_ISFIFO(kind) and fcntl.fcntl(target, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        self._has_waiting_reader = stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind)
        self._spare: socket.socket | None = socket.socket(fileno=spare)
        self._target_identity = identity(target)
        self._lock = self._locks.setdefault(self._target_identity, threading.Lock())
        self._mode = termios.tcgetattr(source) if self.is_terminal else []
        self._closed = False
        self.by_sink[sink] = self

    @property
    def outer(self) -> Stream | None:
        """The stream that this one is nested in: its target is what a parent, such as the wrapper, has captured."""
        return self.by_sink.get(self._target_identity)

    @property
    def outermost(self) -> Stream:
        """A nested stream writes past the outer one's source, so that its lines are not taken for the parent's too."""
        return outer.outermost if (outer := self.outer) else self

    def lock(self, byte: int, held: bool = True) -> None:
        if self._spare:
            lock(self._spare, byte, held)

    def copy(self, record: Record, is_nested: bool = False) -> None:
        """Give a record to the taps."""
        moment, number, kind, data = record
        for tap in list(self.taps.values()):
            if tap.gets_nested or not is_nested:
                tap.put(number, NESTED_OUTPUT if is_nested and kind == OUTPUT else kind, data, moment)
        if outer := self.outer:
            outer.copy(record, is_nested=True)

    def write(self, data: bytes) -> bool:
        """Pass data on, and say whether anyone still reads it."""
        with self._lock:
            return not self._closed and write_all(self.target, data)

    def match_terminals(self) -> None:
        """Give the job's terminal the real one's size, and the real one any input mode that the job has set."""
        with contextlib.suppress(OSError, termios.error):
            fcntl.ioctl(self.source, termios.TIOCSWINSZ, fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8)))
            if (mode := termios.tcgetattr(self.source)) != self._mode:  # curses sets it on stdout, and reads stdin
                self._mode, output_flags = mode, termios.tcgetattr(self.target)[1]
                termios.tcsetattr(self.target, termios.TCSANOW, [mode[0], output_flags, *mode[2:]])

    def release(self) -> None:
        """Let the reader of a pipe have its end, though not before a nested stream has given it everything."""
        if self._has_waiting_reader and not any(other.outer is self for other in list(self.by_sink.values())):
            self._close_spare()
            with self._lock, open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.target)
            self.is_pipe = self._has_waiting_reader = False

    def close(self, keep_spare: bool = False) -> None:
        del self.by_sink[self.sink]
        if not keep_spare:
            self._close_spare()
        elif self._spare:
            self._spare.close()
        os.close(self.source)
        with self._lock:
            self._closed = True
            os.close(self.target)

    def _close_spare(self) -> None:
        for descriptor in take_spare(self._spare) if self._spare else ():
            os.close(descriptor)
        self._spare = None


class Session:
    """One process's streams and taps. It lasts until the streams end, which may be after that process has."""

    def __init__(self, control: socket.socket, standby: socket.socket | None = None) -> None:
        """One that runs on a thread of the job has no standby."""
        self._control, self._standby = control, standby
        self._connected, self._started, self._released, self._muted = True, False, False, False
        self._copies: list[int] = []  # the read end and the write end
        self._copies_due_at = 0.0
        self._streams: list[Stream] = []
        self._taps: dict[int, Tap] = {}

    def run(self) -> None:
        self._continue_at_input(self._control.fileno())
        try:
            while self._streams or self._taps or (self._connected and not self._started):
                self._step()
        finally:  # after an error here, the job still has the spares, and starts again with them
            for stream in self._streams:
                stream.close(keep_spare=True)
            for tap in self._taps.values():
                tap.close()
            for end in self._copies:
                os.close(end)
            self._control.close()

    def _step(self) -> None:
        streams, taps = self._streams, self._taps
        control = [self._control.fileno()] if self._connected else []
        # A pipe's write end counts as readable once its reader has gone.
        readers = [stream.source for stream in streams] + [stream.target for stream in streams if stream.is_pipe]
        polls = any(s.is_terminal for s in streams) or any(tap.ended or tap.gets_nested for tap in taps.values())
        writers = [tap.descriptor for tap in taps.values() if tap.backlog]
        timeout = POLL if polls or self._released else None
        if (pause := self._copies_due_at - time.monotonic()) > 0:
            timeout = min(timeout or pause, pause)
        elif self._started:
            readers += self._copies[:1]
        ready = wait_for(control + readers, writers, timeout)
        request = self._receive() if ready.intersection(control) else None
        if self._started:  # after receiving, so that a request follows all that was written before it
            self._pass_on(ready)
        if request:
            self._handle(*request)
        for stream in streams if self._released else ():
            stream.release()
        for number, tap in list(taps.items()):
            if not self._connected or (self._started and not streams):
                tap.put(0, END, b"")
            tap.flush()
            abandoned = not self._connected and time.monotonic() > tap.written_at + LINGER
            if tap.ended and (abandoned or not tap.backlog):
                taps.pop(number).close()

    def _pass_on(self, ready: set[int]) -> None:
        written = wait_for([stream.source for stream in self._streams], [], 0)
        for stream in (streams := [stream for stream in self._streams if stream.source in written]):
            stream.lock(protocol.PASSING_ON)
        # stderr is read first and passed on last, so that no progress bar comes before the metrics it belongs to.
        reads = {stream: read_all(stream.source) for stream in reversed(streams)}
        self._read_copies()  # which are older, since the job writes past the relay only while that has nothing
        for stream in self._streams.copy():
            data, is_over = reads.get(stream, (b"", False))
            if stream.is_terminal:
                stream.match_terminals()
            if data and not (self._muted and stream.is_terminal):
                stream.copy((time.time(), stream.number, OUTPUT, data))
            if (data and not stream.outermost.write(data)) or is_over or stream.target in ready:
                self._streams.remove(stream)
                stream.close()
            elif stream in reads:
                stream.lock(protocol.PASSING_ON, held=False)

    def _read_copies(self) -> None:
        try:
            data = os.read(self._copies[0], MAX_READ)
        except (BlockingIOError, IndexError):
            return
        streams = {stream.number: stream for stream in self._streams}
        for record, _ in unpack(data):
            if stream := streams.get(record[1]):
                stream.copy(record)
        if not any(stream.outer for stream in self._streams):  # a wrapper times the steps that it reads as they come
            self._copies_due_at = time.monotonic() + COPIES_PAUSE

    def _receive(self) -> tuple[bytes, int, int, list[int]] | None:
        with contextlib.suppress(ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(self._control, protocol.REQUEST.size, 3)
            if message:
                return (*protocol.REQUEST.unpack(message), descriptors)  # type: ignore[return-value]
        self._connected, self._started = False, True
        return None

    def _handle(self, kind: bytes, first: int, second: int, descriptors: list[int]) -> None:
        if kind == protocol.STREAM:
            source, target, spare = descriptors
            self._streams.append(Stream((first, second), source, target, spare, self._taps))
            self._continue_at_input(source)
            if self._standby:
                with contextlib.suppress(OSError):  # it has been killed
                    socket.send_fds(
                        self._standby, [protocol.REQUEST.pack(kind, first, second)], [spare, self._copies[1]]
                    )
        elif kind == protocol.COPIES:
            self._copies = descriptors
        elif kind == protocol.MUTE:
            self._muted = bool(first)
        elif kind == protocol.TAP:
            self._taps[first] = Tap(descriptors[0], gets_nested=bool(second))
        elif kind == protocol.END_TAP and first in self._taps:
            self._taps[first].put(0, END, b"")
        elif kind == protocol.RELEASE:
            self._released = True
        elif kind == protocol.SYNC:
            for stream in () if self._started else self._streams:
                stream.lock(protocol.SERVED)
            self._started = True
            answer = protocol.ANSWER.pack(first, all(stream.outer for stream in self._streams))
            with contextlib.suppress(OSError):
                if second and self._streams:
                    socket.send_fds(self._control, [answer], [stream.outermost.target for stream in self._streams])
                else:
                    self._control.send(answer)

    def _continue_at_input(self, descriptor: int) -> None:
        if self._standby:
            continue_at_input(descriptor)
