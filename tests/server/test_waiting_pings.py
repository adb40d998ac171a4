"""A run whose pings wait in an overloaded server's queue is not taken for silent. Other runs are judged as usual."""

import asyncio
import json

import pytest

from alerts.models import Alert
from alerts.pipeline import evaluate_due
from heartbeat import pulse, waiting_pings
from heartbeat.tokens import create_token
from server import health
from server.web import ingest, threads
from tests.server.test_groups import environ
from tests.support.jobs import START, send

pytestmark = pytest.mark.django_db


def ping(second, run="llama", rank=0, step=None, **envelope):
    beat = {"msg_type": "ping", "step": second if step is None else step, "time": START + second}
    send(beat, now=START + second, run=run, process=f"p{rank}", rank=rank, **envelope)


def alerts_at(second):
    evaluate_due(START + second)
    return sorted(Alert.objects.values_list("run__name", "cause"))


def test_only_the_run_whose_ping_waits_is_spared_and_only_for_as_long():
    token = create_token("jobs", "ingest", 0)
    for second in (0, 10, 20):
        ping(second, "waits")
        ping(second, "dead")
        assert alerts_at(second) == []
    for second in range(40, 400, 20):
        waiting_pings.record(token, ["waits"], START + second)
        assert ("waits", "silent") not in alerts_at(second)
    assert alerts_at(400) == [("dead", "silent")]
    assert alerts_at(480) == [("dead", "silent"), ("waits", "silent")]


def test_a_rank_whose_ping_waits_behind_its_peers_is_not_silent():
    token = create_token("jobs", "ingest", 0)
    ping(0, rank=1, world_size=2)
    for second in range(0, 300, 10):
        ping(second, world_size=2)
        if 20 <= second < 200:
            waiting_pings.record(token, ["llama"], START + second)
        if second < 240:
            assert alerts_at(second) == []
    assert alerts_at(300) == [("llama", "rank_silent")]


@pytest.mark.parametrize("scope, cluster", [("ingest", "h100"), ("read", None), (None, None)])
def test_a_token_that_could_not_send_to_a_run_puts_off_none_of_its_alerts(scope, cluster):
    ping(0)
    assert alerts_at(0) == []
    waiting_pings.record(create_token("other", scope, 0, cluster) if scope else "made-up", ["llama"], START + 100)
    assert alerts_at(100) == [("llama", "silent")]


def test_readyz_fails_while_an_overload_lasts():
    token = create_token("jobs", "ingest", 0)
    ping(0)

    def problems_after(seconds, waits):
        for second in seconds:
            waiting_pings.record(token, ["llama"] * waits, START + second)
        for name in health.COMPONENTS:
            pulse.record(name, START + second)
        return list(health.problems(START + second))

    assert problems_after(range(0, 100, 5), waits=True) == []
    assert problems_after(range(100, 140, 5), waits=True) == ["ingest"]
    assert problems_after(range(140, 160, 5), waits=False) == []


@pytest.mark.once
@pytest.mark.parametrize("name", ["llama", 'a "b" \\', "任务", "e\u0301"])
def test_the_queue_names_the_runs_of_accepted_tokens_whose_pings_have_waited(monkeypatch, name):
    async def main():
        dispatcher = ingest.Dispatcher(threads.INGEST)
        monkeypatch.setattr(dispatcher, "_start_thread", lambda up_to: None)
        dispatcher._queue.prove("secret")
        requests = [
            environ({"run": name, "msg_type": "ping"}),
            environ({"run": "values", "loss": 1}),
            environ({"run": "unproven", "msg_type": "ping"}, HTTP_AUTHORIZATION="Bearer other"),
            environ(b'{"run": "\\u0000", "msg_type": "ping"}'),
            environ(b'{"run": "\xff\\q", "msg_type": "ping"}'),
            environ(json.dumps({"msg_type": "ping"}).encode()),
        ]
        tasks = [asyncio.create_task(dispatcher.run(one)) for one in requests]
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)
        return dispatcher.runs_kept_waiting(3600), dispatcher.runs_kept_waiting(0)

    assert asyncio.run(main()) == ({}, {"secret": {name.replace("e\u0301", "é")}})
