"""Lets Python's own `sys.stdout` and `sys.stderr` write past the relay, which gets only a copy.

So a printed line is in its file when `print` returns, as it is without Trainbeat: no kill can lose it, and the lines of
several ranks keep their order. The relay also need not wake for each line. C code and child processes cannot be
followed in this way, and go through the relay. While some of their output is on its way, Python's follows it there.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import time
from typing import Any, Callable

from trainbeat._console.files import raw_streams
from trainbeat._console.relay import fds, records

PIPE_BYTES = 2**18
ROOM_WAIT = 1.0  # seconds that a write waits for the relay to make room for its copy, before copies are left out

_routes: dict[tuple[int, int], Route] = {}  # by the identity of what stdout or stderr leads to
_patched: list[Any] = []


class Copies:
    """The pipe that carries the copies. This process keeps its read end too, for the next relay if one dies."""

    def __init__(self, wake_relay: Callable[[], None]) -> None:
        self.ends = fds.record_pipe(PIPE_BYTES)
        self._identity = fds.identity(self.ends[1])
        self._wake_relay = wake_relay
        self._left_out: dict[int, tuple[int, bool]] = {}  # by stream: the lines, and whether the last was whole

    @property
    def is_open(self) -> bool:
        return fds.has_identity(self.ends[1], self._identity)

    def put(self, stream: int, data: bytes) -> None:
        now = time.time()
        for start in range(0, len(data), records.MAX_DATA):
            part, gap = data[start : start + records.MAX_DATA], self._left_out.get(stream)
            if gap and self._write(records.pack_cut(stream, *gap), wait=False):
                self._left_out.pop(stream, None)
                gap = None
            if gap or not self._write(records.pack((now, stream, records.OUTPUT, part)), wait=not self._left_out):
                self._left_out[stream] = ((gap[0] if gap else 0) + part.count(b"\n"), part.endswith(b"\n"))

    def _write(self, packed: bytes, wait: bool) -> bool:
        try:
            return bool(os.write(self.ends[1], packed))
        except BlockingIOError:
            self._wake_relay()
            return wait and bool(fds.wait_for([], [self.ends[1]], ROOM_WAIT)) and self._write(packed, wait=False)

    def close(self) -> None:
        for end in self.ends:
            if fds.has_identity(end, self._identity):
                os.close(end)


class Route:
    """The way from one stream straight to the terminal, pipe or file that the job had."""

    def __init__(self, target: int, stream: int, copies: Copies, is_behind: Callable[[int], bool]) -> None:
        """It takes over `target`. `is_behind` says whether output for a descriptor is still on its way."""
        self.write = io.FileIO(target, "w", closefd=False).write
        self.unwritten = b""  # the end of the last write, if that was cut short; it has been copied already
        self._target, self._identity = target, fds.identity(target)
        self._stream, self._copies, self._is_behind = stream, copies, is_behind

    def is_clear(self, descriptor: int) -> bool:
        # The job may have closed every descriptor, and their numbers may be its own files' by now.
        is_open = fds.has_identity(self._target, self._identity) and self._copies.is_open
        return is_open and not self._is_behind(descriptor)

    def copy(self, data: bytes) -> None:
        self._copies.put(self._stream, data.removeprefix(self.unwritten))

    def close(self) -> None:
        """Let the reader of a pipe have its end. The number stays taken, since another thread may be about to write."""
        if fds.has_identity(self._target, self._identity):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._target, inheritable=False)
        self._identity = (0, 0)


def add(identity: tuple[int, int], route: Route) -> None:
    """Send this way what Python writes to a descriptor of this identity."""
    _routes[identity] = route
    for raw in raw_streams():
        if "write" not in vars(raw):
            raw.write = functools.partial(write, raw)  # the layers above call it by name
            _patched.append(raw)


def remove_all() -> None:
    while _patched:
        with contextlib.suppress(AttributeError):
            del _patched.pop().write
    while _routes:
        _routes.popitem()[1].close()


def write(raw: io.FileIO, data: Any) -> int | None:
    try:
        route = _routes.get(fds.identity(descriptor := raw.fileno()))
        if route and route.is_clear(descriptor):
            route.copy(data := memoryview(data).tobytes())
        else:
            route = None
    except (OSError, ValueError, TypeError, RecursionError):  # the write itself raises what the job would have seen
        route = None
    # Python handles signals after a call, but not after an unpacking. A KeyboardInterrupt between the write and the
    # return would make the buffer above write the same bytes again.
    [count] = map(route.write, [data]) if route else map(io.FileIO.write, [raw], [data])
    if route:
        route.unwritten = data[count or 0 :]
    return count
