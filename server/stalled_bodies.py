"""Hanging up on a request whose body has stopped arriving, which granian would wait for forever.

A job that is suspended, hangs or loses its node in mid-request would otherwise keep one of the few web threads.
Only the end of its connection ends the read: leaving the read to another thread and replying freezes the worker.
"""

import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 10
# Of Linux's tcp_info: the milliseconds since data was last sent, and last received.
QUIET = struct.Struct("44xI4xI")

_reading: dict["WatchedInput", float] = {}  # since when


class WatchedInput:
    """Stands in for `wsgi.input`."""

    def __init__(self, stream: IO[bytes], peer: str) -> None:
        self._stream, self.peer = stream, peer

    def read(self, *size: int) -> bytes:
        return self._watched(self._stream.read, size)

    def readline(self, *size: int) -> bytes:
        return self._watched(self._stream.readline, size)

    def _watched(self, read: Callable[..., bytes], size: tuple[int, ...]) -> bytes:
        _reading[self] = time.monotonic()
        try:
            return read(*size)
        finally:
            del _reading[self]


def start(port: int) -> None:
    threading.Thread(target=_keep_watching, args=(port,), name="stalled-bodies", daemon=True).start()


def _keep_watching(port: int) -> None:
    while True:
        time.sleep(1)
        overdue = time.monotonic() - PATIENCE_SECONDS
        if peers := {body.peer for body, since in _reading.copy().items() if since < overdue}:
            with suppress(OSError):
                _hang_up(peers, port)


def _hang_up(peers: set[str], port: int) -> None:
    """granian tells a request's address but not its connection, so all the quiet ones from that address go."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # not a connection, or closed since
            connection = socket.socket(fileno=int(descriptor))
            try:
                if _is_quiet(connection, port) and (peer := connection.getpeername()[0]) in peers:
                    # Both ways: a 400 for the half that came would tell the client not to send it again.
                    connection.shutdown(socket.SHUT_RDWR)
                    logger.warning("Hung up on %s, where a request's body stopped arriving", peer)
            finally:
                connection.detach()  # granian's to close


def _is_quiet(connection: socket.socket, port: int) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6) or connection.getsockname()[1] != port:
        return False
    quiet_ms = QUIET.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, QUIET.size))
    return min(quiet_ms) >= 1000 * PATIENCE_SECONDS
