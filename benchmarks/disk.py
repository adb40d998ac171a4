"""Bytes on disk for a float32-born point: the whole database's growth, with inbox, indexes and dead rows."""

import math
import time
from contextlib import ExitStack

from benchmarks.load import NAMES, flood
from benchmarks.trackers import MLflow, Trainbeat, database_bytes
from tests.support.services import Postgres

RUNS = 4
VACUUM_SECONDS = 35  # the server vacuums its inbox every 30 s; nothing is vacuumed by hand


def growth(tracker: Trainbeat | MLflow, steps: int, batch: int) -> None:
    empty, points = database_bytes(tracker.database), RUNS * steps * len(NAMES)

    def report(when: str) -> None:
        size = (database_bytes(tracker.database) - empty) / points
        print(f"{tracker.name:10}{points:>12,} points: {size:6.1f} bytes a point {when}")

    runs = [tracker.new_run() for _ in range(RUNS)]
    for run in runs:
        flood(tracker.port, tracker.headers, [tracker.stream(run, batch, steps)], math.inf)
    report("at the end of a flat-out load")
    if isinstance(tracker, Trainbeat):
        for run in runs:
            tracker.finish(run)
        tracker.drain()
        time.sleep(VACUUM_SECONDS)
        report("once the compactor has caught up")


def main() -> None:
    with ExitStack() as cleanup:
        postgres = cleanup.enter_context(Postgres(durable=True))
        growth(Trainbeat(cleanup, postgres), 250_000, 200)
        growth(MLflow(cleanup, postgres), 1000, 50)


if __name__ == "__main__":
    main()
