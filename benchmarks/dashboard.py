"""The time to draw a run's page as the run grows, and the fleet page's queries and time as the runs grow."""

import argparse
import math
import statistics
import time
from contextlib import ExitStack

from playwright.sync_api import sync_playwright

from benchmarks.load import flood
from benchmarks.trackers import SPIKE, Trainbeat
from tests.support.services import Postgres, find_program

ROUNDS = 7
# Runs in the server's own environment, where queries can be counted.
FLEET = """
import statistics, time
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.db.models import OuterRef, Subquery
from heartbeat.models import Attempt, Cluster, Run, RunSummary

client, line = Client(), RunSummary.objects.first().sparkline
client.force_login(User.objects.get())
clusters = [Cluster.objects.create(name=f"cluster-{n}") for n in range(4)]
for total in (10, 10_000):
    runs = Run.objects.bulk_create(
        Run(cluster=clusters[n % 4], name=f"run-{n}", created=0, state="finished", experiment=n % 3 * f"e{n // 150}")
        for n in range(Run.objects.count(), total)
    )
    attempts = Attempt.objects.bulk_create(
        Attempt(run=run, number=1, started=0, first_time=0, status="finished", step=run.pk) for run in runs
    )
    RunSummary.objects.bulk_create(RunSummary(run=one.run, attempt=one, sparkline=line) for one in attempts)
    Run.objects.update(attempt=Subquery(Attempt.objects.filter(run=OuterRef("pk")).values("pk")))
    connection.cursor().execute("ANALYZE")
    times = []
    for _ in range(7):
        with CaptureQueriesContext(connection) as queries:
            began = time.perf_counter()
            assert client.get("/").status_code == 200
            times.append(time.perf_counter() - began)
    print(f"fleet page {total:>11,} runs  {1000 * statistics.median(times):7.0f} ms  {len(queries)} queries")
"""


def load(ours: Trainbeat, steps: int) -> str:
    run = ours.new_run()
    flood(ours.port, ours.headers, [ours.stream(run, 10_000, steps, metrics=1)], math.inf)
    ours.finish(run)
    ours.drain()
    return ours.server.find_run(run)["url"]


def time_pages(ours: Trainbeat, urls: dict[int, str]) -> None:
    """From the navigation to the frame after the last chart is drawn."""
    times: dict[int, list[float]] = {steps: [] for steps in urls}
    spikes = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(f"{ours.server.url}/login")
        page.fill("#username", "admin")
        page.fill("#password", ours.server.password)
        page.click("button[type=submit]")
        for _ in range(1 + ROUNDS):
            for steps, url in urls.items():
                page.goto("about:blank")
                began = time.perf_counter()
                page.goto(url, wait_until="commit")
                page.wait_for_function("() => document.querySelector('#charts[aria-busy=false] .js-line')")
                page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
                times[steps].append(time.perf_counter() - began)
                spikes[steps] = page.locator("#chart-loss .plot").evaluate(f"p => p.data[0].y.includes({SPIKE})")
    # The first round fills the browser's cache.
    medians = {steps: statistics.median(found[1:]) for steps, found in times.items()}
    for steps, median in medians.items():
        spike = "  spike drawn" if spikes[steps] else ""
        print(f"run page   {steps:>11,} steps {1000 * median:7.0f} ms  {median / medians[1000]:.2f}x{spike}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedded", action="store_true", help="on SQLite rather than Postgres")
    args = parser.parse_args()
    with ExitStack() as cleanup:
        ours = Trainbeat(cleanup, None if args.embedded else cleanup.enter_context(Postgres(durable=True)))
        time_pages(ours, {steps: load(ours, steps) for steps in (1000, 10**6)})
        fleet = ours.server.run("shell", "--no-imports", "-c", FLEET)
        print(fleet.stdout, end="")
        if fleet.returncode:
            raise SystemExit(fleet.stderr)


if __name__ == "__main__":
    main()
