"""The cluster's map, a host's page and `trainbeat hosts`, fed by agents' reports."""

import json
import re
import time
from html import unescape
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from alerts.models import Alert
from dashboard import host_map
from diagnosis.hosts import ingest, protocol, records, upkeep
from diagnosis.hosts.models import Host
from server.demo import agents
from tests.dashboard.conftest import HOSTILE, job, text_of
from tests.support.reports import GIB, busy_gpu, gpu, report, xid
from trainbeat import cli
from trainbeat._transport import Reply

pytestmark = pytest.mark.once
PROCESS = "0123456789abcdef"
FALLEN = xid(79, more="pid=4242, name=python, GPU has fallen off the bus.")


def agent(name, ago=0, cluster="a100", **changes):
    now = time.time() - ago
    ingest.store(protocol.parse(json.dumps(report(name, now) | changes).encode()), cluster, now)
    return Host.objects.get(name=name, cluster__name=cluster)


def logged(text):
    return {"kernel": {"log": "boot-1", "lines": [{"seq": 1, "time": time.time(), "text": text}]}}


@pytest.fixture
def cluster(db, monkeypatch):
    """A host of each kind."""
    job(name="llama", host="node-1", owner="mei", process=PROCESS)
    held = busy_gpu(2, None, percent=0)
    agent("node-1", gpus=[busy_gpu(0, PROCESS), busy_gpu(1, PROCESS), held, *map(gpu, range(3, 8))])
    for name in ("node-10", "node-2"):
        agent(name)
    for name in ("node-3", "node-4"):
        agent(name, **logged(FALLEN))
    agent("node-5", hung=[{"what": "disk", "name": "/lustre", "seconds": 40}])
    with monkeypatch.context() as patch:
        patch.setattr(records, "silent_before", lambda now: now - 120)
        records.update_state(agent("node-6", ago=600, gpus=[busy_gpu(0, None)]), time.time())
    job({"msg_type": "device_stats", "device": "gpu0", "gpu_percent": 0}, name="bert", host="node-7", owner="omar")
    upkeep.list_hosts_of_jobs(time.time())
    return {host.name: host for host in Host.objects.all()}


def names(client, **query):
    return [host.name for host in client.get("/cluster", query).context["hosts"]]


def tiles(page):
    """Each host's state and marks."""
    found = re.findall(r'<a class="tile host-(\w+)" href="[^"]*" title="([^:]*):[^"]*">(.*?)</a>', page)
    return {name: (state, *re.findall(r'mark-(\w+)" style="--n:(\d+)', marks)) for state, name, marks in found}


@pytest.mark.parametrize("most_named", [0, 100])
def test_the_map_shows_every_host_and_gpu_as_people_count(admin, cluster, monkeypatch, most_named):
    monkeypatch.setattr(host_map, "MAX_NAMED_HOSTS", most_named)
    page = text_of(admin.get("/cluster"))
    faulty = ("faulty", ("unusable", "3"), ("lost", "1"), ("unusable", "4"))
    assert list(tiles(page).items()) == [
        ("node-1", ("healthy", ("busy", "2"), ("idle", "1"), ("free", "5"))),
        ("node-2", ("healthy", ("free", "8"))),
        *(("node-3", faulty), ("node-4", faulty)),
        ("node-5", ("suspect", ("unusable", "8"))),
        ("node-6", ("silent", ("unreported", "1"))),
        ("node-7", ("healthy", ("idle", "1"))),
        ("node-10", ("healthy", ("free", "8"))),
    ]
    assert "2 × Busy mei\n1 × Held but idle ada\n5 × Free\nllama" in page
    assert "--exclude=node-[3-4]<" in page and "The file system /lustre has hung." in page
    assert page.count('<p class="help">Seen only through jobs') == 1


def test_one_click_finds_the_hosts_with_eight_free_gpus(admin, cluster):
    address = re.search(r'href="([^"]*)">8 free GPUs <b>2</b>', text_of(admin.get("/cluster")))[1]
    page = text_of(admin.get(unescape(address)))
    assert list(tiles(page)) == ["node-2", "node-10"] and ">node-[2,10]<" in page
    assert "free_gpus must be a number" in text_of(admin.get("/cluster?free_gpus=eight"), 400)


def test_hosts_are_found_by_user_run_state_and_free_memory(admin, cluster):
    assert names(admin, q="MEI") == names(admin, q="llama") == names(admin, q="ada") == ["node-1"]
    assert names(admin, health="no_agent") == names(admin, q="omar") == ["node-7"]
    assert names(admin, health="faulty") == names(admin, state="lost") == ["node-3", "node-4"]
    assert names(admin, free=80) == names(admin, free_gpus=5) == ["node-1", "node-2", "node-10"]
    assert names(admin, state="idle") == ["node-1", "node-7"]
    users = re.findall(r'q=\w+">(\w+) <b>(\d+)</b>(?:<span class="muted">(\d+) idle)?', text_of(admin.get("/cluster")))
    assert users == [("mei", "2", ""), ("ada", "1", "1"), ("omar", "1", "1")]


def test_a_gpu_that_both_an_agent_and_a_job_report_counts_once(admin):
    job({"msg_type": "device_stats", "device": "gpu0", "gpu_percent": 90}, host="n1")
    agent("n1")
    assert admin.get("/cluster").context["gpu_count"] == 8


def test_more_hosts_take_no_more_queries(admin, cluster):
    def queries():
        with CaptureQueriesContext(connection) as made:
            assert admin.get("/cluster").status_code == admin.get(f"/hosts/{cluster['node-1'].pk}").status_code == 200
        return len(made)

    before = queries()
    for number in range(20, 32):
        job({"msg_type": "device_stats", "device": "gpu0", "gpu_percent": 90}, name=f"r{number}", host=f"pod-{number}")
        agent(f"node-{number}", **logged(FALLEN) if number % 2 else {})
    upkeep.list_hosts_of_jobs(time.time())
    assert queries() == before


def test_a_hosts_page_has_its_users_runs_and_what_its_agent_cannot_see(admin, cluster):
    host = agent("node-1", gpus=[busy_gpu(n, PROCESS) for n in range(8)], unseen={"kernel_log": "permission denied"})
    page = text_of(admin.get(host.url))
    for text in ("Busy 98%", "<b>ada</b> python", ">llama</a>", "Kernel log <code>permission denied", "mlx5_7:1"):
        assert text in page
    page = text_of(admin.get(cluster["node-7"].url))
    assert "seen only through jobs" in page and ">bert</a>" in page and "Held but idle" in page
    page = text_of(admin.get(cluster["node-6"].url))
    assert "stopped reporting" in page and "Busy" not in page and "python" not in page


def test_a_curve_keeps_a_spike_of_one_minute_and_breaks_where_the_agent_was_silent(admin):
    for minutes in (9000, *range(30, 0, -1)):
        host = agent("n1", ago=minutes * 60, gpus=[gpu(0, temperature=90 if minutes == 15 else 45)])
    charts = {str(chart["title"]): chart for chart in admin.get(host.url, {"hours": 168}).context["charts"]}
    [line] = charts["GPU temperature, °C"]["lines"]
    assert line["path"].count("M") == 2 and set(re.findall(r" ([\d.]+)", line["path"])) == {"50.0", "0.0"}
    assert "GPU use" in text_of(admin.get(host.url, {"hours": "x"}))


@pytest.mark.twice
def test_an_operator_clears_a_host_with_a_note_and_a_viewer_cannot(person, cluster):
    viewer, operator, url = person("eve"), person("ops", "operator"), cluster["node-3"].url
    assert "fallen off the bus" in (page := text_of(viewer.get(url))) and "Clear this host" not in page
    assert viewer.post(f"{url}/clear").status_code == 403
    assert "at most 2000" in text_of(operator.post(f"{url}/clear", {"note": "x" * 2001}), 400)
    assert Host.objects.get(name="node-3").state == "faulty"
    page = text_of(operator.post(f"{url}/clear", {"note": "Reseated GPU 3\0"}, follow=True))
    assert "Cleared by ops" in page and "“Reseated GPU 3" in page
    assert Host.objects.get(name="node-3").state == "suspect" and not Alert.objects.get(host="node-3").is_firing
    assert operator.post(f"/hosts/{'9' * 30}/clear").status_code == operator.get("/hosts/999").status_code == 404


@pytest.mark.twice
def test_a_hosts_alert_leads_to_its_page(admin, cluster):
    for path in ("/alerts?q=node-3", f"/alerts/{Alert.objects.get(host='node-3').pk}"):
        address = unescape(re.search(r'href="(/hosts\?[^"]*)"', text_of(admin.get(path)))[1])
        assert admin.get(address).url == f"/hosts/{cluster['node-3'].pk}"
    assert admin.get("/hosts?cluster=a100&name=new").url == "/cluster?name=a100&q=new"


@pytest.mark.parametrize("language", ["en", "zh-hans"])
def test_what_an_agent_sends_stays_text_and_it_may_send_little(admin, language, monkeypatch):
    processes = [{"pid": 1, "user": HOSTILE, "name": HOSTILE}]
    odd = agent(
        f'">{HOSTILE}',
        gpus=[gpu(3, name=HOSTILE, uuid=HOSTILE, throttled=[HOSTILE], processes=processes, memory_used_bytes=99 * GIB)],
        disks=[{"mount": HOSTILE, "used_bytes": 1, "total_bytes": 2}, {"mount": "/"}],
        ports=[{"name": HOSTILE, "state": HOSTILE, "errors": {HOSTILE: 1, "items": None}}],
        unseen={HOSTILE: HOSTILE},
        **logged(f"{FALLEN} {HOSTILE}"),
    )
    bare = agent("bare", **dict.fromkeys(["cpu_percent", "memory_total_bytes", "disks", "ports"]), gpus=[{"index": 0}])
    for most_named, path in ((0, "/cluster"), (9, "/cluster"), (9, "/cluster?q=a"), (9, odd.url), (9, bare.url)):
        monkeypatch.setattr(host_map, "MAX_NAMED_HOSTS", most_named)
        page = text_of(admin.get(path, headers={"Accept-Language": language}))
        assert "<img src=x" not in page and 'href="//example' not in page and "None" not in page


def test_the_demos_agents_show_free_busy_and_held_gpus(admin):
    for one in agents.reports(PROCESS, now := time.time(), now):
        ingest.store(one, "demo", now)
    counts = {state: count for state, _, count in admin.get("/cluster").context["counts"] if count}
    assert counts == {"free": 28, "busy": 18, "idle": 2, "unusable": 8} and not Alert.objects.exists()


@pytest.mark.twice
def test_the_command_prints_names_for_a_script(cluster, api_with, monkeypatch, capsys):
    def run(*arguments, scope="read"):
        def request(method, route, params):
            reply = api.get(f"/api/v1/{route}", {key: value for key, value in params.items() if value is not None})
            return Reply(reply.status_code, reply.json(), reply.json().get("detail", ""))

        api = apis[scope]
        monkeypatch.setenv("CLUSTER_NAME", "")  # so that it is restored
        monkeypatch.setattr("trainbeat.cli._hosts.connect", lambda: SimpleNamespace(request=request))
        monkeypatch.setattr("sys.argv", ["trainbeat", "hosts", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or capsys.readouterr().out

    apis = {scope: api_with(scope) for scope in ("read", "ingest")}
    monkeypatch.setattr("trainbeat.cli._hosts.PAGE_SIZE", 1)
    assert run("--free", "8") == "node-2\nnode-10\n" and run("--free", "9") == ""
    assert run("--state", "silent") == "node-6\n"
    assert run("--avoid") == "node-[3-4]\n" and run("--avoid", "--suspects", "5") == "node-[3-5]\n"
    assert "a token that may read" in run(scope="ingest")
    assert "no host in the cluster a10" in run("--avoid", "--cluster", "a10")
    assert "1 or more" in run("--free", "0") and "neither" in run("--avoid", "--free", "1")
    agent("other", cluster="h100")
    assert "several clusters (a100, h100)" in run("--free", "8")
    assert run("--free", "8", "--cluster", "h100") == "other\n"


def test_a_large_clusters_figures_are_kept_a_moment_but_its_faults_show_at_once(db, admin_client, monkeypatch):
    def shown(**query):
        context = admin_client.get("/cluster", query).context
        return [(host.state, len(host.gpus)) for host in context["hosts"]], context["free_choices"][-1][1]

    monkeypatch.setattr("dashboard.hosts.LARGE_HOSTS", 2)
    monkeypatch.setattr("dashboard.hosts.KEPT_SECONDS", 3600)
    monkeypatch.setattr("dashboard.hosts._kept", {})
    agent("n1", gpus=[busy_gpu(0, None), *map(gpu, range(1, 8))]), agent("n2")
    assert shown(state="busy") == ([("healthy", 1)], 1)
    agent("n1")
    assert shown() == ([("healthy", 8)] * 2, 1)
    agent("n2", **logged(FALLEN))
    assert shown() == ([("healthy", 8), ("faulty", 8)], 1)
    agent("n1", gpus=[busy_gpu(index, None) for index in range(8)])
    monkeypatch.setattr("dashboard.hosts.KEPT_SECONDS", 0)
    assert shown()[1] == 0
