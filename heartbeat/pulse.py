"""When each of the server's components last worked. The rules use it to tell our outage from a job's silence."""

import math
import time

from heartbeat import database, prepared
from heartbeat.models import ComponentHealth

INGEST = "ingest"
# These are no components. They say when a write was last refused for lack of room, when one was last tried as a test,
# and when some run's ping last waited too long.
DISK_FULL, TEST_WRITE, OVERLOADED = "disk_full", "test_write", "overloaded"
# Each web worker posts a pulse to itself every second. A longer gap than this was an outage.
OUTAGE_SECONDS = 10
# A disk counts as full for this long after it refused a write, which is longer than a client waits between tries.
FULL_SECONDS = 30
# Clocks that differ by no more than this agree.
SKEW_SECONDS = 3
# A running server records something within this time.
QUIET_SECONDS = 3

STORE_SQL = """INSERT INTO heartbeat_vital AS t (name, at, since) VALUES (%s, %s, %s) ON CONFLICT (name) DO UPDATE SET
    since = CASE WHEN t.at < excluded.at - %s THEN excluded.at ELSE t.since END,
    at = CASE WHEN t.at < excluded.at THEN excluded.at ELSE t.at END"""


def record(name: str, now: float) -> None:
    # A full disk may refuse every new row and still take this update, which would then hide the outage.
    report_full_disk(now)
    _store(name, now)


def report_full_disk(now: float) -> None:
    """Tell the other processes, if this one has met a full disk."""
    if database.found_full.is_set():
        _store(DISK_FULL, now)
        database.found_full.clear()


def _store(name: str, now: float) -> None:
    prepared.execute(STORE_SQL, [name, now, now, OUTAGE_SECONDS])


def listening(now: float) -> tuple[float, float]:
    """The latest unbroken stretch of time in which ingest is known to have worked.

    Count a job's silence from no earlier than its start, and up to no later than its end.
    """
    rows = {
        name: (since, at) for name, since, at in prepared.execute("SELECT name, since, at FROM heartbeat_vital", [])
    }
    since, at = rows.get(INGEST, (0.0, now))
    _, found_full = rows.get(DISK_FULL, (0.0, -math.inf))
    until = min(at, now)
    return max(since, min(found_full, until)), until


def last_found_full() -> float:
    return ComponentHealth.objects.filter(name=DISK_FULL).values_list("at", flat=True).first() or -math.inf


def seconds_overloaded(now: float) -> float:
    """For how long pings have been waiting too long, without a break. 0 if none is now."""
    lasting = ComponentHealth.objects.filter(name=OVERLOADED, at__gte=now - OUTAGE_SECONDS).first()
    return lasting.at - lasting.since if lasting else 0.0


def ages(now: float) -> dict[str, float]:
    components = ComponentHealth.objects.exclude(name__in=[DISK_FULL, TEST_WRITE, OVERLOADED])
    return {name: now - at for name, at in components.values_list("name", "at")}


def server_is_running() -> bool:
    """Whether a server is using this database. It watches for a change, so the two clocks need not agree."""
    before, deadline = ages(0), time.monotonic() + QUIET_SECONDS
    while before and time.monotonic() < deadline:
        time.sleep(0.1)
        if ages(0) != before:
            return True
    return False
