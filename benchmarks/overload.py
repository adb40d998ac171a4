"""A modest job's replies: alone, beside one run that floods the server, and beside hundreds that do."""

import asyncio
import statistics
import time
from collections import Counter
from contextlib import ExitStack

from benchmarks.load import Connection
from benchmarks.trackers import Trainbeat
from tests.support.services import Postgres

SECONDS, SETTLE_SECONDS = 20, 6


async def post_until(ours: Trainbeat, run: str, batch: int, rest: float, deadline: float) -> list[tuple[int, float]]:
    """The status and latency of each reply. A refusal is heeded only by the rest that follows every request."""
    connection, replies = Connection(ours.port, ours.headers), []
    for request in ours.stream(run, batch):
        began = time.monotonic()
        if began > deadline:
            break
        replies.append(((await connection.post(*request))[0], time.monotonic() - began))
        await asyncio.sleep(rest)
    connection.close()
    return replies


async def contest(ours: Trainbeat, title: str, runs: list[str], batch: int) -> None:
    deadline = time.monotonic() + SECONDS
    flooding = asyncio.gather(*(post_until(ours, run, batch, 0, deadline) for run in runs))
    await post_until(ours, "modest", 1, 0.1, time.monotonic() + SETTLE_SECONDS)
    modest = await post_until(ours, "modest", 1, 0.1, deadline)
    others = Counter(status for replies in await flooding for status, _ in replies)
    latencies = [1000 * latency for _, latency in modest]
    print(
        f"{title:44} modest job: {dict(Counter(status for status, _ in modest))}, "
        f"median {statistics.median(latencies):.0f} ms, worst {max(latencies):.0f} ms; the others: {dict(others)}"
    )


def main() -> None:
    with ExitStack() as cleanup:
        ours = Trainbeat(cleanup, cleanup.enter_context(Postgres(durable=True)))
        asyncio.run(contest(ours, "Alone", [], 0))
        asyncio.run(contest(ours, "One run on 100 connections, ignoring 429", ["runaway"] * 100, 10))
        asyncio.run(contest(ours, "400 runs of 500 heartbeats a request", [f"run-{n}" for n in range(400)], 500))


if __name__ == "__main__":
    main()
