"""Pipes, sockets and files, as both the job and the relay handle them."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import signal
import socket
import struct
import sys

from .records import MAX_READ

if sys.platform != "win32":  # where `trainbeat tail` imports this, and uses none of what needs it
    import fcntl

F_SETPIPE_SZ = 1031  # `fcntl` has it from Python 3.10


def record_pipe(size: int) -> tuple[int, int]:
    """A pipe at which neither end waits, of this size if the system allows it."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(ends[0], F_SETPIPE_SZ, size)
    return ends


def identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev % 2**64, status.st_ino


def has_identity(descriptor: int, expected: tuple[int, int]) -> bool:
    """False once the job has closed the descriptor, since its number may then be one of the job's own files."""
    try:
        return identity(descriptor) == expected
    except OSError:
        return False


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def wait_for(readers: list[int], writers: list[int], timeout: float | None) -> set[int]:
    """The descriptors that are ready. `select` fails past 1,024 descriptors, and macOS cannot `poll` a terminal."""
    if sys.platform == "darwin":
        return set(itertools.chain(*select.select(readers, writers, [], timeout)))
    poll = select.poll()
    for descriptor in readers:
        poll.register(descriptor, select.POLLIN)
    for descriptor in writers:
        poll.register(descriptor, select.POLLOUT)
    return {descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)}


def read_all(source: int) -> tuple[bytes, bool]:
    """All that is there, and whether the stream is over."""
    data = b""
    try:
        while len(data) < MAX_READ:
            if not (more := os.read(source, 2**16)):
                return data, True
            data += more
    except BlockingIOError:
        pass
    except OSError:  # a closed terminal raises rather than give an empty read
        return data, True
    return data, False


def write_all(target: int, data: bytes) -> bool:
    """Write the data, and say whether anyone still reads it."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:
            wait_for([], [target], None)
        except ConnectionError:  # closing the source tells the job, as it would have been told
            return False
        except OSError:  # a full disk loses this output, and must not kill the job with SIGPIPE
            break
    return True


def continue_at_input(descriptor: int) -> None:
    """Have the kernel send SIGCONT at each write, so that this process wakes from a stop without the job's help."""
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGCONT)
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)
