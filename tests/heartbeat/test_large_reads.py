"""Replies and the memory that they take are bounded, and exports are sorted."""

import csv
import io
import math
import random
import tracemalloc

import pytest

from dashboard.figures import lines
from dashboard.figures.lines import Window
from heartbeat import limits, storage
from heartbeat.storage import columns, reading
from tests.support.jobs import compact_everything, fetch_run, send

pytestmark = pytest.mark.django_db


def log(steps, names="ab", rank=0, value=float, **envelope):
    """As history, which keeps every rank's values. With `own_steps`, steps out of order begin no attempt."""
    heartbeats = [{"step": step, "metrics": {name: value(step) for name in names}, "own_steps": True} for step in steps]
    return send(*heartbeats, rank=rank, process=f"p{rank}", world_size=64, backfill=True, **envelope).run_id


def exported(api, **query):
    reply = api.get(f"/api/v1/runs/{fetch_run().pk}/export.csv", query)
    return list(csv.DictReader(io.StringIO(b"".join(reply.streaming_content).decode())))


def plain(found):
    return [(one.name, one.rank, one.count, one.step.tolist(), one.value.tolist()) for one in found]


@pytest.mark.parametrize("seed", range(3))
def test_an_export_is_sorted_however_its_points_arrived(api, monkeypatch, seed):
    monkeypatch.setattr(columns, "PAGE_POINTS", 3000)
    rng, sent = random.Random(seed), []
    for batch in range(8):
        rank, names = rng.choice([10, 2, 2]), rng.choice(["ba", "b", "cb"])
        steps = [rng.randrange(5000) for _ in range(1500)]
        log(steps, names, rank, lambda step, batch=batch: batch if step % 100 else math.nan)
        sent += [(name, rank, step, f"{batch}.0" if step % 100 else "NaN") for step in steps for name in names]
        if batch in (4, 5):
            compact_everything()
    expected = sorted(sent, key=lambda point: point[:3])
    for names in ([], ["c", "a"], ["missing"]):
        rows = [(row["name"], int(row["rank"]), int(row["step"]), row["value"]) for row in exported(api, name=names)]
        assert rows == [point for point in expected if not names or point[0] in names]


@pytest.mark.parametrize("pass_points", [1, 700, 2500])
def test_a_read_in_many_passes_gives_what_one_pass_gives(monkeypatch, pass_points):
    for steps in (range(100, 200), range(150), range(120, 130)):
        for rank in range(5):
            run = log(steps, "abc"[: rank + 1], rank, lambda step, steps=steps: step + len(steps))
        if len(steps) == 100:
            compact_everything()
    reads = [{}, {"from_step": 140, "max_points": 20}, {"max_ranks": 2}]
    expected = [plain(storage.read_series(run, "abc", **options)) for options in reads]
    assert [row[:2] for row in expected[2]] == [("a", 0), ("a", 1), ("b", 1), ("b", 2), ("c", 2), ("c", 3)]
    monkeypatch.setattr(reading, "PASS_POINTS", pass_points)
    monkeypatch.setattr(columns, "PAGE_POINTS", 100)
    assert [plain(storage.read_series(run, "abc", **options)) for options in reads] == expected


@pytest.mark.parametrize("compacted", [False, True])
def test_many_curves_share_the_points_and_keep_their_spikes_in_little_memory(monkeypatch, compacted):
    names = [f"m{number}" for number in range(10)]
    for rank in range(16):
        run = log(range(2000), names, rank, lambda step: {777: 9.0, 1234: math.inf}.get(step, step % 3))
    log(range(30), ["short"])
    if compacted:
        compact_everything()
    monkeypatch.setattr(reading, "PASS_POINTS", 30_000)
    tracemalloc.start()
    found = storage.read_series(run, [*names, "short"], total_points=10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 10 * 2000 * 24 / 2  # half of what the points alone take
    assert len(found) == 161 and sum(len(one.step) for one in found) <= 10_000
    assert found[-1].step.tolist() == list(range(30))
    assert all(one.count == 2000 and {0, 777, 1234, 1999} <= set(one.step) for one in found[:-1])


def test_a_reply_that_cannot_be_what_was_asked_for_is_refused(api, monkeypatch):
    for rank in range(3):
        run = log(range(100), rank=rank)
    monkeypatch.setattr(limits, "REPLY_POINTS", 300)
    monkeypatch.setattr(limits, "REPLY_CURVES", 6)
    path = f"/api/v1/runs/{run}/series"
    assert "too high for 6 curves" in api.get(path, {"max_points": 100}).json()["detail"]
    assert len(api.get(path, {"max_points": 100, "name": "a"}).json()["series"]) == 3
    log(range(100), rank=3)
    assert "at most 6 curves" in api.get(path).json()["detail"]
    assert Window().read(run, ["a", "b"], "train_metrics")


def test_a_chart_reads_only_the_ranks_that_it_draws_and_a_bounded_number_of_points(monkeypatch):
    monkeypatch.setattr(lines, "MAX_READ_POINTS", 1000)
    for rank in range(40):
        run = log(range(100), "ab" if rank == 39 else "a", rank)
    found = Window().read(run, ["a", "b"], "train_metrics")
    assert [(one.name, one.rank) for one in found] == [*(("a", rank) for rank in range(32)), ("b", 39)]
    assert sum(len(one.step) for one in found) <= 1000
