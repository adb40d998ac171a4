"""The local sockets at which a host's ranks find their monitor and their relay.

An address is in Linux's abstract namespace: it leaves no file behind, and just one process can bind it.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import time
from typing import Callable

from trainbeat._console.relay.fds import is_own_user

CONNECT_TIMEOUT = 0.1


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.setblocking(True)  # whatever default timeout the job has set
        listener.bind(address)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(CONNECT_TIMEOUT)
        connection.connect(address)
        check_peer(connection)
    except OSError:
        connection.close()
        raise
    return connection


def check_peer(connection: socket.socket) -> None:
    """Raise PermissionError if the other end is another user's. An abstract socket has no permissions of its own."""
    if not is_own_user(connection):
        raise PermissionError("the socket's other end belongs to another user")


def connect_or_start(address: str, start: Callable[[socket.socket], socket.socket | None]) -> socket.socket:
    """A connection to the process at this address. The rank that binds the address calls `start` with the listener.

    `start` may give a connection that it has made with the new process.
    """
    for _ in range(100):
        with contextlib.suppress(ConnectionRefusedError):
            return connect(address)
        try:
            with listen(address) as listener:
                return start(listener) or connect(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.005)  # another rank has bound it, and is about to listen
    return connect(address)
