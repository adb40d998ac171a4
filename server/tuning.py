import gc
import resource
from contextlib import suppress


def allow_many_connections() -> None:
    """Every sender keeps one open, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def collect_garbage_less() -> None:
    """Heartbeats are thousands of small objects with no cycles, which by default set off a collection every 700."""
    gc.freeze()
    gc.set_threshold(50_000)
