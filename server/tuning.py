import ctypes
import gc
import platform
import resource
from contextlib import suppress

M_ARENA_MAX = -8  # from glibc's malloc.h


def allow_many_connections() -> None:
    """Every sender keeps one open, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def collect_garbage_less() -> None:
    """Heartbeats are thousands of small objects with no cycles, which by default set off a collection every 700."""
    gc.freeze()
    gc.set_threshold(50_000)


def share_one_heap() -> None:
    """For threads that start later. glibc would give each its own, which stays as large as its largest task."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
