"""From heartbeats to a diagnosis, its card and its routes, in-process and on a clock that the tests move."""
# ruff: noqa: F811

import json
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from alerts.diagnoses import diagnose_due
from alerts.models import Alert
from alerts.notify.lint import Linter
from alerts.pipeline import evaluate_due
from diagnosis import gather, schedule, store
from diagnosis.models import AttemptDiagnosis, PendingDiagnosis
from heartbeat import housekeeping, pulse
from heartbeat.console import upkeep
from heartbeat.goodput.report import for_run, for_runs
from heartbeat.models import Run
from tests.alerts.notify.conftest import bot, pager, receiver, world  # noqa: F401
from tests.heartbeat import test_goodput
from tests.support.hosts import Job, end, ping
from tests.support.jobs import START, fetch_run

pytestmark = pytest.mark.once


def traceback(error, place="train.py"):
    return f'Traceback (most recent call last):\n  File "{place}", line 88, in forward\n    work()\n{error}'


OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.50 GiB."
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
WATCHDOG = (
    "[rank{rank}]:[E1223 04:26:40.000000000 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for "
    "600{rank:03} milliseconds before timing out."
)
WAITS = "train.py:40 in main\n/env/site-packages/torch/distributed/distributed_c10d.py:2810 in all_reduce"
LOADS = "train.py:31 in main\n/src/dataloader.py:88 in fetch"


class Training:
    """A job at step 19, with two ranks a host, and the worker that watches it."""

    def __init__(self, world, hosts=2, size=2, **details):
        self.world, self.job = world, Job(hosts=hosts, size=size, **details)
        self.job.post_all(self.at, ping(19))

    @property
    def at(self):
        return self.world.now - START

    def printed(self, text):
        return {"msg_type": "console", "lines": [[self.world.now, line] for line in text.splitlines()]}

    def say(self, rank, *heartbeats):
        self.job.send(self.at, [self.job.batch(self.at, rank, *heartbeats)])

    def fail(self, rank, error, ago=0.0):
        self.say(rank, self.printed(traceback(error)), end("failed", traceback(error), time=self.world.now - ago))

    def wait(self, seconds, diagnosing=True):
        for _ in range(seconds):
            if diagnosing:
                pulse.record(schedule.COMPONENT, self.world.now)
            evaluate_due(self.world.now)
            if diagnosing:
                diagnose_due(self.world.now)
            self.world.deliver()
            self.world.now += 1

    @property
    def diagnosis(self):
        found = AttemptDiagnosis.objects.latest("pk").report
        return found.cause, found.ranks


@pytest.fixture
def job(world):
    return Training(world)


def events(pager):
    return [json.loads(body) for _, body in pager.requests]


@pytest.mark.twice
def test_the_card_leads_with_the_cause_and_links_to_its_line(job, bot, api):
    job.say(2, job.printed("loading\n" * 600))
    job.fail(2, OOM)
    job.wait(4)
    [card] = bot.messages
    texts = [element["text"]["content"] for element in card.body["card"]["elements"][:4]]
    assert "ank 2 on n1" in texts[0] and OOM in texts[1] and texts[2].startswith("Next step: ")
    assert texts[3] == "Failed at step 19."
    query = dict(parse_qsl(urlsplit(card.buttons["Open log"]).query))
    [alert] = api.get("/api/v1/alerts").json()["results"]
    line = api.get(f"/api/v1/runs/{alert['run_id']}/logs", query).json()["results"][0]
    assert alert["diagnosis"]["evidence"][0] == {"source": "console", "line": line["number"], "text": OOM}
    assert (line["text"], alert["cause"], alert["hosts"]) == (OOM, "failed", ["n1"]) and OOM in alert["summary"]
    assert api.get(f"/api/v1/runs/{alert['run_id']}/diagnosis").json() == alert["diagnosis"] | {"attempt": 1}


def test_a_chinese_card_words_all_but_the_quote_in_chinese(job, world):
    group = world.channel("zh", language="zh")
    job.fail(2, OOM)
    job.wait(4)
    text = group.messages[0].text
    assert "下一步" in text and "显存" in text and OOM in text and "Failed" not in text


def test_a_quoted_line_stays_text(job, bot, admin_client):
    error = "ValueError: <at id=all></at> [click](http://x.example) <script>alert(1)</script> {0} %(a)s"
    job.fail(2, error)
    job.wait(4)
    assert error in bot.messages[0].text and not bot.messages[0].markup
    run = job.job.run
    for rank in (0, 1, 3):
        job.say(rank, end("terminated"))
    for page in (f"/alerts/{Alert.objects.get().pk}", f"/runs/{run.pk}/attempts"):
        html = admin_client.get(page).content.decode()
        assert "&lt;script&gt;alert(1)" in html and "<script>alert" not in html and "Show the line in the log" in html


def test_a_culprit_that_reports_just_after_its_victims_is_on_the_only_card(job, bot):
    for rank in (0, 1, 3):
        job.fail(rank, CLOSED)
    job.wait(2)
    job.fail(2, "ValueError: bad batch")
    job.wait(60)
    [card] = bot.messages
    assert "ValueError: bad batch" in card.text and "closed by peer" not in card.text
    assert card.at <= START + 3


def test_a_culprit_that_reports_late_gets_one_follow_up(job, bot, pager, world):
    world.route(pager, keep_going=True)
    for rank in (0, 1, 3):
        job.fail(rank, CLOSED)
    job.wait(20)
    job.fail(2, "ValueError: bad batch")
    job.wait(60)
    assert bot.titles == ["llama crashed", "Update: llama crashed"]
    assert "ValueError: bad batch" in bot.messages[1].text and "closed by peer" not in bot.messages[1].text
    assert [event["type"] for event in events(pager)] == ["alert.opened", "alert.updated"]
    assert events(pager)[1]["data"]["alert"]["diagnosis"]["ranks"] == [2]


def test_a_large_job_is_paged_at_once_and_diagnosed_again_when_its_endings_pause(world, bot, monkeypatch):
    made = []
    monkeypatch.setattr("heartbeat.pacing.MIN_RANKS", 8)
    monkeypatch.setattr(gather, "_console_lines", lambda attempt: made.append(attempt) or [])
    job = Training(world, hosts=6)
    for rank in range(11):
        job.fail(rank, CLOSED)
        job.wait(1)
    assert len(made) == len(bot.messages) == 1
    job.fail(11, ECC, ago=20)
    job.wait(6)
    assert len(made) == 2 and job.diagnosis == ("gpu_fault", [11])


@pytest.mark.twice
def test_victims_that_report_later_change_nothing(job, bot):
    job.fail(2, "ValueError: bad batch")
    job.wait(10)
    before = Alert.objects.values("summary", "hosts", "detail").get()
    for rank in (0, 1, 3):
        job.fail(rank, CLOSED, ago=30)  # their clocks are behind
        job.wait(5)
    assert Alert.objects.values("summary", "hosts", "detail").get() == before and len(bot.messages) == 1


def test_more_ranks_that_fail_alike_are_no_news(job, bot):
    for rank in range(4):
        job.fail(rank, "KeyError: 'labels'")
        job.wait(6)
    assert len(bot.messages) == 1


def test_without_a_diagnosis_worker_the_page_goes_at_once_with_what_is_known(job, bot):
    job.fail(2, OOM)
    job.wait(1, diagnosing=False)
    assert OOM in bot.messages[0].text and "ank 2 on n1" in bot.messages[0].text
    job.wait(30)
    assert len(bot.messages) == 1 and Alert.objects.get().log_url


def test_a_diagnosis_that_breaks_costs_no_page(job, bot, monkeypatch):
    monkeypatch.setattr(store, "diagnose", lambda case: 1 / 0)
    job.fail(2, OOM)
    job.wait(6)
    assert "Failed at step 19." in bot.messages[0].text and "Hosts: n1" in bot.messages[0].text


@pytest.fixture
def groups(world, bot):
    owner, infra = world.channel("owner"), world.channel("infra")
    world.route(owner, match={"diagnosis": ["gpu_oom", "user_code"]})
    world.route(infra, match={"diagnosis": "gpu_fault"})
    return lambda: [len(group.messages) for group in (bot, owner, infra)]


@pytest.mark.parametrize(("error", "expected"), [(OOM, [0, 1, 0]), (ECC, [0, 0, 1]), (CLOSED, [1, 0, 0])])
@pytest.mark.twice
def test_a_diagnosis_that_comes_in_time_chooses_the_only_group(job, groups, error, expected):
    job.fail(0, CLOSED)
    job.wait(1)
    job.fail(2, error)
    job.wait(60)
    assert groups() == expected


def test_a_diagnosis_that_comes_after_the_page_routes_the_alert_again(job, groups):
    job.fail(0, CLOSED)
    job.wait(20)
    assert groups() == [1, 0, 0]
    job.say(2, job.printed(traceback(ECC)))  # console lines alone, which the rules never see
    job.wait(60)
    assert groups() == [2, 0, 1]


def test_a_pager_that_learns_of_a_crash_after_the_restart_is_told_that_it_is_over(job, bot, pager, world):
    world.route(pager, match={"diagnosis": "gpu_fault"})
    job.fail(0, CLOSED)
    job.wait(10)
    Job("j#1", size=2).post_all(job.at, {"step": 20, "loss": 1})
    job.wait(15)
    assert Alert.objects.get().resolution == "restarted"
    job.fail(2, ECC, ago=26)
    job.wait(30)
    assert [event["type"] for event in events(pager)] == ["host.opened", "alert.opened", "alert.resolved"]


def test_routes_that_cannot_match_a_diagnosis_are_refused_or_get_a_warning(world, bot):
    group = world.channel("group")
    with pytest.raises(ValidationError, match="no diagnosis 'oom'; use gpu_oom"):
        world.route(group, match={"diagnosis": ["oom"]})
    useless = world.route(group, match={"diagnosis": "*", "rule": "spike"})
    assert "only crash, stall and host_fault" in Linter().route_warnings(useless)[0]
    assert not Linter().route_warnings(world.route(group, match={"diagnosis": "gpu_fault", "rule": "host_fault"}))
    world.route(group, match={"diagnosis": "*"})
    assert not Linter().route_warnings(world.route(group, match={"cluster": "*"}))


def hang(job, seconds):
    for _ in range(seconds // 5):
        for rank in range(4):
            job.say(rank, ping(19, stack=LOADS if rank == 2 else WAITS))
        job.wait(5)


def test_a_hung_rank_is_named_when_the_others_time_out_and_the_launcher_ends_it(job, bot):
    hang(job, 10)
    for rank in (0, 1, 3):
        job.say(rank, job.printed(WATCHDOG.format(rank=rank)), end("failed", "Killed by SIGABRT"))
    job.say(2, end("terminated", "Received SIGTERM"))
    job.wait(10)
    [card] = bot.messages
    assert job.diagnosis == ("hang", [2]) and "dataloader.py:88" in card.text and "Stack of rank 2" in card.text
    assert "memory" not in card.text


def test_a_hang_stays_the_cause_when_the_job_is_cancelled_but_not_once_it_has_gone_on(world, bot, api):
    job = Training(world, rules={"stall": {"after": 10}})
    hang(job, 20)
    assert len(bot.messages) == 1 and job.diagnosis == ("hang", [2])
    job.job.post_all(job.at, end("terminated", "Received SIGTERM"))
    job.wait(5)
    assert job.diagnosis == ("hang", [2])

    job = Training(world, run="recovers", rules={"stall": {"after": 10}})
    hang(job, 20)
    job.job.post_all(job.at, {"step": 20, "loss": 1}, end("finished"))
    job.wait(5)
    assert api.get(f"/api/v1/runs/{job.job.run.pk}/diagnosis").json()["cause"] == "hang"
    assert store.endings_of(job.job.run) == {}


@pytest.mark.slow
def test_of_512_ranks_the_one_that_printed_nothing_is_named(world):
    job = Training(world, hosts=64, size=8)
    for host in range(64):
        ranks = [rank for rank in job.job.ranks(host) if rank != 337]
        aborted = [(job.printed(WATCHDOG.format(rank=rank)), end("failed", "Killed by SIGABRT")) for rank in ranks]
        job.job.send(0, [job.job.batch(0, rank, *beats) for rank, beats in zip(ranks, aborted, strict=True)])
    job.wait(5)
    assert job.diagnosis[1] == [337] and Alert.objects.get().hosts == ["n42"]


@pytest.mark.slow
@pytest.mark.twice
def test_one_error_among_many_alike_is_kept_whole_with_few_queries(world):
    job = Training(world, hosts=32, size=8)
    for host in range(32):
        texts = {rank: traceback(ECC if rank == 250 else f"{CLOSED}{rank}") for rank in job.job.ranks(host)}
        job.job.send(
            0, [job.job.batch(0, rank, job.printed(text), end("failed", text)) for rank, text in texts.items()]
        )
    with CaptureQueriesContext(connection) as queries:
        case = gather.case_of(fetch_run().attempt, START, is_stalled=False)
    assert len(queries) < 20 and len({id(ending.message) for ending in case.endings}) == 2
    ranks = [line.rank for line in case.logs[0].lines]
    assert (ranks.count(250), ranks.count(249), len(set(ranks))) == (4, 1, 256)
    job.wait(5)
    assert job.diagnosis == ("gpu_fault", [250])


def test_a_flood_from_one_rank_is_read_from_its_end_and_costs_the_others_no_line(job, monkeypatch):
    monkeypatch.setattr(gather, "MAX_LINES", 1000)
    job.say(2, job.printed(traceback(OOM)))
    for start in range(0, 5000, 500):
        job.say(0, job.printed("\n".join(f"retry {number}" for number in range(start, start + 500))))
    lines = gather.case_of(fetch_run().attempt, START, is_stalled=False).logs[0].lines
    assert (len(lines), lines[3].text, lines[-1].text) == (1000, OOM, "retry 4999")


def memory(percent):
    return {"msg_type": "device_stats", "device": "cpu", "metrics": {"cpu_vm_percent": percent}}


@pytest.mark.parametrize(
    ("values", "percents", "facts"),
    [
        ([1, None, None], [40, 70, 99], ["loss is NaN at step 21", "memory on n0 climbed from 70% to 99%"]),
        ([1, None, 1], [97, 97, 97], []),
    ],
)
def test_a_nan_at_the_end_and_memory_that_climbed_are_evidence(job, values, percents, facts):
    for step, (value, percent) in enumerate(zip(values, percents, strict=True), 20):
        job.say(0, {"step": step, "loss": value}, memory(percent))
        job.wait(1)
    assert [fact.text for fact in gather.case_of(fetch_run().attempt, START, is_stalled=False).curves] == facts


@pytest.mark.twice
def test_the_api_gives_the_newest_attempt_that_failed_or_the_one_asked_for(job, api, api_with):
    url = f"/api/v1/runs/{job.job.run.pk}/diagnosis"
    assert api.get(url).status_code == 404
    job.job.post_all(0, end("failed", traceback(OOM)))
    assert api.get(url).json()["cause"] == "gpu_oom"  # before the worker has got to it
    Job("j#1", size=2).post_all(1, {"step": 1, "loss": 1}, end("failed", traceback(ECC)))
    Job("j#2", size=2).post_all(2, {"step": 1, "loss": 1}, end("finished"))
    job.wait(5)
    causes = [api.get(url, {"attempt": number}).json().get("cause") for number in (1, 2, 3, 4)]
    assert causes == ["gpu_oom", "gpu_fault", None, None] and api.get(url).json()["attempt"] == 2
    assert api.get(url, {"attempt": "last"}).status_code == 400
    assert api_with("read", cluster="other").get(url).status_code == 404


@pytest.mark.twice
def test_a_diagnosis_outlives_its_log_and_then_needs_no_more_work(job):
    job.say(2, job.printed(traceback(OOM)))
    job.job.post_all(0, end("failed", "Exited with code 1"))
    job.wait(5)
    upkeep.expire(START + 100)
    job.wait(30)
    job.world.now += schedule.WATCH_SECONDS
    job.wait(1)
    assert AttemptDiagnosis.objects.get().error == OOM and not PendingDiagnosis.objects.exists()
    housekeeping.delete_run(job.job.run)
    assert not AttemptDiagnosis.objects.exists()


@pytest.mark.twice
def test_deleting_the_logs_deletes_what_was_quoted_and_keeps_the_cause(job, api, bot):
    job.fail(2, "ValueError: my secret")
    job.wait(5)
    run_id, alert_id = job.job.run.pk, Alert.objects.get().pk
    assert api.delete(f"/api/v1/runs/{run_id}/logs").status_code == 204
    job.fail(0, CLOSED)
    job.wait(10)
    for route in (f"runs/{run_id}/diagnosis", f"runs/{run_id}", f"alerts/{alert_id}"):
        assert "my secret" not in api.get(f"/api/v1/{route}").content.decode()
    assert job.diagnosis == ("user_code", [2]) and len(bot.messages) == 1


@pytest.mark.twice
def test_the_work_of_a_killed_worker_is_taken_over(job):
    job.fail(2, OOM)
    evaluate_due(START)
    assert schedule.take(PendingDiagnosis.objects.get(), START)
    diagnose_due(START + 10)
    assert not AttemptDiagnosis.objects.exists()
    diagnose_due(START + schedule.LEASE_SECONDS)
    assert job.diagnosis == ("gpu_oom", [2])


@pytest.mark.twice
def test_goodput_charges_each_failure_with_the_time_that_it_cost(db, admin_client):
    def fail(launch, error):
        launch.say(msg_type="end", status="failed", message=traceback(error))
        launch.flush()
        schedule.request([fetch_run().attempt_id], launch.now)
        diagnose_due(launch.now)
        return launch.now

    gpus = {"labels": {"gpus": "36"}}
    ended = fail(test_goodput.Job(**gpus).wait(30).train(100).wait(202), ECC)
    ended = fail(test_goodput.Job(ended + 300, step=80, **gpus).wait(60).train(40), OOM)
    last = test_goodput.Job(ended + 50, step=120, **gpus).wait(50).train(10).end()
    losses = for_run(fetch_run(), last.now).lost_by_cause
    # The stall, the time down, the start-up, and 20 steps at 2 s.
    assert [(loss.cause, loss.failures) for loss in losses] == [("gpu_fault", 1), ("gpu_oom", 1)]
    assert [loss.seconds for loss in losses] == pytest.approx([200 + 300 + 60 + 40, 50 + 50], abs=3)
    assert losses[0].gpu_hours == pytest.approx(6, abs=0.05)
    [late] = for_runs(Run.objects.all(), ended + 25, last.now, last.now).lost_by_cause
    assert (late.cause, late.seconds) == ("gpu_oom", pytest.approx(75, abs=3))
    assert "What failures cost" in admin_client.get(f"/runs/{fetch_run().pk}/goodput").content.decode()
