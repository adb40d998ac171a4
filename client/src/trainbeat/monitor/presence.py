"""What a rank's process sets up, once, so that a monitor can see it die, see it freeze, and ask for its stack."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import signal
import threading
import time
from pathlib import Path
from typing import Callable

from trainbeat._console.relay.fds import has_identity, identity
from trainbeat._errors import never_raises
from trainbeat._os_patches import before_os_exit
from trainbeat._signals import FAULTS, sigterm, start_thread
from trainbeat.monitor.protocol import Json, Page, memory_file

TICK_SECONDS = 0.5
# The signals on which faulthandler writes stacks. stacks.py says which is sent when.
OWN_STACK = int(signal.SIGURG)
ALL_STACKS = getattr(signal, "SIGRTMAX", 0) - 5  # the wrapper imports this on macOS too

_current: Presence | None = None
_registered: set[int] = set()  # the signals that have our handlers; a forked child inherits them


def presence() -> Presence:
    global _current
    _current = _current or Presence()
    return _current


class Presence:
    def __init__(self) -> None:
        self.job: object = None  # its first run's key to a monitor, which its later runs use too
        self.pages: dict[Page, Callable[[], Json]] = {}  # of the open runs, each with the source of its status
        # faulthandler writes to this file. The kernel releases the lock on it as the process dies, and a forked child
        # does not inherit it. So the monitor waits for that, rather than for a socket that a data loader may hold open.
        self.file = memory_file()
        fcntl.lockf(self.file, fcntl.LOCK_EX)
        self._descriptors = {"file": self.file, **dict(zip(("signals_in", "signals_out"), sigterm.pipe()))}
        with contextlib.suppress(AttributeError, OSError):  # before Linux 5.3
            self._descriptors["pidfd"] = os.pidfd_open(os.getpid())
        self._identities = {descriptor: identity(descriptor) for descriptor in self._descriptors.values()}
        self._reports_crashes = False
        self._register_handlers()
        before_os_exit(_note_exit_code)
        self.ticker = start_thread("tick", self._tick).native_id

    def owns(self, descriptor: int) -> bool:
        return has_identity(descriptor, self._identities[descriptor])

    @property
    def descriptors(self) -> dict[str, int]:
        """What a monitor needs, by name."""
        if not all(map(self.owns, self._identities)):
            raise RuntimeError("the job has closed the client's files")
        return self._descriptors

    def _register_handlers(self) -> None:
        """Take only the signals that nothing else in the process handles."""
        status = Path("/proc/self/status").read_text(errors="replace")
        caught = int(status.partition("SigCgt:")[2].split()[0], 16) if "SigCgt:" in status else -1

        def is_free(number: int) -> bool:
            return signal.getsignal(number) == signal.SIG_DFL and (
                number in _registered or not caught >> number - 1 & 1
            )

        for number in filter(is_free, (OWN_STACK, ALL_STACKS)):
            faulthandler.register(number, self.file, all_threads=number == ALL_STACKS)
            _registered.add(number)
        if not faulthandler.is_enabled() and all(map(is_free, FAULTS)):
            faulthandler.enable(self.file, all_threads=False)
            self._reports_crashes = True

    def _tick(self) -> None:
        """This thread waits for nothing but the GIL, so a count that stands still means that C code is holding it."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {ALL_STACKS} & _registered)
        while True:
            time.sleep(TICK_SECONDS)
            if self._reports_crashes and not self.owns(self.file):
                self._reports_crashes = False
                faulthandler.disable()
            for page in self.pages.copy():
                page.numbers[Page.TICKS] += 1
                self.publish(page)

    @never_raises
    def publish(self, page: Page) -> None:
        if status := self.pages.get(page):
            # The job may have taken one of the signals since.
            ours = [number for number in _registered if signal.getsignal(number) == signal.SIG_DFL]
            page.write(Page.STATUS, {**status(), "stack_signals": ours})


def thread_ids(ident: int) -> tuple[int | None, int | None]:
    """Python's and the kernel's id of a thread, or of the main thread if that one has ended."""
    main = threading.main_thread()
    thread = next((each for each in threading.enumerate() if each.ident == ident), main)
    return thread.ident, os.getpid() if thread is main else thread.native_id


def _note_exit_code(status: object) -> None:
    """An older kernel may forget the code of `os._exit` too soon, and a clean exit would pass for a kill."""
    if _current and isinstance(status, int):
        for page in _current.pages.copy():
            page.numbers[Page.EXIT_CODE] = status & 0xFF


def _after_fork() -> None:
    """A forked child is no rank, so the stack of its crash must not go into the rank's file."""
    global _current
    parent, _current = _current, None
    if parent and parent.owns(parent.file):
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), parent.file, inheritable=False)


os.register_at_fork(after_in_child=_after_fork)
