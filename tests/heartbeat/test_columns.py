"""Inbox rows, read as columns, hold what reading them heartbeat by heartbeat gives."""

import random
from collections import defaultdict

import pytest

from heartbeat import storage
from heartbeat.beats import Batch, Beat
from heartbeat.models import Inbox
from heartbeat.storage import columns, inbox
from tests.support.jobs import START, fetch_run, send

pytestmark = pytest.mark.django_db


def random_beats(chance):
    kinds = [("train_metrics", ""), ("stage_time", ""), ("device_stats", "gpu0"), ("device_stats", "gpu1")]
    beats = []
    for _ in range(chance.randrange(1, 5)):
        (kind, device), names = chance.choice(kinds), chance.sample("abc", chance.randrange(4))
        for _ in range(chance.choice([1, 1, 2, inbox.NARROW_FROM_BEATS])):
            metrics = {name: chance.randrange(800) / 8 for name in names}
            beats.append(Beat(kind, chance.randrange(9), START + chance.randrange(99), metrics, device=device))
    return beats


@pytest.mark.parametrize("page_points", [40, 700, columns.PAGE_POINTS])
@pytest.mark.parametrize("seed", range(3))
def test_each_series_has_its_points_in_their_order_of_arrival(monkeypatch, seed, page_points):
    monkeypatch.setattr(columns, "PAGE_POINTS", page_points)
    send({"msg_type": "ping"})
    run, chance = fetch_run(), random.Random(seed)
    for _ in range(12):
        host = chance.randrange(2)
        ranks = chance.choices(range(3 * host, 3 * host + 3), k=4)
        storage.append_together(Batch(run.pk, run.attempt_id, n, f"n{host}", 0, random_beats(chance)) for n in ranks)
    ids, expected = list(Inbox.objects.values_list("id", flat=True)), defaultdict(list)
    for batch in inbox.load(ids):
        for beat in batch.beats:
            for name, value in beat.metrics.items():
                key = columns.Key(beat.msg_type, name, batch.attempt_id, batch.rank, batch.host, beat.device)
                expected[key].append((beat.step, round(1000 * beat.time), value))

    assert {key: points.tolist() for key, points in columns.of_rows(ids).items()} == expected
    for names in ("abc", "b", "ca", "z"):
        found = defaultdict(list)
        for key, points in columns.in_pages({}, set(names), run_id=run.pk):
            found[key] += points.tolist()
        assert found == {key: points for key, points in expected.items() if key.name in names}
