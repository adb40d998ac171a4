"""Kills parts of a server, and jobs' monitors, at random moments while they work. Then counts what arrived."""

import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import requests

from tests.support.faults.count import Report, count_alerts, count_stored
from tests.support.faults.parts import Command, Monitors, Store, Vitals
from tests.support.faults.senders import Jobs, Script
from tests.support.feishu import Feishu, Pager
from tests.support.server import Server
from tests.support.services import Postgres, Redis, wait_for

PARTS = ("web", "worker", "beat", "redis", "postgres", "monitor")


def run_with_kills(kills, seed, jobs=4, names=PARTS, progress=lambda report: None):
    rng, report = random.Random(seed), Report()
    with ExitStack() as cleanup:
        postgres, redis = cleanup.enter_context(Postgres(durable=True)), cleanup.enter_context(Redis())
        bot, pager = cleanup.enter_context(Feishu()).bot(), cleanup.enter_context(Pager())
        env = {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url, **bot.env}
        server = cleanup.enter_context(Server(cleanup.enter_context(tempfile.TemporaryDirectory()), **env))
        server.set_up()
        pager.take_every_alert(server, "default")  # a card may tell of several alerts, and a webhook gets each
        vitals = cleanup.enter_context(closing(Vitals(env["DATABASE_URL"])))
        scripts = [Script(server, route) for route in ("heartbeats", "batches")]
        clients = cleanup.enter_context(Jobs(server, jobs))

        def stored(since):
            return any(script.stored_one_sent_at > since for script in scripts)

        def ran(*components):
            return lambda since: vitals.worked_since(components, since)

        any_task = ran("rules", "delivery", "compaction", "scheduler")
        parts = {
            "web": Command(server, ["web", "--skip-checks", "--port", str(server.port)], stored),
            "worker": Command(server, ["worker"], any_task),
            "beat": Command(server, ["beat"], ran("delivery", "compaction", "scheduler")),
            "redis": Store(redis, any_task),
            "postgres": Store(postgres, stored),
            "monitor": Monitors(clients),
        }
        for name in ("web", "worker", "beat"):
            parts[name].start()
        _wait_until_ready(server)
        for script in scripts:
            cleanup.enter_context(script)
        clients.start()

        began = time.monotonic()
        _kill({name: parts[name] for name in names}, kills, rng, report, clients, progress)
        report.seconds = time.monotonic() - began

        _wait_until_ready(server)
        sent = [run for sender in (*scripts, clients) for run in sender.finish()]
        report.failures["jobs that died"] = clients.died
        report.failures["replies other than 200, 429 and 503"] = dict(sum((one.errors for one in scripts), Counter()))
        count_stored(server, sent, report)
        count_alerts(server, bot, pager, sent, report)
        report.failures["tracebacks in the server's log"] = _tracebacks(server.log)
    return report


def _wait_until_ready(server):
    try:
        wait_for(lambda: server.answers("readyz") or time.sleep(0.4), 120)
    except TimeoutError:
        print(server.log[-6000:], file=sys.stderr)
        raise AssertionError(requests.get(f"{server.url}/readyz", timeout=60).text) from None


def _kill(parts, kills, rng, report, clients, progress):
    """In each round every part dies once, as soon as it has done some work. The others go on, or are starting."""
    starts, left, deadline = {}, [], time.monotonic() + 180
    with ThreadPoolExecutor(len(parts)) as starter:
        while report.kills.total() < kills:
            left = left or rng.sample(list(parts), len(parts))
            clients.replace_finished()
            time.sleep(rng.uniform(0, 0.15))
            started = (name for name in left if name not in starts or (starts[name].done() and starts[name].result()))
            if (name := next((name for name in started if parts[name].has_worked()), None)) is None:
                assert time.monotonic() < deadline, f"{left} did not come back to work"
                continue
            parts[name].kill()
            starts[name], deadline = starter.submit(parts[name].start), time.monotonic() + 180
            left.remove(name)
            report.kills[name] += 1
            progress(report)
    for start in starts.values():
        start.result()


def _tracebacks(log):
    """The last lines of those from our own loggers. Celery's logs one whenever Redis goes."""
    records = [record for record in re.split(r"\n(?=\d{4}-\d\d-\d\d )", log) if "Traceback" in record]
    ours = [record for record in records if not re.match(r"\S+ \S+ \w+ (celery\.(beat|worker)|kombu)", record)]
    return dict(Counter(record.strip().splitlines()[-1] for record in ours))
