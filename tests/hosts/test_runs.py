"""Hosts and the runs on them: who is blamed, who is told, and how often."""

import json
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User

from alerts import incidents
from alerts.judge.layers import save_rules
from alerts.models import Alert
from diagnosis.hosts import blame
from heartbeat import housekeeping
from heartbeat.models import Cluster, Profile
from tests.hosts.conftest import CLOSED, ECC, LAUNCH_FAILURE, process
from tests.support.hosts import end, ping
from tests.support.reports import busy_gpu, gpu, port, xid

pytestmark = pytest.mark.once
OOM_KILL = [
    "python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
    "Memory cgroup out of memory: Killed process 4242 (python) total-vm:90000000kB, anon-rss:80000000kB",
]
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"


def diagnosis(fleet, job):
    return fleet.api.get(f"/api/v1/runs/{job.run.pk}/diagnosis").json()


def gone(job, *ranks):
    return [{"process": process(job, rank), "pid": 4242 + rank} for rank in ranks]


def break_three_runs(fleet, **details):
    jobs = [fleet.job(name, **details) for name in ("alpaca", "bert", "clip")]
    fleet.wait(1)
    fleet.log(xid(79))
    for job in jobs:
        fleet.wait(1)
        fleet.fail(job, 0, LAUNCH_FAILURE)
    fleet.wait(40)
    return jobs


def test_one_fault_that_breaks_three_runs_is_one_card_and_a_webhook_gets_every_alert(fleet, world, pager):
    chat = world.channel("chat")
    world.route(chat, pager)
    jobs = break_three_runs(fleet)
    [card] = chat.messages
    assert "GPU 3" in card.text and "alpaca, bert, clip" in card.text
    assert [alert["rule"] for alert in fleet.alerts(state="firing")] == ["crash"] * 3 + ["host_fault"]
    found = diagnosis(fleet, jobs[0])
    assert (found["cause"], found["hosts"], found["blame_host"]) == ("gpu_fault", ["n0"], True)
    fleet.clear()
    fleet.wait(2)
    types = [json.loads(body)["type"] for _, body in pager.requests]
    assert types == ["host.opened", *["alert.opened"] * 3, "host.resolved"]


def test_the_same_with_no_agent(fleet, bot):
    jobs = [fleet.job(name) for name in ("alpaca", "bert", "clip")]
    for job in jobs:
        fleet.fail(job, 0, ECC)
        fleet.wait(2)
    fleet.wait(40)
    [card], [fault] = bot.messages, fleet.host()["faults"]
    assert card.title == "n0 became faulty" and "alpaca, bert, clip" in card.text and fault["source"] == "diagnosis"


def test_where_one_runs_diagnosis_is_all_that_is_known_its_card_is_the_one(fleet, bot):
    job = fleet.job(hosts=2)
    fleet.fail(job, 1, ECC)
    fleet.fail(job, 0, CLOSED)
    fleet.wait(40)
    assert bot.titles == ["llama crashed"] and fleet.alerts(host="n1")
    assert [fleet.host(name)["state"] for name in ("n0", "n1")] == ["healthy", "faulty"]
    fleet.clear("n1")
    job.send(fleet.at, [job.batch(fleet.at, 0, {"msg_type": "console", "lines": [[fleet.world.now, "late"]]})])
    fleet.wait(40)
    assert fleet.host("n1")["state"] == "suspect"


def test_a_runs_own_channel_still_hears_of_it(fleet, world, bot):
    team = world.channel("team")
    world.route(team, match={"run": "bert"})
    break_three_runs(fleet)
    assert (bot.titles, team.titles) == (["n0 became faulty"], ["bert crashed"])


def test_the_hosts_card_mentions_the_owners_of_its_runs(fleet, world):
    Profile.objects.create(user=User.objects.create(username="ada"), feishu_id="ou_ada")
    chat = world.channel("chat")
    world.route(chat, mention_owner=True)
    break_three_runs(fleet, owner="ada")
    [card] = chat.messages
    assert "ou_ada" in json.dumps(card.body)


@pytest.mark.parametrize("how", ["silenced", "off", "milder"])
@pytest.mark.twice
def test_runs_have_their_own_cards_unless_the_hosts_says_as_much(fleet, bot, how):
    path, body = {
        "silenced": ("silences", {"match": {"rule": "host_fault"}, "duration": "1h"}),
        "off": ("rules", {"name": "host_fault", "params": {"enabled": False}}),
        "milder": ("rules", {"name": "host_fault", "params": {"severity": "warning"}}),
    }[how]
    assert fleet.api.post(f"/api/v1/{path}", body).status_code in (200, 201)
    break_three_runs(fleet)
    told = " ".join(card.title + card.text for card in bot.messages if card.colour == "red")
    assert all(name in told for name in ("alpaca", "bert", "clip")) and "became faulty" not in told
    assert fleet.host()["state"] == "faulty"


@pytest.mark.twice
def test_a_rule_that_is_turned_on_and_off_later_takes_effect(fleet):
    fleet.log(xid(79))
    for enabled, expected in ((False, []), (True, ["n0"])):
        save_rules({"host_fault": enabled}, Cluster.objects.get())
        fleet.wait(1)
        assert [alert["host"] for alert in fleet.alerts(state="firing")] == expected


@pytest.mark.parametrize("acknowledged", [True, False])
@pytest.mark.twice
def test_one_fault_is_escalated_once_and_not_at_all_if_acknowledged(fleet, world, acknowledged):
    chat, boss = world.channel("chat"), world.channel("boss")
    world.route(chat, escalate_to=boss.channel, escalate_after=300)
    break_three_runs(fleet)
    if acknowledged:
        incidents.acknowledge(Alert.objects.get(host="n0"), "olga", world.now)
    world.wait(400)
    assert boss.titles == ([] if acknowledged else ["Not acknowledged: n0 became faulty"])


@pytest.mark.parametrize("error, survives", [("ValueError: bad shape", 0), (CLOSED, 120)])
def test_a_run_on_a_faulty_host_that_fails_for_another_reason_has_its_own_card(fleet, bot, error, survives):
    job = fleet.job()
    fleet.log(xid(79))
    fleet.wait(1)
    fleet.world.now += survives
    job.post_all(fleet.at, ping(20))
    fleet.fail(job, 0, error)
    fleet.wait(10)
    assert bot.titles == ["n0 became faulty", "llama crashed"]


@pytest.mark.parametrize("number", [13, 31, 43])
def test_a_jobs_bad_kernel_is_the_jobs_fault(fleet, bot, number):
    for name in ("a", "b", "c"):
        job = fleet.job(name, hosts=2)
        fleet.log(xid(number))
        fleet.fail(job, 0, ILLEGAL)
        fleet.fail(job, 1, CLOSED)
        fleet.wait(4)
    found = diagnosis(fleet, job)
    assert (found["cause"], found["blame_host"], fleet.host()["state"]) == ("user_code", False, "healthy")


@pytest.mark.parametrize("line_is_late", [False, True])
def test_after_a_contained_error_the_job_may_be_retried_and_the_host_is_not_faulty(fleet, bot, line_is_late):
    job = fleet.job()
    fleet.fail(job, 0, ECC)
    fleet.wait(5 * line_is_late)
    fleet.log(xid(94, more="pid=4242, Contained: SM (0x1)"), gpus=[gpu(3, ecc_uncorrected=1, remap_pending=True)])
    fleet.wait(10)
    found = diagnosis(fleet, job)
    assert (found["cause"], found["retry"], found["blame_host"]) == ("gpu_fault", True, False)
    assert (fleet.host()["state"], fleet.host()["faults"], bot.titles) == ("healthy", [], ["llama crashed"])


def test_a_job_that_is_killed_whole_has_a_crash_card_within_seconds_with_the_kernels_reason(fleet, bot):
    job = fleet.job(size=2)
    fleet.wait(2)
    killed = fleet.world.now
    fleet.log(*OOM_KILL, gone=gone(job, 0, 1))
    fleet.wait(12)
    [card] = bot.messages
    assert card.title == "llama crashed" and "Killed process 4242" in card.text and card.at - killed <= 8
    found = diagnosis(fleet, job)
    assert (found["cause"], found["hosts"], job.run.state) == ("host_oom", ["n0"], "failed")
    assert found["evidence"][0] == {"source": "kernel log", "line": None, "text": OOM_KILL[1]}
    assert fleet.host()["state"] == "healthy"


def test_a_kill_that_the_kernel_does_not_explain_is_not_put_down_to_memory(fleet, bot):
    other, job = fleet.job("other"), fleet.job(hosts=2)
    fleet.log(*OOM_KILL, host="n1", gpus=[busy_gpu(0, process(other))])
    fleet.report("n1", gone=gone(job, 1))
    fleet.wait(5)
    fleet.fail(job, 0, CLOSED)
    fleet.wait(20)
    found = diagnosis(fleet, job)
    assert (found["cause"], found["ranks"], found["hosts"]) == ("unknown", [1], ["n1"])
    assert bot.titles == ["llama crashed"] and "shows no OOM kill" in bot.messages[0].text


@pytest.mark.twice
def test_a_process_whose_ending_arrives_or_that_is_still_heard_is_left_alone(fleet, bot):
    done, alive, wrapped = fleet.job("done"), fleet.job("alive"), fleet.job("wrapped")
    wrapped.send(fleet.at, [wrapped.batch(fleet.at, 0, ping(), wrapper=True, process="w" * 12)])
    fleet.report(gone=[*gone(done, 0), *gone(alive, 0), {"process": "w" * 12}, {"process": ""}])
    fleet.wait(3)
    done.post_all(fleet.at, end("finished"))
    alive.post_all(fleet.at, ping(20))
    fleet.wait(10)
    assert [job.run.state for job in (done, alive, wrapped)] == ["finished", "running", "running"]
    assert not bot.messages


def test_a_killed_job_that_had_been_told_to_end_has_not_crashed(fleet, bot):
    job = fleet.job()
    job.post_all(fleet.at, end("terminated"))
    job.post_all(fleet.at + 1, ping(20))
    fleet.wait(2)
    fleet.report(gone=gone(job, 0))
    fleet.wait(12)
    assert job.run.state == "terminated" and not bot.messages


def test_a_host_that_keeps_being_first_to_fail_across_jobs_is_suspect(fleet):
    error = "RuntimeError: NCCL WARN NET/IB : Got completion from peer 10.0.0.1<4711> with error 12, vendor err 129"
    for name, state in (("a", "healthy"), ("a", "healthy"), ("b", "suspect")):
        job = fleet.job(name, hosts=2)
        fleet.fail(job, 1, error)
        fleet.fail(job, 0, CLOSED)
        fleet.wait(4)
        assert (fleet.host("n1")["state"], fleet.host("n0")["state"]) == (state, "healthy")
    assert fleet.clear("n1")["state"] == "healthy"


@pytest.mark.parametrize("error", ["ValueError: bad", "torch.OutOfMemoryError: CUDA out of memory.", None])
@pytest.mark.twice
def test_a_sweeps_own_bug_never_counts(fleet, error):
    for name in "abcd":
        job = fleet.job(name, hosts=2, experiment="sweep")
        if error:
            fleet.fail(job, 1, error)
        else:
            job.post(fleet.at, 1, end("failed", "Killed by SIGSEGV"))
        fleet.fail(job, 0, CLOSED)
        fleet.wait(4)
    assert fleet.host("n1")["state"] == "healthy"


@pytest.mark.twice
def test_the_straggler_of_three_jobs_is_suspect_even_when_they_are_deleted(fleet, world):
    for name, state in (("a", "healthy"), ("b", "healthy"), ("c", "suspect")):
        run = fleet.job(name, hosts=2).run
        fleet.wait(1)
        world.alert(run, "straggler", hosts=["n1"])
        fleet.wait(1)
        housekeeping.delete_run(run)
        assert fleet.host("n1")["state"] == state


@pytest.mark.parametrize(
    "reading, cause, cards",
    [
        ({"ports": [port(0, up=False)]}, "network", ["n1 became faulty"]),
        ({"gpus": None, "hung": [{"what": "driver", "seconds": 70}]}, "gpu_fault", ["n1 became faulty"]),
        ({"hung": [{"what": "disk", "name": "/lustre", "seconds": 20}]}, "storage", ["llama crashed"]),
    ],
)
@pytest.mark.twice
def test_an_agents_finding_explains_a_job_that_saw_only_lost_peers(fleet, bot, reading, cause, cards):
    job = fleet.job(hosts=2)
    fleet.report("n1")
    fleet.wait(1)
    fleet.report("n1", **reading)
    for rank in (0, 1):
        fleet.fail(job, rank, CLOSED)
    fleet.wait(12)
    found = diagnosis(fleet, job)
    assert (found["cause"], found["hosts"], found["evidence"][0]["source"]) == (cause, ["n1"], "agent")
    assert (found["blame_host"], bot.titles) == (cause != "storage", cards)


def test_a_hosts_alert_follows_the_route_for_its_cause(fleet, world, bot):
    hardware = world.channel("hardware")
    world.route(hardware, match={"diagnosis": "gpu_fault"})
    break_three_runs(fleet)
    fleet.report("n1")
    fleet.report("n1", ports=[port(0, up=False)])
    fleet.wait(2)
    assert (hardware.titles, bot.titles) == (["n0 became faulty"], ["n1 became faulty"])


@pytest.mark.twice
def test_a_kill_is_seen_although_the_job_has_another_name_for_the_machine(fleet, bot):
    job = fleet.job(size=2)
    fleet.wait(2)
    fleet.log(*OOM_KILL, host="node-7", gone=gone(job, 0, 1))
    fleet.wait(12)
    found = diagnosis(fleet, job)
    assert (bot.titles, found["cause"], found["hosts"]) == (["llama crashed"], "host_oom", ["node-7"])


@pytest.mark.parametrize("details", [{}, {"hosts": 2, "experiment": "sweep"}])
def test_network_errors_of_one_host_alone_or_of_one_sweep_make_no_suspect(fleet, details):
    for name in "abc":
        job = fleet.job(name, **details)
        fleet.fail(job, 0, "RuntimeError: NCCL WARN NET/IB : Got completion from peer 10.0.0.1<4711> with error 12")
        fleet.wait(4)
    assert (diagnosis(fleet, job)["cause"], fleet.host()["state"]) == ("network", "healthy")


@pytest.mark.parametrize("owners, state", [("aaa", "healthy"), ("abc", "suspect")])
@pytest.mark.parametrize("trouble", ["hang", "unknown", "straggler"])
@pytest.mark.twice
def test_one_persons_hangs_and_stragglers_count_once_whatever_the_runs_are_called(fleet, trouble, owners, state):
    for number, owner in enumerate(owners):
        attempt = fleet.job(f"debug-{number}", hosts=2, owner=owner).run.attempts.get()
        if trouble == "straggler":
            blame.note_straggler(attempt, "n1", fleet.world.now)
        else:
            report = SimpleNamespace(cause=trouble, title=trouble, hosts=["n1"], blame_host=False)
            blame.note_diagnosis(attempt, report, fleet.world.now)
    assert fleet.host("n1")["state"] == state


@pytest.mark.parametrize("owners, state", [("aaa", "healthy"), ("abc", "suspect")])
def test_one_persons_segfaults_count_once_whatever_the_runs_are_called(fleet, owners, state):
    for number, owner in enumerate(owners):
        job = fleet.job(f"debug-{number}", hosts=2, owner=owner)
        job.post(fleet.at, 1, end("failed", "Killed by SIGSEGV"))
        fleet.fail(job, 0, CLOSED)
        fleet.wait(4)
    assert fleet.host("n1")["state"] == state


@pytest.mark.parametrize("is_in_one_report", [True, False])
def test_of_several_oom_kills_the_jobs_own_is_quoted(fleet, is_in_one_report):
    job, other = fleet.job(), "Out of memory: Killed process 123, UID 48, (httpd)"
    fleet.log(other)
    if is_in_one_report:
        fleet.log(OOM_KILL[1], other, gone=gone(job, 0))
    else:
        line = {"seq": next(fleet.seqs), "time": fleet.world.now, "text": OOM_KILL[1], "process": process(job)}
        fleet.report(kernel={"log": "boot-1", "lines": [line]})
        fleet.report(gone=gone(job, 0))
    fleet.wait(12)
    assert diagnosis(fleet, job)["evidence"][0]["text"] == OOM_KILL[1]


def test_an_oom_kill_of_something_else_is_not_the_reason_for_a_kill(fleet):
    job = fleet.job()
    fleet.log(OOM_KILL[0], "Out of memory: Killed process 123, UID 48, (httpd)")
    fleet.report(gone=gone(job, 0))
    fleet.wait(10)
    found = diagnosis(fleet, job)
    assert found["cause"] == "unknown" and all(one["source"] != "kernel log" for one in found["evidence"])


@pytest.mark.twice
def test_a_hosts_card_names_no_run_that_had_just_ended_for_another_reason(fleet, bot):
    fleet.job("running")
    fleet.fail(fleet.job("buggy"), 0, "ValueError: bad shape")
    fleet.fail(fleet.job("victim"), 0, CLOSED)
    fleet.job("cancelled").post_all(fleet.at, end("terminated"))
    fleet.wait(6)
    fleet.skip(20)
    fleet.log(xid(79))
    fleet.wait(1)
    [card] = [card for card in bot.messages if card.title == "n0 became faulty"]
    assert "from this: running, victim." in card.text
