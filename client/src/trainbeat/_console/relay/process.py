"""The relay's process, with a session for each connection, and the standby that it forks."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import stat
import sys
import threading
import time

from .fds import continue_at_input, is_own_user, read_all, wait_for, write_all
from .protocol import PASSING_ON, REQUEST, SERVED, goes_on, is_locked, lock, peek_spare, take_spare
from .records import pack_cut, stream_number
from .session import POLL, Session

STANDBY_WAIT = 1.0  # seconds that the job has to replace a dead relay, before the standby passes its output on


def stand_by(relay: socket.socket) -> None:
    """Wait in a second process for the relay's death, and pass the output on until the job has started another.

    The job needs the GIL for that. C code that holds it, and fills a stream meanwhile, would wait for ever.
    """
    continue_at_input(relay.fileno())
    streams: dict[socket.socket, tuple[int, int]] = {}  # by spare: the stream's number, and the copies' write end
    while (received := socket.recv_fds(relay, REQUEST.size, 2))[0]:
        for over in [spare for spare in streams if not goes_on(spare)]:
            os.close(streams.pop(over)[1])
            over.close()
        spare, copies = received[1]
        streams[socket.socket(fileno=spare)] = (stream_number(REQUEST.unpack(received[0])[1:]), copies)
    if any(map(goes_on, streams)):
        time.sleep(STANDBY_WAIT)
        for each, (number, copies) in streams.items():
            threading.Thread(target=_pass_on_until_served, args=(each, number, copies)).start()


def _pass_on_until_served(spare: socket.socket, number: int, copies: int) -> None:
    ends = peek_spare(spare)
    while goes_on(spare) and not is_locked(spare, SERVED):
        lock(spare, PASSING_ON)
        data, is_over = read_all(ends[0])
        if data:
            with contextlib.suppress(OSError):
                os.write(copies, pack_cut(number, data.count(b"\n"), data.endswith(b"\n")))
        if not write_all(ends[1], data) or is_over:
            ends += take_spare(spare)
            break
        lock(spare, PASSING_ON, held=False)
        wait_for([ends[0]], [], POLL)
    for descriptor in ends:
        os.close(descriptor)


def main() -> None:
    """Serve the connection on stdin, and any that come to the socket on stdout."""
    # A scheduler signals every process of a job, and the job prints as it shuts down.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}:
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if os.fork():  # a job that waits for its children, or kills them, must not find this one
        os._exit(0)
    standby, relay = socket.socketpair()
    with contextlib.suppress(BlockingIOError), relay:  # with no process to be had, it does without
        if sys.platform == "linux" and not os.fork():
            standby.close()
            os.closerange(0, 2)
            return stand_by(relay)
    standby.setblocking(False)
    connections: set[socket.socket] = set()
    changing = threading.Lock()

    def serve(connection: socket.socket) -> None:
        try:
            Session(connection, standby).run()
        finally:
            with changing:
                connections.remove(connection)
                if not connections:
                    os._exit(0)

    def start(connection: socket.socket) -> None:
        with changing:
            try:
                threading.Thread(target=serve, args=(connection,)).start()
                connections.add(connection)
            except RuntimeError:  # no thread to be had
                connection.close()

    start(socket.socket(fileno=0))
    listener = socket.socket(fileno=1) if connections and stat.S_ISSOCK(os.fstat(1).st_mode) else None
    while listener:
        if is_own_user(connection := listener.accept()[0]):
            start(connection)
        else:
            connection.close()
