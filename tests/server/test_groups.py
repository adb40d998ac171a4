"""Requests that wait at the same time are stored as a group, and each is answered as it would be alone."""

import asyncio
import gzip
import io
import json
import random
import threading

import pytest
from django.db import OperationalError, transaction

from heartbeat import database, lifecycle, storage
from heartbeat.ingest import writer
from heartbeat.models import Inbox, Run, Token
from heartbeat.tokens import digest
from server.web import ingest, threads
from server.web.fairness import FairQueue, Ticket
from tests.heartbeat.test_together import in_thread, random_requests, state_of
from tests.support.hosts import Job, ping
from tests.support.jobs import START
from trainbeat.monitor.batching import merge

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def keep_the_connection(monkeypatch):
    """A test's transaction looks like a connection that was left in a bad state."""
    monkeypatch.setattr("django.db.connection.close_if_unusable_or_obsolete", lambda: None)


@pytest.fixture
def token(db):
    return Token.objects.create(name="jobs", scope="ingest", digest=digest("secret"), created=0)


def environ(body, route="heartbeats", **more):
    body = body if isinstance(body, bytes) else gzip.compress(json.dumps(body).encode())
    request = {"REQUEST_METHOD": "POST", "PATH_INFO": f"/api/v1/{route}", "QUERY_STRING": ""}
    server = {"SERVER_NAME": "localhost", "SERVER_PORT": "80", "HTTP_AUTHORIZATION": "Bearer secret"}
    return request | server | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))} | more


def serve(environs):
    """Returns each request's status and body, and the places of those that the group has answered."""
    grouped = threads.answer_group(environs) if len(environs) > 1 else {}
    replies = [grouped.get(place) or threads.answer(one) for place, one in enumerate(environs)]
    return [(status, json.loads(body)) for status, _, body in replies], sorted(grouped)


def step_of(run, step, **more):
    return environ({"run": run, "step": step, "loss": 1 / step, **more})


def steps(run):
    return [step for one in storage.read_series(Run.objects.get(name=run).pk, ["loss"]) for step in one.step.tolist()]


@pytest.mark.parametrize("seed", range(4))
def test_requests_mean_in_a_group_what_they_mean_one_at_a_time(token, seed, monkeypatch):
    def play(name, size):
        hosts, replies, grouped = list(random_requests(seed, name)), [], 0
        for turn in range(0, len(hosts), 4):
            monkeypatch.setattr("time.time", lambda turn=turn: START + hosts[turn][0])
            waiting = [environ(merge(batches), "batches") for _, batches in hosts[turn : turn + 4]]
            waiting += [step_of(f"{name}-{number}", turn + 1, process="p" * number) for number in range(3)]
            for start in range(0, len(waiting), size):
                answers, places = serve(waiting[start : start + size])
                replies, grouped = replies + answers, grouped + len(places)
        runs = Run.objects.filter(name__startswith=name).order_by("name")
        said = [(one["accepted"], one["rejected"]) for _, body in replies for one in body.get("replies", [body])]
        return grouped, said + [row for run in runs for part in state_of(run).values() for row in part]

    grouped, found = play("together", 7)
    assert grouped > 20
    for row, expected in zip(found, play("alone", 1)[1], strict=True):
        assert row == expected


def test_a_bad_request_is_refused_alone(token):
    token.clusters = ["a100"]
    token.save()
    serve([step_of("a", 1), step_of("b", 1)])
    bad = [environ(b"{"), step_of("c", 1, cluster="h100"), environ(b"[" * 10**5), environ({"batches": [1]}, "batches")]
    replies, grouped = serve([step_of("a", 2), *bad, step_of("b", 2)])
    assert ([status for status, _ in replies], grouped) == ([200, 400, 403, 413, 200, 200], [0, 5])
    assert replies[4][1]["replies"][0]["status"] == 400 and steps("a") == steps("b") == [1, 2]


@pytest.mark.parametrize(("change", "status"), [({"revoked": 1}, 401), ({"scope": "read"}, 403)])
def test_a_group_checks_its_token(token, change, status):
    serve([step_of("a", 1), step_of("b", 1)])
    Token.objects.update(**change)
    assert [found for found, _ in serve([step_of("a", 2), step_of("b", 2)])[0]] == [status] * 2
    assert Inbox.objects.count() == 2


def test_a_fault_in_one_request_neither_loses_nor_doubles_the_others(token, monkeypatch):
    def write(run, *more, real=writer.write):
        return 1 / 0 if run.name == "b" else real(run, *more)

    serve([step_of(run, 1) for run in "abc"])
    monkeypatch.setattr(writer, "write", write)
    waiting = [step_of(run, 2) for run in "abc"]
    assert threads.answer_group(waiting) == {}
    assert threads.answer(waiting[0])[0] == threads.answer(waiting[2])[0] == 200
    assert [steps(run) for run in "abc"] == [[1, 2], [1], [1, 2]]


def test_an_outage_refuses_the_whole_group_for_now(token, monkeypatch):
    def write(*_):
        raise OperationalError("connection lost")

    serve([step_of(run, 1) for run in "ab"])
    monkeypatch.setattr(writer, "write", write)
    with pytest.raises(threads.Refused) as refusal:
        threads.answer_group([step_of(run, 2) for run in "ab"])
    assert refusal.value.status == 503


def test_hosts_that_send_the_same_request_twice_in_a_group_store_it_once(token):
    job = Job(hosts=3).post_all(0, ping(1))
    bodies = [merge([job.batch(1, rank, ping(2)) for rank in job.ranks(host)]) for host in range(3)]
    Inbox.objects.all().delete()
    assert serve([environ(body, "batches") for body in bodies * 2])[1] == [*range(6)]
    assert Inbox.objects.count() == 3


@pytest.mark.django_db(transaction=True)
def test_a_group_does_not_wait_for_a_run_that_is_locked(token):
    serve([step_of(run, 1) for run in "abc"])
    waiting = [step_of(run, 2) for run in "abc"]
    with transaction.atomic():
        if database.is_postgres():  # SQLite has one writer at a time
            lifecycle.locked_runs().get(name="b")
            assert sorted(in_thread(lambda: threads.answer_group(waiting)).result(timeout=60)) == [0, 2]
        else:
            assert sorted(threads.answer_group(waiting)) == [0, 1, 2]


@pytest.mark.once
@pytest.mark.parametrize("seed", range(10))
def test_a_group_has_one_token_and_what_it_gives_back_keeps_its_turn(seed):
    rng, queue, served = random.Random(seed), FairQueue(), []
    added = [Ticket(rng.choice("aab"), rng.choice([b"x", b"y"]), rng.randrange(2), may_join=True) for _ in range(200)]
    for ticket in added:
        queue.add(ticket)
    while taken := queue.take():
        group = [taken[0], *queue.take_companions(*taken)]
        assert len({ticket.token for ticket in group}) == 1
        answered = rng.randrange(len(group) + 1) if len(group) > 1 else 1
        served += group[:answered]
        queue.give_back(group[answered:])
    for run in (b"x", b"y"):
        assert [one for one in served if one.run == run] == [one for one in added if one.run == run]


@pytest.mark.once
def test_requests_behind_one_that_is_stuck_get_another_thread_and_go_as_a_group(monkeypatch):
    stuck, released, groups = threading.Event(), threading.Event(), []

    def answer(request):
        if request["PATH_INFO"].endswith("expect"):
            stuck.set()
            released.wait(60)
        return 200, [], b"alone"

    def answer_group(requests):
        groups.append(len(requests))
        return {0: (200, [], b"grouped"), 2: (200, [], b"grouped")}

    async def main():
        dispatcher = ingest.Dispatcher(threads.INGEST)
        first = asyncio.create_task(dispatcher.run(environ({}, "expect")))
        await asyncio.to_thread(stuck.wait, 60)
        replies = await asyncio.gather(*(dispatcher.run(step_of(run, 1)) for run in "abc"))
        released.set()
        await first
        return [body for _, _, body in replies]

    monkeypatch.setattr(threads, "answer", answer)
    monkeypatch.setattr(threads, "answer_group", answer_group)
    assert (asyncio.run(main()), groups) == ([b"grouped", b"alone", b"grouped"], [3])


@pytest.mark.once
@pytest.mark.parametrize("runs", ["a", "abcd"])
def test_senders_that_post_again_at_once_stay_in_one_group_and_a_lone_one_never_waits(monkeypatch, runs):
    groups = []

    def answer_group(requests):
        groups.append(len(requests))
        if len(groups) == 5 and len(runs) > 1:
            monkeypatch.setattr(ingest, "MAX_SECONDS_BETWEEN_GROUPS", 0)  # or the thread would outlast the test
        return dict.fromkeys(range(len(requests)), (200, [], b""))

    async def post_steps(dispatcher, run):
        for step in range(1, 6):
            await dispatcher.run(step_of(run, step))
            await asyncio.sleep(0.002 * runs.index(run))

    async def main():
        dispatcher = ingest.Dispatcher(threads.INGEST)
        with monkeypatch.context() as held:
            held.setattr(dispatcher, "_start_thread", lambda up_to: None)
            senders = asyncio.gather(*(post_steps(dispatcher, run) for run in runs))
            await asyncio.sleep(0)
        dispatcher._start_thread(up_to=1)
        await senders

    monkeypatch.setattr(ingest, "MAX_SECONDS_BETWEEN_GROUPS", 600)
    monkeypatch.setattr(ingest, "SECONDS_BEFORE_ANOTHER_THREAD", 600)
    monkeypatch.setattr(threads, "answer", lambda request: answer_group([request])[0])
    monkeypatch.setattr(threads, "answer_group", answer_group)
    asyncio.run(main())
    assert groups == [len(runs)] * 5


@pytest.mark.once
def test_routine_requests_wait_for_each_other_and_news_does_not_wait_for_them(monkeypatch):
    served = []

    def answer_group(requests):
        served.append(([request["PATH_INFO"] for request in requests], ingest.serving_routine.get()))
        return dict.fromkeys(range(len(requests)), (200, [], b""))

    async def main():
        dispatcher = ingest.Dispatcher(threads.INGEST)
        routine = [environ({}, route, HTTP_PRIORITY="u=7") for route in ["batches", "agent"] * 3]
        waiting = [asyncio.create_task(dispatcher.run(request)) for request in routine]
        await asyncio.sleep(0)
        await dispatcher.run(environ({}, "batches"))
        assert served == [(["/api/v1/batches"], False)]
        dispatcher._enter_gathered()
        await asyncio.gather(*waiting)

    monkeypatch.setattr(ingest, "GATHER_SECONDS", 600)
    monkeypatch.setattr(threads, "answer", lambda request: answer_group([request])[0])
    monkeypatch.setattr(threads, "answer_group", answer_group)
    asyncio.run(main())
    assert sorted(served[1:]) == [(["/api/v1/agent"] * 3, True), (["/api/v1/batches"] * 3, True)]


@pytest.mark.once
def test_a_runs_next_ping_keeps_its_turn_however_long_it_waits_and_its_repeat_is_refused(monkeypatch):
    async def main():
        dispatcher = ingest.Dispatcher(threads.INGEST)
        monkeypatch.setattr(dispatcher, "_start_thread", lambda up_to: None)
        ping = {"run": "r", "msg_type": "ping"}
        first, repeat = [asyncio.create_task(dispatcher.run(environ(ping))) for _ in range(2)]
        with pytest.raises(ingest.Overloaded):
            await repeat
        dispatcher._serve()
        return await first

    monkeypatch.setattr(ingest, "MAX_VITAL_WAIT_SECONDS", 0)
    monkeypatch.setattr(threads, "answer", lambda request: (200, [], b"stored"))
    assert asyncio.run(main())[2] == b"stored"
