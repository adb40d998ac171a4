"""A run whose pings wait in an overloaded server's queue is not taken for silent. Other runs are judged as usual."""

import asyncio
import json

import pytest
from django.contrib.auth.models import User

from alerts.models import Alert
from alerts.pipeline import evaluate_due
from heartbeat import lifecycle, pulse, waiting_pings
from heartbeat.ingest import ingest as store
from heartbeat.ingest import parse
from heartbeat.tokens import create_token
from heartbeat.waiting_pings import RunName
from server import health
from server.web import ingest, threads
from tests.server.test_groups import environ
from tests.support.jobs import START, send

pytestmark = pytest.mark.django_db
LLAMA = RunName("a100", "llama")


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
        waiting_pings.record(token, [RunName("a100", "waits")], START + second)
        assert ("waits", "silent") not in alerts_at(second)
    assert alerts_at(400) == [("dead", "silent")]
    assert alerts_at(480) == [("dead", "silent"), ("waits", "silent")]


def test_a_rank_whose_ping_waits_behind_its_peers_is_not_silent():
    token = create_token("jobs", "ingest", 0)
    ping(0, rank=1, world_size=2)
    for second in range(0, 300, 10):
        ping(second, world_size=2)
        if 20 <= second < 200:
            waiting_pings.record(token, [LLAMA], START + second)
        if second < 240:
            assert alerts_at(second) == []
    assert alerts_at(300) == [("llama", "rank_silent")]


@pytest.mark.parametrize("scope, cluster", [("ingest", "h100"), ("read", None), (None, None)])
def test_a_token_that_could_not_send_to_a_run_puts_off_none_of_its_alerts(scope, cluster):
    ping(0)
    assert alerts_at(0) == []
    waiting_pings.record(create_token("other", scope, 0, cluster) if scope else "made-up", [LLAMA], START + 100)
    assert alerts_at(100) == [("llama", "silent")]


@pytest.mark.parametrize("bound_to, asked", [(None, "a100"), ("a100", ""), (("a100", "h100"), "a100")])
def test_a_run_of_the_same_name_in_another_cluster_is_not_spared(bound_to, asked):
    for cluster in ("a100", "h100", "default"):
        ping(0, cluster=cluster)
    assert alerts_at(0) == []
    waiting_pings.record(create_token("jobs", "ingest", 0, bound_to), [RunName(asked, "llama")], START + 100)
    evaluate_due(START + 100)
    assert sorted(Alert.objects.values_list("run__cluster__name", flat=True)) == ["default", "h100"]


def test_another_users_run_of_the_same_name_is_not_spared():
    tokens = {name: create_token(name, "ingest", 0, user=User.objects.create(username=name)) for name in ("li", "bo")}
    for name in tokens:
        body = {
            "run": "llama",
            "cluster": "a100",
            "launch": name,
            "process": name,
            "heartbeats": [{"msg_type": "ping"}],
        }
        store(parse(json.dumps(body).encode(), START), START, name)
    assert alerts_at(0) == []
    waiting_pings.record(tokens["bo"], [LLAMA], START + 100)
    evaluate_due(START + 100)
    assert list(Alert.objects.values_list("run__owner", flat=True)) == ["li"]


def test_an_announced_run_whose_first_ping_waits_is_not_absent():
    token = create_token("jobs", "ingest", 0)
    for name in ("llama", "absent"):
        lifecycle.expect("a100", name, 100, START)
    for second in range(60, 240, 3):
        waiting_pings.record(token, [LLAMA], START + second)
        evaluate_due(START + second + 2)
    assert alerts_at(240) == [("absent", "not_started")]
    assert alerts_at(400) == [("absent", "not_started"), ("llama", "not_started")]


def test_a_hung_run_whose_ping_waits_is_not_called_silent():
    token = create_token("jobs", "ingest", 0)
    for second in range(0, 200, 10):
        ping(second, step=min(second, 20), rules={"stall": {"after": 100}})
        evaluate_due(START + second)
    for second in range(210, 300, 5):
        waiting_pings.record(token, [LLAMA], START + second)
        assert alerts_at(second) == [("llama", "hung")]
    assert alerts_at(400) == [("llama", "silent")]


def test_readyz_fails_while_an_overload_lasts():
    token = create_token("jobs", "ingest", 0)
    ping(0)

    def problems_after(seconds, waits):
        for second in seconds:
            waiting_pings.record(token, [LLAMA] * waits, START + second)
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
        batches = [{"run": run, "heartbeats": [{"msg_type": "ping"}]} for run in ("first", "second", None)]
        requests = [
            environ({"labels": {"run": "label", "cluster": "label"}, "run": name, "msg_type": "ping"}),
            environ({"shared": {"cluster": "a100"}, "batches": batches}, "batches"),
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

    named = {("", name.replace("e\u0301", "é")), ("a100", "first"), ("a100", "second")}
    assert asyncio.run(main()) == ({}, {"secret": named})
