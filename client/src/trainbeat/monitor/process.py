"""What the kernel tells of a rank's process: whether it lives, how it ended, and what it has used."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time

from trainbeat.monitor.protocol import Json

# Fields of /proc/PID/stat, counted from the one after the command's name.
STATE, FLAGS, USER_TICKS, SYSTEM_TICKS, EXIT_STATUS = 0, 6, 11, 12, 49
EXITING = 0x4  # among the flags
# From linux/pidfd.h. Since Linux 6.15 this gives the exit status even after the parent has collected it.
PIDFD_GET_INFO, PIDFD_INFO_EXIT, PIDFD_INFO = 0xC040FF0B, 0x8, struct.Struct("Q52xi")
MAX_DUMP_BYTES = 2**20


class Process:
    def __init__(self, hello: Json, descriptors: dict[str, int]) -> None:
        """It takes over the descriptors, which presence.py describes."""
        self.pid: int = hello["pid"]
        self.ticker: int = hello["ticker"]  # the thread that counts while it can get the GIL
        self.is_our_child = hello["parent"] == os.getpid()
        self.reported = threading.Event()  # it has gone, and the server has been told if there is anything to tell
        self.dumping = threading.Lock()  # its runs share one file for stacks
        self._descriptors = descriptors

    def close(self) -> None:
        descriptors, self._descriptors = self._descriptors, dict.fromkeys(self._descriptors, -1)
        for descriptor in descriptors.values():
            os.close(descriptor)

    def wait(self) -> None:
        """Wait until it dies, replaces its program or closes all its files."""
        fcntl.lockf(self._descriptors["file"], fcntl.LOCK_SH)

    def has_gone(self) -> bool:
        try:
            fcntl.lockf(self._descriptors["file"], fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (OSError, ValueError):
            return self.reported.is_set()
        return True

    def has_died(self) -> bool:
        """After `wait`: whether the process is over, rather than going on as another program."""
        stat = self._stat()
        return not stat or bool(int(stat[FLAGS]) & EXITING)

    def exit_code(self) -> int | None:
        """As `subprocess` gives it, with a signal as a negative number. None if it can no longer be found out."""
        if len(stat := self._stat()) > EXIT_STATUS:
            status = int(stat[EXIT_STATUS])
            if status or self.read("io"):  # the kernel gives 0 to those who may not see it, and hides `io` from them
                return os.waitstatus_to_exitcode(status)
        with contextlib.suppress(OSError, KeyError):
            info = fcntl.ioctl(self._descriptors["pidfd"], PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
            known, status = PIDFD_INFO.unpack(info)
            if known & PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has suspended it."""
        return self._stat()[:1] in (["T"], ["t"])

    def has_unread_sigterm(self) -> bool:
        """Whether it got a SIGTERM that its Python has had no chance to handle."""
        try:
            numbers = os.read(self._descriptors["signals_in"], 4096)
            os.write(self._descriptors["signals_out"], numbers)  # the rank may yet come to read them
        except OSError:
            return False
        return signal.SIGTERM in numbers

    def counters(self) -> dict[str, float]:
        """Its CPU time and I/O so far. The I/O is that of `read` and `write` calls, so network file systems count."""
        counters: dict[str, float] = {"seconds": time.monotonic()}
        if stat := self._stat():
            counters["cpu_seconds"] = (int(stat[USER_TICKS]) + int(stat[SYSTEM_TICKS])) / os.sysconf("SC_CLK_TCK")
        if "rchar" in (io := self.fields("io")):
            counters.update(read_bytes=int(io["rchar"]), write_bytes=int(io["wchar"]))
        return counters

    def take_dump(self) -> str:
        """What faulthandler has written in it since the last call."""
        try:
            file = self._descriptors["file"]
            text = os.pread(file, MAX_DUMP_BYTES, 0)
            os.ftruncate(file, 0)
            os.lseek(file, 0, os.SEEK_SET)  # the rank's descriptor has the same position
        except OSError:
            return ""
        return text.decode(errors="replace")

    def read(self, name: str) -> str:
        """One of its files in /proc, or "" if that cannot be read."""
        try:
            with open(f"/proc/{self.pid}/{name}", "rb", buffering=0) as file:  # text mode takes twice as long
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def fields(self, name: str) -> dict[str, str]:
        lines = (line.partition(":") for line in self.read(name).splitlines())
        return {key: value.strip() for key, _, value in lines}

    def _stat(self) -> list[str]:
        return self.read("stat").rpartition(")")[2].split()
