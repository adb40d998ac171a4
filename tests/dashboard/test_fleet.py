import html
import re
import time

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from alerts.models import Alert, Channel
from heartbeat import lifecycle, pulse
from heartbeat.models import Attempt, Cluster, ComponentHealth, Run
from tests.dashboard.conftest import job, losses, text_of


def names(client, **query):
    rows = client.get("/", query).context["rows"]
    return [row["run"].experiment if row["size"] > 1 else row["run"].name for row in rows]


def lost(name, **envelope):
    run = job(name=name, **envelope)
    lifecycle.mark_lost(run.attempt, time.time(), time.time())
    return run


def test_an_empty_server_shows_how_to_send_the_first_heartbeat(admin, settings):
    assert f"export TRAINBEAT_URL={settings.PUBLIC_URL}" in text_of(admin.get("/"))


def test_an_empty_server_does_not_try_to_refresh_a_list_that_it_lacks(admin):
    assert "#runs" not in text_of(admin.get("/"))
    job()
    assert 'hx-select-oob="#runs"' in text_of(admin.get("/"))


def test_what_needs_attention_comes_first(admin):
    Run.objects.filter(pk=job(name="stuck").pk).update(state="stalled")
    job(*losses(2.0, "NaN", "NaN", "NaN", "NaN"), name="broken")
    job(name="healthy")
    job({"msg_type": "end", "status": "finished"}, name="done")
    assert names(admin) == ["stuck", "broken", "healthy", "done"]
    page = text_of(admin.get("/"))
    assert page.index("Needs attention") < page.index("loss is NaN") < page.index("<table")


def test_a_healthy_fleet_says_so_until_a_channel_breaks(admin):
    job()
    assert "Nothing needs attention" in text_of(admin.get("/"))
    Channel.objects.create(name="oncall", url="https://open.feishu.cn/x", broken_since=1, last_error="Bad token.")
    page = text_of(admin.get("/"))
    assert "not reaching the channel oncall" in page and "Nothing needs attention" not in page


def test_a_row_shows_speed_loss_and_gpu_use(admin):
    gpus = [{"msg_type": "device_stats", "device": f"gpu{n}", "gpu_percent": 80 + 10 * n} for n in range(2)]
    job(*({"step": n, "time": 1e9 + 4 * n, "loss": 5.25 - n} for n in range(4)), *gpus, labels={"demo": "true"})
    page = text_of(admin.get("/"))
    assert all(part in page for part in ("4 s/step", "<polyline", "2.25", "</span>85%", "A simulated job"))


def test_an_experiment_folds_into_one_row_until_someone_searches(admin):
    for number in range(5):
        job(*losses(5.0 - number), name=f"lr-{number}", experiment="sweep")
    job(name="alone", experiment="only-one")
    assert names(admin) == ["alone", "sweep"]
    folded = admin.get("/").context["rows"][1]
    assert (folded["size"], folded["winner"].value, folded["states"]) == (5, 1.0, [("running", 5)])
    assert names(admin, q="lr-", sort="name") == [f"lr-{number}" for number in range(5)]


def test_jobs_that_only_share_a_branch_are_not_hidden_in_its_row(admin):
    end = {"msg_type": "end", "status": "finished"}
    for name in "abc":
        job(end, name=name, experiment="main")
    job(name="live", experiment="main")
    assert names(admin) == ["live", "c", "b", "a"]
    job(end, name="d", experiment="main")
    assert names(admin) == ["live", "main"]
    assert admin.get("/").context["rows"][1]["states"] == [("finished", 4)]


def test_filters_and_search_live_in_the_address(person):
    job(name="Llama-a", owner="ada", labels={"tier": "prod"})
    job(name="llama-b", owner="bo", cluster="h100")
    lost("bert", owner="ada")
    ada = person()
    assert names(ada, mine="1", sort="name") == ["bert", "Llama-a"]
    assert names(ada, q="llama bo") == names(ada, cluster="h100") == names(ada, owner="bo") == ["llama-b"]
    assert names(ada, q="tier=prod") == ["Llama-a"]
    assert names(ada, state="lost") == ["bert"]
    assert names(ada, q="%") == []


@pytest.mark.parametrize("key", ["step", "speed", "loss", "gpu", "progress", "name", "owner", "cluster"])
def test_each_column_sorts_both_ways(admin, key):
    for n in (2, 1, 3):
        steps = [{"step": step * n, "time": 1e9 + step, "loss": n} for step in (1, 2)]
        gpu = {"msg_type": "device_stats", "gpu_percent": n}
        job(*steps, gpu, name=f"run{n}", owner=f"owner{n}", cluster=f"cluster{n}", ago=4 - n)
    assert names(admin, sort=key) == names(admin, sort=f"-{key}")[::-1] == ["run1", "run2", "run3"]


@pytest.mark.once
def test_ten_thousand_runs_take_as_many_queries_as_ten(admin):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            assert admin.get("/").status_code == 200
        return len(captured)

    for number in range(10):
        job(*losses(3.0, "NaN" if number else 2.0), name=f"real-{number}")
    few = queries()
    clusters = Cluster.objects.bulk_create(Cluster(name=f"c{n}") for n in range(20))
    runs = Run.objects.bulk_create(
        Run(cluster=clusters[n % 20], name=f"r{n}", created=0, experiment=f"e{n % 40}" if n % 3 else "")
        for n in range(9990)
    )
    Attempt.objects.bulk_create(Attempt(run=run, number=1, started=0, first_time=0) for run in runs)
    assert queries() == few


def test_lost_runs_are_closed_in_bulk_by_those_who_may(person):
    mine, also_mine, theirs = lost("a", owner="ada"), lost("b", owner="ada"), lost("c", owner="bo")
    elsewhere, alive = lost("d", cluster="h100"), job(name="e", owner="ada")
    ticked = [mine.pk, also_mine.pk, theirs.pk, alive.pk]
    page = text_of(person().post("/runs/close", {"run": ticked}, follow=True))
    assert "Closed 2 lost runs" in page and "left open" in page
    assert set(Run.objects.filter(state="lost")) == {theirs, elsewhere}
    person("op", "operator").post("/runs/close?state=lost&cluster=a100", {"all": ""})
    assert dict(Run.objects.exclude(state="stopped").values_list("name", "state")) == {"d": "lost", "e": "running"}


def test_open_pages_learn_that_the_rules_have_stopped_running(admin):
    pulse.record("rules", time.time() - 600)
    assert "have not run for 10 min" in admin.get("/status").json()["problem"]
    pulse.record("rules", time.time())
    assert admin.get("/status").json() == {"firing": 0, "problem": ""}


def test_open_pages_learn_of_a_worker_that_never_started_and_of_stopped_delivery(admin):
    now = time.time()
    pulse.record(pulse.INGEST, now)
    assert admin.get("/status").json()["problem"] == ""
    ComponentHealth.objects.update(since=now - 600)
    assert "The rules have not run for 10 min" in admin.get("/status").json()["problem"]
    pulse.record("rules", now)
    pulse.record("delivery", now - 300)
    assert "Delivery has not run for 5 min" in admin.get("/status").json()["problem"]
    pulse.record("delivery", now)
    assert admin.get("/status").json()["problem"] == ""


def test_a_folded_experiment_shows_that_one_of_its_runs_is_alerting(admin):
    for name in ("a1", "a2", "a3", "a4", "a5", "b1", "b3", "b4", "b5"):
        job(name=name, experiment=name[0])
    job(*losses(2.0, "NaN", "NaN", "NaN", "NaN"), name="b2", experiment="b")
    rows = text_of(admin.get("/")).split('<tr class="folded">')[1:]
    assert [("name=b" in row, "Alert</span>" in row) for row in rows] == [(True, True), (False, False)]


END = {"msg_type": "end", "status": "finished"}


def test_a_shared_branch_folds_by_person_and_cluster_and_a_newcomers_runs_stay_in_sight(person):
    for owner, cluster, count in (("ada", "a100", 5), ("bo", "a100", 6), ("ada", "h100", 5), ("new", "a100", 2)):
        for number in range(count):
            job(*losses(2), END, name=f"{owner}-{cluster}-{number}", owner=owner, cluster=cluster, experiment="main")
    ada = person()
    rows = ada.get("/").context["rows"]
    found = [(row["run"].owner, row["run"].cluster.name, row["size"]) for row in rows]
    assert found == [("new", "a100", 1), ("new", "a100", 1), ("ada", "h100", 5), ("bo", "a100", 6), ("ada", "a100", 5)]
    assert rows[3]["states"] == [("finished", 6)]
    page = text_of(ada.get("/?mine=1&cluster=a100"))
    [link] = re.findall(r'href="(/experiment[^"]*)"', page)
    opened = text_of(ada.get(html.unescape(link)))
    assert set(re.findall(r">(\w+-\w100)-\d<", opened)) == {"ada-a100"}


@pytest.mark.parametrize("path", ["/", "/alerts", "/recap"])
def test_mine_says_why_a_job_with_the_shared_token_is_missing(person, path):
    job(owner="root")
    ada = person()
    assert "shared token" in text_of(ada.get(path, {"mine": 1})) and "shared token" not in text_of(ada.get(path))


def test_unhealthy_runs_have_a_filter_and_a_new_crash_comes_before_the_healthy(admin):
    crash = {"msg_type": "end", "status": "failed"}
    job(crash, name="old crash", ago=3 * 86_400)
    job(crash, name="seen crash")
    admin.post(f"/alerts/{Alert.objects.latest('id').pk}/ack")
    job(crash, name="crash")
    job(*losses(2.0, "NaN", "NaN", "NaN", "NaN"), END, name="ended in NaN")
    job(name="healthy")
    job(END, name="done")
    assert names(admin) == ["crash", "healthy", "seen crash", "old crash", "done", "ended in NaN"]
    assert names(admin, state="unhealthy") == ["crash", "seen crash", "old crash", "ended in NaN"]


def test_a_row_names_its_goal_and_shows_percent_done_and_a_pending_stop(admin):
    run = job({"step": 250, "loss": 0.01, "reward": 0.8125}, total_steps=1000)
    admin.post(f"/runs/{run.pk}/stop")
    for number in range(5):
        job({"step": 1, "loss": number, "reward": number / 10}, name=f"grpo-{number}", experiment="grpo")
    page = text_of(admin.get("/"))
    assert all(part in page for part in ("reward</span>0.8125", "25%", "Asked to stop", "best reward", '"grpo-4">0.4<'))
