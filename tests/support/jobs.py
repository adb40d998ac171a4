"""Posting heartbeats in-process, on a clock that the test sets."""

import json

from heartbeat import feed, storage
from heartbeat.ingest import ingest, parse
from heartbeat.models import Run

START = 1_798_000_000.0


def send(*heartbeats, now=START, run="llama", cluster="a100", **envelope):
    body = {"run": run, "cluster": cluster, "heartbeats": heartbeats, **envelope}
    return ingest(parse(json.dumps(body).encode(), now), now)


def fetch_run(name="llama"):
    return Run.objects.select_related("attempt", "cluster").get(name=name)


def compact_everything():
    """Move every point into chunks, without the rules."""
    while run_ids := feed.pending_runs():
        feed.take(run_ids)
    for run_id in Run.objects.values_list("id", flat=True):
        while storage.compact(run_id):
            pass
