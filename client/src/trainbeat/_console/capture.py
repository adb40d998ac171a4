"""The job's side of the relay: putting it between the job and its output, and starting another if it dies."""

from __future__ import annotations

import array
import contextlib
import fcntl
import hashlib
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainbeat import _sockets as sockets
from trainbeat._console import direct, relay
from trainbeat._console.relay import fds, protocol, records, session
from trainbeat._console.relay.fds import has_identity
from trainbeat._errors import never_raises
from trainbeat._masking import known_secrets
from trainbeat._signals import start_thread

# Where this process's relay listens. A child that captures its own output has to use the same one.
ADDRESS = "_TRAINBEAT_RELAY"
START_TIMEOUT = 10.0
EXIT_TIMEOUT = 10.0  # seconds that an exit waits for its output to be read; the relay goes on after that
END_TIMEOUT = 0.5  # the same for the end of a run
CHECK_INTERVAL = 0.5
CHECKS_PER_WAKE = 10
TAP_BYTES = 2**18
# Programs that, as a container's first process, start one command and end with it.
FIRST_PROCESSES = {"sh", "bash", "dash", "zsh", "tini", "docker-init", "dumb-init", "catatonit"}


class Tap:
    """A copy of the output, for one run. Give `fd` and `info` to whoever reads it."""

    def __init__(self, capture: Capture, number: int, gets_nested: bool, **info: Any) -> None:
        self.number, self.gets_nested = number, gets_nested
        self.fd, self.write_end = fds.record_pipe(TAP_BYTES)
        self.is_left = False  # its run has failed, and it stays only for the traceback that follows
        self._capture, self._info, self._identity = capture, info, fds.identity(self.fd)
        self._secrets = known_secrets()

    @property
    def info(self) -> dict[str, Any]:
        return {**self._info, "secrets": sorted(known_secrets())}

    def end(self) -> None:
        """End the copy after what has been written so far."""
        self._capture.end_tap(self)

    @never_raises
    def end_run(self, status: str, is_read_on: bool) -> None:
        """End it with its run. If it `is_read_on` by a monitor, it waits for the traceback of a `with` that failed."""
        if self not in self._capture.taps or not self._capture.is_connected:
            return
        if status != "terminated" and fds.wait_for([], [1], 0):  # an ending must not wait for the output's reader
            flush_buffers()
        if status in ("failed", "terminated"):
            with contextlib.suppress(OSError):
                os.write(self.write_end, records.pack((time.time(), 0, records.FAILED, b"")))
        if status == "failed" and is_read_on:
            self.is_left = True
            self._capture.sync(END_TIMEOUT)
        else:
            self.end()

    def close(self) -> None:
        """Close this process's read end, once nobody here will read it."""
        descriptor, self.fd = self.fd, -1
        if has_identity(descriptor, self._identity):
            os.close(descriptor)

    @property
    def is_open(self) -> bool:
        return has_identity(self.fd, self._identity)

    def send_secrets(self) -> None:
        """Tell the reader of secrets that the job has set since, which it cannot find in its own environment."""
        with contextlib.suppress(OSError):
            for secret in known_secrets() - self._secrets:
                data = secret.encode(errors="replace")[: records.MAX_DATA]
                os.write(self.write_end, records.pack((time.time(), 0, records.SECRET, data)))
                self._secrets |= {secret}


class Stream:
    """A stand-in for stdout or stderr, or for both after 2>&1, where one channel keeps the two in order."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.descriptors = descriptors
        target = descriptors[0]
        source, self.sink = _terminal_like(target) if os.isatty(target) else os.pipe()
        self.identity = fds.identity(self.sink)
        self.number = records.stream_number(self.identity)
        self.expected = self.identity  # what the descriptors lead to while they are captured
        self.route: direct.Route | None = None
        self._terminal: tuple[int, tuple[int, int]] | None = None  # the source, which alone knows what is unread
        os.set_blocking(source, False)
        self.spare: socket.socket | None = None
        self.ends = [source, os.dup(target)]  # held only until a relay has them

    def hand_over(self, control: socket.socket) -> None:
        if not self.spare:
            other, self.spare = socket.socketpair()
            with other:
                socket.send_fds(other, [b"."], self.ends)
        ends, self.ends = self.ends, []
        try:
            _send(control, protocol.STREAM, *self.identity, [*ends, self.spare.fileno()])
        finally:
            _close_all(ends)

    def take_back(self) -> bool:
        """Get the source and the target again, unless the stream is over."""
        if self.spare and sys.platform == "linux":  # the standby needs them too, until the next relay has begun
            self.ends = protocol.peek_spare(self.spare)
        elif self.spare:
            self.ends, self.spare = protocol.take_spare(self.spare), None
        return bool(self.ends)

    def in_place(self) -> list[int]:
        """The descriptors that still lead here. The job may have redirected or closed them since."""
        return [descriptor for descriptor in self.descriptors if has_identity(descriptor, self.expected)]

    def open_route(self, target: int, copies: direct.Copies) -> None:
        if self.spare and os.isatty(self.sink):
            source, other = protocol.peek_spare(self.spare)
            os.close(other)
            self._terminal = (source, fds.identity(source))
        self.route = direct.Route(target, self.number, copies, self._is_behind)
        direct.add(self.expected, self.route)

    def close_route(self) -> None:
        route, terminal, self.route, self._terminal = self.route, self._terminal, None, None
        if route:
            route.close()
        if terminal and has_identity(*terminal):
            os.close(terminal[0])

    def _is_behind(self, descriptor: int) -> bool:
        """Whether some output is still in the stand-in, or has been read from it and not yet passed on."""
        if self.expected != self.identity:
            return False
        if terminal := self._terminal:
            is_unread = bool(fds.wait_for([terminal[0]], [], 0))
        else:
            is_unread = any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
        return is_unread or not self.spare or protocol.is_locked(self.spare, protocol.PASSING_ON)


class Capture:
    """Stand-ins for this process's stdout and stderr, with a relay behind them. Raises OSError if there is none."""

    def __init__(self, launch: str) -> None:
        merged = os.path.samestat(os.fstat(1), os.fstat(2))
        self.streams = [Stream([1, 2])] if merged else [Stream([1]), Stream([2])]
        self.taps: list[Tap] = []
        self.is_nested = False  # a parent's stand-ins were all that this process had
        self._address = os.environ.get(ADDRESS) or _address(launch)
        self._numbers = itertools.count(1)
        self._answered = 0
        self._targets: list[int] = []  # from the relay's answer
        self._copies = direct.Copies(self.wake)
        self._lock = threading.RLock()
        try:
            self._start()
            start_thread("relay", self._watch_relay)
        except BaseException:
            self.close_sinks()
            self._copies.close()
            for stream in self.streams:
                _close_all([*stream.ends, *(protocol.take_spare(stream.spare) if stream.spare else ())])
            raise
        os.environ[ADDRESS] = self._address

    def install(self, stand_ins: bool) -> None:
        """Capture this process's own stdout and stderr. Without `stand_ins`, only what Python writes to them."""
        if not stand_ins:
            for stream in self.streams:
                stream.expected = fds.identity(stream.descriptors[0])
        if sys.platform == "linux":
            self.sync(START_TIMEOUT, with_targets=True)
            targets, self._targets = self._targets, []
            if len(targets) == len(self.streams):
                for stream, target in zip(self.streams, targets):
                    stream.open_route(target, self._copies)
            else:  # a stream's reader has gone already
                _close_all(targets)
        if stand_ins:
            for stream in self.streams:
                for descriptor in stream.descriptors:
                    os.dup2(stream.sink, descriptor)
            self.close_sinks()

    def close_sinks(self) -> None:
        _close_all([stream.sink for stream in self.streams])

    @contextlib.contextmanager
    def muted(self, prompt: str) -> Iterator[None]:
        """Keep from the taps what C code writes to a terminal meanwhile, and give them this line in its place."""
        self.request(protocol.MUTE, True)
        try:
            if self.sync(EXIT_TIMEOUT) and self._copies.is_open:
                self._copies.put(self.streams[0].number, f"{prompt}\n".encode(errors="replace"))
            yield
        finally:
            self.request(protocol.MUTE, False)
            self.sync(END_TIMEOUT)

    @property
    def is_installed(self) -> bool:
        return self.is_connected and any(stream.in_place() for stream in self.streams)

    def open_tap(self, gets_nested: bool = False, **info: Any) -> Tap:
        with self._lock:
            self.taps.append(tap := Tap(self, next(self._numbers), gets_nested, **info))
            self.request(protocol.TAP, tap.number, gets_nested, [tap.write_end])
            self.sync(END_TIMEOUT)  # or the next output could pass before the relay has the tap
        return tap

    def end_tap(self, tap: Tap) -> None:
        with self._lock:
            if tap in self.taps and self.is_connected:
                self.taps.remove(tap)
                tap.send_secrets()
                self.request(protocol.END_TAP, tap.number)
                self.sync(END_TIMEOUT)
                os.close(tap.write_end)

    def request(self, kind: bytes, first: int = 0, second: int = 0, descriptors: Sequence[int] = ()) -> None:
        """Ask without waiting. If the relay has died, `_watch_relay` tells the next one what it needs."""
        with self._lock, contextlib.suppress(OSError):
            if self.is_connected:
                _send(self._control, kind, first, second, descriptors)

    def wake(self) -> None:
        """Have the relay look at its streams now. This takes no lock, since any `print` may call it."""
        with contextlib.suppress(OSError):
            if self.is_connected:
                _send(self._control, protocol.WAKE, 0, 0, ())

    def sync(self, timeout: float, with_targets: bool = False) -> bool:
        """Wait until all that was written so far has been passed on, and say whether it has."""
        deadline = time.monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            return False
        try:
            self.request(protocol.SYNC, number := next(self._numbers), with_targets)
            while self._answered < number and self.is_connected and time.monotonic() < deadline:
                if fds.wait_for([self._control.fileno()], [], 0.05):
                    answer, targets, _, _ = socket.recv_fds(self._control, protocol.ANSWER.size, 2 * with_targets)
                    for target in targets:
                        os.set_inheritable(target, False)
                    self._targets += targets
                    if not answer:
                        return False
                    self._answered, self.is_nested = protocol.ANSWER.unpack(answer)
            return self._answered >= number
        except OSError:
            return False
        finally:
            self._lock.release()

    def uninstall(self) -> None:
        """Give the process its own stdout and stderr back, so that all it prints is there when it has exited."""
        with self._lock:
            for tap in self.taps if self.is_connected else ():
                tap.send_secrets()
            if self.is_installed and self.sync(EXIT_TIMEOUT):
                for stream in self.streams:
                    if stream.expected == stream.identity and stream.take_back():
                        for descriptor in stream.in_place():
                            os.dup2(stream.ends[1], descriptor)
                        _close_all(stream.ends)
                        stream.ends = []

    def forget(self) -> None:
        """Let go in a forked child. It goes on writing to the stand-ins, as part of its parent's output."""
        if self.is_connected:
            self._control.close()
            for stream in self.streams:
                if stream.spare:
                    stream.spare.close()
            _close_all([tap.write_end for tap in self.taps])
        for stream in self.streams:
            stream.close_route()
        self._copies.close()
        self.taps, self._lock = [], threading.RLock()

    @property
    def is_connected(self) -> bool:
        """False too if the job has closed every descriptor, since their numbers may be its own files' by now."""
        if self._control.fileno() >= 0 and not has_identity(self._control.fileno(), self._control_identity):
            for each in (self._control, *(stream.spare for stream in self.streams if stream.spare)):
                each.detach()
        return self._control.fileno() >= 0

    def _start(self) -> None:
        for _ in range(3):  # a relay may be exiting just as this process finds it
            began = time.monotonic()
            self._hand_over(_connect(self._address))
            if self.sync(START_TIMEOUT):
                return
            self._control.close()
            if time.monotonic() > began + START_TIMEOUT or not all(self._take_back()):
                break
        raise OSError("the process that passes it on does not answer")

    def _take_back(self) -> list[bool]:
        return [stream.take_back() for stream in self.streams]

    def _hand_over(self, control: socket.socket) -> None:
        self._control, self._control_identity = control, fds.identity(control.fileno())
        control.setblocking(False)
        self.request(protocol.COPIES, descriptors=self._copies.ends)
        for stream in self.streams:
            with contextlib.suppress(ConnectionError):
                if stream.ends:
                    stream.hand_over(control)
        for tap in self.taps:
            self.request(protocol.TAP, tap.number, tap.gets_nested, [tap.write_end])

    @never_raises
    def _watch_relay(self) -> None:
        checks = itertools.count(1)
        while self.is_connected:
            poll = select.poll()
            poll.register(self._control, select.POLLHUP)
            is_gone = poll.poll(CHECK_INTERVAL * 1000)
            with self._lock:
                if not self.is_connected:
                    return
                if is_gone:
                    self._replace_relay()
                    continue
                if next(checks) % CHECKS_PER_WAKE == 0:
                    self.wake()  # for a relay that was stopped while the job was already waiting for it
                for stream in self.streams:
                    if stream.route and not (stream.spare and protocol.goes_on(stream.spare)):  # the job closed it
                        stream.close_route()
                for tap in self.taps:
                    tap.send_secrets()

    def _replace_relay(self) -> None:
        """The job's output has waited in the stand-ins since the relay died, and a new one goes on from there."""
        self._control.close()
        for stream, goes_on in zip(self.streams, going_on := self._take_back()):
            if not goes_on:
                stream.close_route()
        if not any(going_on):  # it did not die: the streams have ended
            _close_all([tap.write_end for tap in self.taps])
            self.taps = []
            return
        # The kernel drops a SIGCHLD only if this thread would take it. Else it cuts a write of the job's short.
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        try:
            self._hand_over(_connect(self._address))
        except OSError:  # no process to be had, so a thread does its work
            for stream in self.streams:
                if stream.expected == stream.identity:  # a process cannot see its own lock
                    stream.close_route()
            ours, theirs = socket.socketpair()
            start_thread("relay", session.Session(theirs).run)
            self._hand_over(ours)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.sync(END_TIMEOUT)


def flush_buffers() -> None:
    """Write what Python and C still hold of the job's output, as the exit is about to."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if stream:
                stream.flush()
    with contextlib.suppress(ImportError, OSError, ValueError):
        import ctypes

        libc = ctypes.CDLL(None)
        libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))


def ends_its_container() -> bool:
    """Whether every other process is killed the moment this one has gone, the relay among them."""
    if os.getppid() != 1:
        return os.getpid() == 1
    try:  # an orphan has that parent too, but not the container's own output; a shell on a terminal stays
        is_main = os.path.samestat(os.fstat(1), os.stat("/proc/1/fd/1")) and not os.isatty(0)
        return is_main and Path("/proc/1/comm").read_text(errors="replace").strip() in FIRST_PROCESSES
    except OSError:
        return False


def _terminal_like(target: int) -> tuple[int, int]:
    """The two ends of a new terminal. The job has to keep one, or it would drop its colours and bars."""
    source, sink = os.openpty()
    with contextlib.suppress(OSError, termios.error):
        mode = termios.tcgetattr(target)
        mode[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
        termios.tcsetattr(sink, termios.TCSANOW, mode)
        fcntl.ioctl(sink, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
        os.fchmod(sink, 0o200)  # `less` opens stderr's terminal to read keys, and takes /dev/tty if it may not
    return source, sink


def _address(launch: str) -> str:
    """A name that the ranks which one launcher has started on this host agree on, and no other container has."""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    key = (os.geteuid(), namespace, os.getppid(), launch)
    return f"trainbeat-relay-2-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


def _connect(address: str) -> socket.socket:
    """A connection to the relay at this address, or else to a new one. Only Linux has such addresses."""
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError, ConnectionError, BlockingIOError, socket.timeout):
            return sockets.connect_or_start(f"\0{address}", lambda listener: _start_relay(listener.fileno()))
    return _start_relay(subprocess.DEVNULL)


def _start_relay(listener: int) -> socket.socket:
    # In a bundled program, `sys.executable` would start the job again.
    if getattr(sys, "frozen", False) or "py" not in os.path.basename(sys.executable or "").lower():
        raise OSError("there is no Python to start a process with")
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(True)  # whatever default timeout the job has set
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", "-B", "-c", relay.MAIN, os.path.dirname(__file__)],
                stdin=theirs.fileno(),
                stdout=listener,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # out of reach of Ctrl-C, and of a launcher that kills a rank's group
                timeout=START_TIMEOUT,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            ours.close()
            raise OSError(f"cannot start the process that passes it on ({type(error).__name__})") from None
    return ours


def _send(control: socket.socket, kind: bytes, first: int, second: int, descriptors: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    # A job may have made SIGPIPE fatal again.
    control.sendmsg([protocol.REQUEST.pack(kind, first, second)], rights, getattr(socket, "MSG_NOSIGNAL", 0))


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
