"""Console lines: their cost on disk, and the time and memory to page, search and follow them as they grow."""

import argparse
import random
import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import psutil
import psycopg

from benchmarks.trackers import Trainbeat
from tests.support.services import Postgres, wait_for

ROUNDS, RANKS_PER_HOST, REQUEST_LINES = 5, 8, 5000
FEW_LINES = 10_000
QUERIES: dict[str, dict[str, Any]] = {
    "first page": {},
    "last page": {"tail": "true"},
    "one rank's last page": {"tail": "true", "rank": 0},
    "a common word": {"tail": "true", "q": "loss"},
    "a word on no line": {"tail": "true", "q": "segfault"},
}


def console(rank: int, steps: range, seconds_apart: float) -> list[dict[str, Any]]:
    noise = random.Random(rank * 10**9 + steps.start).gauss
    template = "[rank{}] step {:>7} | loss {:.4f} | grad_norm {:.3f} | lr 3.00e-04 | {:,.0f} tokens/s | mem 61.2 GiB"
    lines = [
        [
            1.8e9 + step * seconds_apart + noise(0, 0.01),
            template.format(rank, step, noise(2, 0.1), noise(1, 0.1), speed),
        ]
        for step in steps
        for speed in [noise(4096, 30)]
    ]
    return [{"msg_type": "console", "lines": lines}]


def send(ours: Trainbeat, ranks: int, lines: int) -> int:
    """A run with so many lines in all. If it has several ranks, they all print in the same second, as in a crash."""
    job = {"run": ours.new_run(), "launch": "job", "world_size": ranks, "rules": {"stall": {"after": "1d"}}}
    each = lines // ranks
    for first in range(0, ranks, RANKS_PER_HOST):
        for seq, start in enumerate(range(0, each, REQUEST_LINES)):
            steps = range(start, min(start + REQUEST_LINES, each))
            batches = [
                {"rank": rank, "process": f"p{rank}", "seq": seq, "heartbeats": [{"msg_type": "ping"}, *said]}
                for rank in range(first, min(first + RANKS_PER_HOST, ranks))
                for said in [console(rank, steps, 1 if ranks == 1 else 1 / each)]
            ]
            reply = ours.server.post("batches", {"shared": job | {"host": f"n{first}"}, "batches": batches})
    return reply["replies"][0]["run_id"]


def ask(ours: Trainbeat, sql: str) -> int:
    with psycopg.connect(ours.database) as connection:
        return connection.execute(sql).fetchall()[0][0]


def milliseconds(ours: Trainbeat, url: str, query: dict[str, Any], rounds: int = ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        ours.server.session.get(url, params=query, timeout=600).raise_for_status()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def peak_megabytes(workers: list[psutil.Process]) -> float:
    def peak(worker: psutil.Process) -> int:
        with open(f"/proc/{worker.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    return max(map(peak, workers)) / 1024


def print_row(name: str, times: list[float]) -> None:
    print(f"{name:<22}" + "".join(f"{ms:9.0f} ms{ms / times[0]:8.1f}x" for ms in times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10**6)
    parser.add_argument("--ranks", type=int, default=16_384, help="that share those lines, in the last column")
    args = parser.parse_args()
    with ExitStack() as cleanup:
        ours = Trainbeat(cleanup, cleanup.enter_context(Postgres(durable=True)))
        runs = [send(ours, 1, FEW_LINES), send(ours, 1, args.lines)]
        stored = ask(ours, "SELECT pg_total_relation_size('heartbeat_consoleblock')")
        characters = ask(ours, "SELECT sum(characters) FROM heartbeat_consoleblock")
        print(f"on disk: {stored / (FEW_LINES + args.lines):.1f} bytes a line, {stored / characters:.2f} of its text")
        runs.append(send(ours, args.ranks, args.lines))
        waiting = "SELECT count(*) FROM heartbeat_consoleblock WHERE state = 0"
        wait_for(lambda: ask(ours, waiting) < 512 and not ours.server.figures()["backlog_rows"], 900, "the worker")
        before = peak_megabytes(workers := ours.server.web_workers())
        urls = [f"{ours.server.url}/api/v1/runs/{run}/logs" for run in runs]
        print(f"{'500 lines a page':<22}{FEW_LINES:>13,} lines{args.lines:>15,} lines{args.ranks:>15,} ranks")
        timed = partial(milliseconds, ours)
        for name, query in QUERIES.items():
            print_row(name, [timed(url, query | {"limit": 500}) for url in urls])
        print_row("follow", [timed(ours.server.session.get(url).json()["follow"], {}) for url in urls])
        print_row("download", [timed(f"{url}.txt", {}, 1) for url in urls])
        print(f"a web process's peak memory rose from {before:.0f} MB to {peak_megabytes(workers):.0f} MB")


if __name__ == "__main__":
    main()
