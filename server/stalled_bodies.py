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
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 10
# Of Linux's tcp_info: the milliseconds since data was last sent, and last received.
QUIET = struct.Struct("44xI4xI")

_reading: dict["WatchedInput", float] = {}  # since when


class CutShort(BaseException):
    """Half a form or log must not pass for the whole. Not an Exception, which Django would answer with 500."""


class WatchedInput:
    """Stands in for `wsgi.input`, whose reads just come back short when the connection ends."""

    def __init__(self, environ: dict[str, Any]) -> None:
        self._stream, self.peer = environ["wsgi.input"], environ["REMOTE_ADDR"]
        self._missing = int(environ.get("CONTENT_LENGTH") or 0)
        self.given_up = False  # the only sign that a chunked body, which has no length, was cut

    def read(self, size: int | None = None) -> bytes:
        _reading[self] = time.monotonic()
        try:
            data: bytes = self._stream.read(size)
        finally:
            del _reading[self]
        self._missing -= len(data)
        if (size is None or len(data) < size) and (self._missing > 0 or self.given_up):
            raise CutShort
        return data

    def readline(self, size: int = -1) -> bytes:
        line = bytearray()
        while len(line) != size and not line.endswith(b"\n") and (byte := self.read(1)):
            line += byte
        return bytes(line)


def refuse(start_response: Any) -> list[bytes]:
    """Not 400, which would tell a client not to send it again."""
    start_response("408 Request Timeout", [("Content-Type", "application/json")])
    return [b'{"detail": "Only part of the body arrived. Send it again."}']


def start(port: int) -> None:
    threading.Thread(target=_keep_watching, args=(port,), name="stalled-bodies", daemon=True).start()


def _keep_watching(port: int) -> None:
    while True:
        time.sleep(1)
        overdue = time.monotonic() - PATIENCE_SECONDS
        if bodies := [body for body, since in _reading.copy().items() if since < overdue]:
            with suppress(OSError):
                _hang_up(bodies, port)


def _hang_up(bodies: list[WatchedInput], port: int) -> None:
    """granian tells a request's address but not its connection, so all the quiet ones from that address go."""
    peers = {body.peer for body in bodies}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # not a connection, or closed since
            connection = socket.socket(fileno=int(descriptor))
            try:
                if _is_quiet(connection, port) and (peer := connection.getpeername()[0]) in peers:
                    for body in bodies:
                        body.given_up |= body.peer == peer
                    connection.shutdown(socket.SHUT_RDWR)
                    logger.warning("Closed a silent connection from %s, since a body from there has stalled", peer)
            finally:
                connection.detach()  # granian's to close


def _is_quiet(connection: socket.socket, port: int) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6) or connection.getsockname()[1] != port:
        return False
    quiet_ms = QUIET.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, QUIET.size))
    return min(quiet_ms) >= 1000 * PATIENCE_SECONDS
