import gzip
import re
import time

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from alerts import incidents
from alerts.models import Alert, Channel, Rule, RuleState, Silence
from alerts.pipeline import evaluate_due
from heartbeat import lifecycle
from heartbeat.ingest.admission import gate
from heartbeat.models import Run
from tests.dashboard.conftest import HOSTILE, job, losses, text_of
from tests.heartbeat.mlperf.logs import heartbeats, launch
from tests.support.jobs import fetch_run, send

GIB = 2**30
CRASH = {"msg_type": "end", "status": "failed", "message": "Traceback\nValueError: bad shard"}


def get(client, path, query, **options):
    """Get a page. If it refuses some of the parameters, ask again with only those that it takes."""
    response = client.get(path, query, **options)
    if response.status_code == 400:
        known = re.findall(r"\w+", re.split("It takes|可用的参数有", response.context["detail"])[-1])
        response = client.get(path, {key: query[key] for key in known if key in query}, **options)
    return response


def every_page(run):
    tabs = ("", "/charts", "/attempts", "/stacks", "/goodput", "/rules", "/config", "/mlperf", "/stop")
    settings = ("", "/tokens", "/users", "/channels", "/routes", "/silences", "/rules")
    return [
        *("/", "/alerts", "/cluster", "/cluster/goodput", "/mlperf", "/compare", "/compare/charts", "/runs/metrics"),
        "/recap",
        *(f"/runs/{run.pk}{tab}" for tab in tabs),
        *(f"/settings{tab}" for tab in settings),
        *(f"/alerts/{alert.pk}" for alert in run.alerts.all()),
    ]


@pytest.mark.parametrize("language", ["en", "zh-hans"])
def test_what_a_job_sends_stays_text_on_every_page(admin, language):
    about = dict.fromkeys(("cluster", "host", "owner", "experiment", "job_id", "commit"), HOSTILE)
    about |= {"labels": {HOSTILE: HOSTILE, "items": "x"}, "config": {HOSTILE: HOSTILE, "items": 1}}
    about["rules"] = {HOSTILE: {"type": "threshold", "metric": HOSTILE, "above": 1}}
    job(name="other", experiment=HOSTILE, config={HOSTILE: 2})
    run = job(
        *heartbeats([*launch(benchmark=HOSTILE)[:-1], f":::MLLOG {HOSTILE}"]),
        {"step": 10**6, "metrics": {HOSTILE: 5, "loss": 1e308}},
        {"msg_type": "device_stats", "device": HOSTILE, "gpu_percent": 1e308, "gpu_memory_used_bytes": -1},
        {"msg_type": "ping", "phase": HOSTILE, "stack": HOSTILE},
        name=HOSTILE,
        **about,
    )
    assert run.alerts.exists()
    for path in [*every_page(run), "/experiment"]:
        response = get(
            admin, path, {"name": HOSTILE, "run": run.pk}, headers={"Accept-Language": language}, follow=True
        )
        assert response.status_code == 200, path
        if "html" in response["Content-Type"]:
            assert "<img src=x" not in text_of(response) and 'href="//example' not in text_of(response), path


ODD_TO_A_DATABASE = ["\0", "-1", "9" * 30, "train_metrics:\0", "é" * 999]
ODD_TO_A_VIEW = ["", "²", "nan", "a__b=c", "0=1", "-"]


@pytest.mark.parametrize(
    "odd", [*ODD_TO_A_DATABASE, *(pytest.param(odd, marks=pytest.mark.once) for odd in ODD_TO_A_VIEW)]
)
def test_a_mistyped_address_never_breaks_a_page(admin, odd):
    run = job(*losses(2.0, 1.0), CRASH, experiment="sweep")
    keys = "q cluster state owner experiment sort page run step from to rank host stage metric free days attempt"
    for path in [*every_page(run), "/experiment", "/settings/rules/edit", f"/runs/{'9' * 30}", f"/alerts/{'9' * 30}"]:
        for query in (dict.fromkeys([*keys.split(), "severity", "name", "type"], odd), {"q": odd, "sort": odd}):
            if path == "/cluster" and "free" in query:
                assert admin.get(path, {"free": query.pop("free")}).status_code in (200, 400)
            assert get(admin, path, query).status_code in (200, 302, 404), path


def test_every_page_of_a_run_that_has_not_started_works(admin):
    run = lifecycle.expect("a100", "queued", 1800, time.time())
    assert all(get(admin, path, {"run": run.pk}, follow=True).status_code == 200 for path in every_page(run))
    assert "due to start within 30 min" in text_of(admin.get(f"/runs/{run.pk}"))


def test_an_unknown_address_and_a_crash_get_pages_of_our_own(admin, monkeypatch):
    assert "There is no page at this address" in text_of(admin.get("/nowhere"), 404)
    monkeypatch.setattr("dashboard.fleet.list_rows", None)
    admin.raise_request_exception = False
    assert "Something went wrong" in text_of(admin.get("/"), 500)


def test_without_the_database_every_page_says_so_and_the_login_outlasts_it(admin):
    def fail(*query):
        raise OperationalError("connection refused")

    admin.raise_request_exception = False
    paths = [*every_page(job()), "/login", "/status"]
    with connection.execute_wrapper(fail):
        for path in paths:
            assert "The database is unavailable" in text_of(admin.get(path), 503), path
        chinese = admin.get("/", headers={"Accept-Language": "zh-CN"})
    assert "数据库不可用" in text_of(chinese, 503) and chinese["Retry-After"] == "5"
    assert admin.get("/").status_code == 200


def test_the_header_says_the_state_in_words_in_either_language(admin):
    phase = {"msg_type": "ping", "phase": "checkpoint", "phase_limit": "4m"}
    run = job({"step": 1, "loss": 2}, phase, ago=420)
    job(phase)
    assert "no progress for 7 min, limit 4 min, in checkpoint" in text_of(admin.get(f"/runs/{run.pk}"))
    chinese = text_of(admin.get(f"/runs/{run.pk}", headers={"Accept-Language": "zh-CN"}))
    assert "已有 7 分钟没有进展，上限 4 分钟，处于 checkpoint 阶段" in chinese


def test_stacks_are_grouped_with_the_odd_one_first(admin):
    for rank in range(6):
        stack = "data.py:4 in read" if rank == 3 else "c10d.py:9 in all_reduce"
        run = job({"msg_type": "ping", "step": 7, "stack": stack}, rank=rank, process=f"p{rank}")
    page = text_of(admin.get(f"/runs/{run.pk}/stacks"))
    assert page.index("Odd one out") < page.index("data.py:4") < page.index("5 ranks: 0–2, 4–5")


def test_only_the_owner_or_an_operator_may_stop_a_run_and_only_by_confirming(person):
    run = job(owner="ada")
    stop, bo, ada = f"/runs/{run.pk}/stop", person("bo"), person("ada")
    assert (bo.get(stop).status_code, bo.post(stop).status_code) == (403, 403)
    assert stop not in text_of(bo.get(f"/runs/{run.pk}"))
    assert "Stop llama?" in text_of(ada.get(stop)) and send({"step": 2}).stop is None
    ada.post(stop, {"reason": "wrong data", "attempt": 1})
    assert send({"step": 3}).stop == {"reason": "Stopped by ada: wrong data"}


def test_a_confirmation_from_before_a_restart_stops_nothing(admin):
    job(process="a")
    run = job(process="b")
    assert "has restarted" in text_of(admin.post(f"/runs/{run.pk}/stop", {"attempt": 1}, follow=True))
    assert fetch_run().attempt.stop_requested is None


def test_an_alert_shows_its_evidence_and_delivery_and_is_acknowledged_and_silenced_by_its_owner(person):
    Channel.objects.create(name="default", url="https://open.feishu.cn/open-apis/bot/v2/hook/secret-part")
    job({"step": 4, "loss": 2}, CRASH, owner="ada")
    path, ada, bo = f"/alerts/{Alert.objects.get().pk}", person("ada"), person("bo")
    page = text_of(bo.get(path))
    assert "ValueError: bad shard" in page and "Waiting" in page and "secret-part" not in page
    assert (bo.post(f"{path}/ack").status_code, bo.post(f"{path}/silence").status_code) == (403, 403)
    assert ada.post(f"{path}/ack", {"next": "/alerts"})["Location"] == "/alerts"
    ada.post(f"{path}/silence", {"hours": 4})
    silence = Silence.objects.get()
    assert (silence.match, round(silence.ends - silence.starts)) == ({"rule": "crash"}, 4 * 3600)
    assert "Acknowledged by ada" in text_of(bo.get(path)) and "Silenced by ada until <time" in text_of(bo.get(path))
    assert [state for _, state in bo.get("/alerts").context["rows"]] == ["silenced"]
    assert not bo.get("/alerts?mine=1").context["rows"] and not bo.get("/alerts?state=resolved").context["rows"]


@pytest.mark.parametrize(("subject", "name"), [({"host": "node-7", "cluster": "a100"}, "node-7"), ({}, "Trainbeat")])
def test_an_alert_without_a_run_is_shown_and_only_an_operator_responds_to_it(person, subject, name):
    cluster = job().cluster
    where = subject | {"cluster": cluster} if subject else {}
    alert = incidents.open_alert(
        time.time(), rule="disk", type="disk", severity="critical", summary="It is full.", **where
    )
    path, ada, operator = f"/alerts/{alert.pk}", person("ada"), person("op", "operator")
    for page in ("/", "/alerts", f"/alerts?q={subject.get('host', 'disk')}&cluster={subject.get('cluster', '')}", path):
        main = text_of(operator.get(page)).partition("<main")[2]
        assert name in main and "It is full." in main and f"{path}/ack" in main, page
    assert not operator.get("/").context["rows"][0]["alerting"]
    assert ada.post(f"{path}/ack").status_code == ada.post(f"{path}/silence").status_code == 403
    assert "Acknowledged by op" in text_of(operator.post(f"{path}/ack", follow=True))
    assert "Silenced by op" in text_of(operator.post(f"{path}/silence", follow=True))
    assert operator.get("/settings/silences").status_code == 200


@pytest.mark.on_postgres
def test_a_sweep_of_two_hundred_shows_only_what_differs_and_sorts_numbers_as_numbers(admin):
    for n in range(200):
        config = {"model": "gpt", "optimizer": {"lr": f"{n + 1}e-5", "beta": 0.9}, **({"extra": True} if n else {})}
        send(*losses(9.0, abs(n - 120) + 1.0, 500.0 if n else "NaN"), run=f"run{n}", experiment="big", config=config)
    evaluate_due(time.time())

    def table(**query):
        return admin.get("/experiment", {"name": "big", **query}).context

    assert [key.label for key in table()["table"].keys] == ["optimizer.lr", "extra"]
    assert table()["entries"][0].run.name == "run120"
    assert [entry.run.name for entry in table(sort="-config.optimizer.lr")["entries"]] == [
        f"run{n}" for n in range(199, -1, -1)
    ]
    assert table(sort="last")["entries"][-1].run.name == table(sort="-last")["entries"][-1].run.name == "run0"


def test_the_cluster_page_tells_busy_idle_and_unreported_apart_and_finds_free_memory(admin):
    def gpu(index, percent, used):
        memory = {"gpu_memory_used_bytes": used * GIB, "gpu_memory_total_bytes": 80 * GIB}
        return {"msg_type": "device_stats", "device": f"gpu{index}", "gpu_percent": percent, **memory}

    job(gpu(0, 0, 1), name="last week's", host="n2", ago=86_400)
    job(gpu(0, 0, 1), name="quiet", host="n10", ago=600)
    job(gpu(0, 0, 1), {"msg_type": "end", "status": "finished"}, name="ended", host="n11")
    job(gpu(0, 97, 70), gpu(1, 0, 2), gpu(2, None, 30), name="llama", host="n2")
    job(name="no gpus", host="n3")

    def found(**query):
        hosts = admin.get("/cluster", query).context["hosts"]
        return [(h.name, g.name, g.state, g.free, *g.runs.values()) for h in hosts for g in h.gpus.values()]

    idle = ("n2", "gpu1", "idle", 78, "llama")
    assert found() == [
        *(("n2", "gpu0", "busy", 10, "llama"), idle, ("n2", "gpu2", "busy", 50, "llama")),
        *(("n10", "gpu0", "unreported", None), ("n11", "gpu0", "unreported", None)),
    ]
    assert found(free="60") == found(state="idle") == [idle]
    assert "No GPU reported by" in text_of(admin.get("/cluster?q=n3"))


def test_a_gpu_that_has_fallen_off_the_bus_is_marked_until_it_reports_again(admin):
    gpu = {"msg_type": "device_stats", "device": "gpu0"}
    job(gpu | {"gpu_percent": 97}, host="n1", ago=20)
    job(gpu | {"gpu_lost": 1}, host="n1", ago=10)
    assert re.search('class="gpu lost">.*?Off the bus</span>', text_of(admin.get("/cluster?state=lost")), re.S)
    job(gpu | {"gpu_percent": 97}, host="n1")
    assert not admin.get("/cluster?state=lost").context["paging"]
    assert "Busy 97%" in text_of(admin.get("/cluster"))


def test_a_live_runs_header_loads_its_rule_state_once(admin):
    run = job()
    with CaptureQueriesContext(connection) as queries:
        assert "limit" in text_of(admin.get(f"/runs/{run.pk}"))
    assert sum(RuleState._meta.db_table in query["sql"] for query in queries) == 1


def test_goodput_is_shown_for_a_run_and_its_cluster(admin):
    began = time.time() - 1000
    steps = [{"step": n, "time": began + 100 + n, "loss": 2} for n in range(901)]
    run = job(
        {"msg_type": "ping", "time": began}, *steps, {"msg_type": "end", "status": "finished"}, labels={"gpus": "36"}
    )
    for path in (f"/runs/{run.pk}/goodput", "/cluster/goodput"):
        response = admin.get(path)
        shares = {part.key: part.share for part in response.context["parts"] if part.share > 0.01}
        assert shares == pytest.approx({"training": 0.9, "startup": 0.1}, abs=0.01)
        assert '<dd class="figure">1.0</dd>' in text_of(response)


def log(name, lines):
    return SimpleUploadedFile(name, gzip.compress("\n".join(lines).encode()))


def test_logs_uploaded_from_the_browser_are_scored_as_a_set(person):
    paces = (100, 200, 400)
    logs = [log(f"{pace}.gz", launch(at=pace * 10, benchmark="llama31_405b", pace=pace)) for pace in paces]
    response = person().post("/mlperf", {"logs": logs, "cluster": "a100", "experiment": "set"}, follow=True)
    page = text_of(response)
    assert response.context["score"].score_s == pytest.approx(420)
    assert "7.000 min" in page and "fastest" in page and "slowest" in page
    assert set(Run.objects.values_list("owner", flat=True)) == {"ada"}


def test_the_mlperf_panel_lists_problems_and_skipped_lines(admin):
    lines = [*launch()[:-1], ':::MLLOG {"key": "cut']
    form = {"cluster": "a100", "run": "unfinished"}
    page = text_of(admin.post("/mlperf", form | {"logs": log("a.gz", lines)}, follow=True))
    assert "run_stop" in page and f"Line {len(lines)}" in page and "not the official" in page and "≤ 3.3" in page
    assert "uploaded before" in text_of(admin.post("/mlperf", form | {"logs": log("a.gz", lines)}, follow=True))


def test_an_upload_that_cannot_be_used_says_why_and_stores_nothing(person):
    ada = person()
    job(name="theirs", owner="bo")
    for form, field in (
        ({"logs": log("notes.gz", ["hello"])}, "logs"),
        ({"logs": SimpleUploadedFile("cut.gz", gzip.compress(b"x" * 999)[:-9])}, "logs"),
        ({"logs": log("a.gz", launch()), "run": "theirs"}, "run"),
        ({"logs": [log("a.gz", launch()), log("b.gz", launch())], "run": "both"}, "run"),
        ({"logs": log("a.gz", launch()), "target": "nan"}, "target"),
        ({}, "logs"),
    ):
        assert list(ada.post("/mlperf", form | {"cluster": "a100"}).context["form"].errors) == [field]
    assert Run.objects.count() == 1


def test_an_upload_from_the_browser_waits_its_turn_too(admin):
    with gate.uploading(), gate.uploading():
        page = text_of(admin.post("/mlperf", {"cluster": "a100", "logs": log("a.gz", launch())}))
    assert "a.gz: Other logs are being uploaded" in page
    assert not Run.objects.exists()


def test_a_rule_that_cannot_run_is_named_at_the_top_of_its_runs_page(admin):
    run = job()
    assert "notice warning" not in text_of(admin.get(f"/runs/{run.pk}"))
    Rule.objects.create(run=run, name="too-hot", params={"type": "threshold", "metric": "loss"})
    page = text_of(admin.get(f"/runs/{run.pk}"))
    assert "too-hot</a> · The rule needs <code>above</code> or <code>below</code>." in page


def test_markup_in_a_rules_problem_stays_text(admin):
    run = job()
    Rule.objects.create(run=run, name="odd", params={"type": "threshold", "metric": "<i>`<b>`<u>`", "above": 1})
    page = text_of(admin.get(f"/runs/{run.pk}/rules"))
    assert "The metric &lt;i&gt;<code>&lt;b&gt;</code>&lt;u&gt;` has not arrived." in page


def test_an_attempt_that_was_sent_afterwards_shows_when_it_ended(admin):
    end = {"msg_type": "end", "status": "finished", "time": 1_700_049_600}
    run = job({"step": 1, "loss": 2, "time": 1_700_000_000}, end, backfill=True)
    assert 'datetime="2023-11-15T12:00:00' in text_of(admin.get(f"/runs/{run.pk}/attempts"))
