"""What a job asks of the relay, and the spare ends of a stream, by which its output outlasts the relay."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import struct
import sys

if sys.platform != "win32":  # where `trainbeat tail` imports this, and uses none of what needs it
    import fcntl

# A request is its kind and two numbers. The relay answers SYNC, once it has passed on all that was written before.
REQUEST = struct.Struct("!cQQ")
STREAM = b"s"  # the device and inode that the job writes to; with the source, the target and the spare
COPIES = b"c"  # with both ends of the pipe that has records of what the job has written past the relay
TAP = b"t"  # the tap's number, and whether it also gets nested streams; with its write end
END_TAP = b"e"  # the tap's number
RELEASE = b"r"  # close the targets that are pipes, and discard what is written for them from now on
MUTE = b"m"  # whether to keep what is written to a terminal from the taps, since it echoes what the user types
SYNC = b"y"  # a number for the answer, and whether that should bring each stream's last target
WAKE = b"w"
ANSWER = struct.Struct("!Q?")  # that number, and whether every stream is nested

# Locks on bytes of a stream's spare (see `take_spare`), which the kernel releases if their holder dies.
PASSING_ON = 0  # held from a read of the source until that output has reached the target
SERVED = 1  # held by the relay, once it has begun to read
FLOCK = struct.Struct("hhqqi4x")


def lock(spare: socket.socket, byte: int, held: bool = True) -> None:
    with contextlib.suppress(OSError):
        fcntl.lockf(spare, fcntl.LOCK_EX if held else fcntl.LOCK_UN, 1, byte)


def is_locked(spare: socket.socket, byte: int) -> bool:
    """Whether another process has this lock, or the system cannot tell. Only for Linux."""
    try:
        holder = fcntl.fcntl(spare, fcntl.F_GETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        return bool(FLOCK.unpack(holder)[0] != fcntl.F_UNLCK)
    except (OSError, ValueError):
        return True


def peek_spare(spare: socket.socket) -> list[int]:
    """Like `take_spare`, but the socket keeps the two as well. Only for Linux."""
    rights = spare.recvmsg(1, socket.CMSG_SPACE(8), socket.MSG_PEEK | getattr(socket, "MSG_CMSG_CLOEXEC", 0))[1]
    return list(array.array("i", rights[0][2])) if rights else []


def goes_on(spare: socket.socket) -> bool:
    """Whether the stream has not ended."""
    return bool(spare.recv(1, socket.MSG_PEEK))


def take_spare(spare: socket.socket) -> list[int]:
    """Take a stream's spare source and target out of the socket that holds them. Empty if they have been taken.

    The job needs them if the relay dies. Held in a socket, they keep the stream open until then, and the relay can
    still close them for every process when the stream ends.
    """
    with spare:
        descriptors = socket.recv_fds(spare, 1, 2)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors
