"""Points stored a second, at 20 metrics a heartbeat, beside MLflow on the same Postgres and Trackio."""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import psycopg

from benchmarks.load import NAMES, flood
from benchmarks.trackers import MLflow, Tracker, Trackio, Trainbeat
from heartbeat import limits
from tests.support.services import Postgres

WORK, OTHERS = ["1", "10", "bulk", "largest"], ["mlflow", "trackio", "embedded"]


def rate(tracker: Tracker, batch: int, connections: int, seconds: float) -> float:
    runs = [tracker.new_run() for _ in range(connections)]
    streams = [tracker.stream(run, batch) for run in runs]
    began = time.monotonic()
    stored = flood(tracker.port, tracker.headers, streams, seconds).stored
    if isinstance(tracker, Trainbeat):
        # The clock runs until the rules have seen every point and the compactor has moved it.
        for run in runs:
            tracker.finish(run)
        tracker.drain()
    return stored * batch * len(NAMES) / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of each of Trainbeat's turns; a peer gets a third")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK, help="heartbeats a request")
    parser.add_argument("--beside", nargs="*", choices=OTHERS, default=OTHERS)
    args = parser.parse_args()
    with ExitStack() as cleanup:
        postgres = cleanup.enter_context(Postgres(durable=True))
        ours = Trainbeat(cleanup, postgres)
        # The batch sizes and numbers of connections that suit each. MLflow takes at most 1,000 points a request.
        bulk: dict[Tracker, list[tuple[int, int]]] = {ours: [(1000, 1)]}
        if "mlflow" in args.beside:
            bulk[MLflow(cleanup, postgres)] = [(50, 8)]
        if "trackio" in args.beside:
            bulk[Trackio(cleanup)] = [(500, 8), (2000, 2)]
        if "embedded" in args.beside:
            bulk[Trainbeat(cleanup, None)] = [(1000, 1)]
        rates = defaultdict(list)
        for tracker in bulk:
            rate(tracker, 10, 8, 2)  # warms it up
        for _ in range(args.rounds):
            for work in args.work:
                for tracker, sizes in bulk.items():
                    seconds = args.seconds if isinstance(tracker, Trainbeat) else args.seconds / 3
                    shapes = [(int(work), 8)] if work.isdigit() else sizes
                    if work == "largest" and isinstance(tracker, Trainbeat):
                        shapes = [(limits.BATCH_HEARTBEATS, 1)]
                    elif work == "largest" and "bulk" in args.work:  # a peer's bulk is its best already
                        rates[work, tracker] = rates["bulk", tracker]
                        continue
                    with psycopg.connect(ours.database) as connection:
                        connection.execute("CHECKPOINT")  # nobody pays for the turn before
                    rates[work, tracker].append(max(rate(tracker, *shape, seconds) for shape in shapes))
    print(f"Points a second: the median of {args.rounds} turns, and their range")
    for (work, tracker), found in rates.items():
        ratio = statistics.median(rates[work, ours]) / statistics.median(found)
        spread = f"{min(found):,.0f} to {max(found):,.0f}"
        print(
            f"{work:>7} a request  {tracker.name:20}{statistics.median(found):>11,.0f}  ({spread})  ours: {ratio:.1f}x"
        )


if __name__ == "__main__":
    main()
