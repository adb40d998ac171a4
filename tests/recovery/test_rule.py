"""The rule `recover`, from a job's trouble to the messages that people get."""

import json

import pytest

from alerts.judge.layers import save_rules
from alerts.models import Alert
from alerts.notify import silences
from diagnosis.hosts.models import Host
from heartbeat.models import Cluster
from tests.alerts.notify.conftest import OPERATOR
from tests.recovery.conftest import IDLE, SPINNING, STALL_AFTER, WRITING

pytestmark = pytest.mark.once
NO_DRIVER = "RuntimeError: Found no NVIDIA driver on your system."
NETWORK = "torch.distributed.DistBackendError: NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0, len 0, vendor err 129"  # noqa: E501


@pytest.mark.twice
def test_a_hang_is_restarted_without_its_host_and_is_one_quiet_message(cluster, bot):
    job = cluster.job().train()
    hung_at = cluster.now
    cluster.restart(job, job.hang)
    assert cluster.now - hung_at <= STALL_AFTER + 3 * cluster.TICK
    cluster.wait(40)
    assert not bot.messages
    job.start(["n1", "n3"], step=30).train(20)

    [action], [card] = job.actions(), bot.messages
    assert (action["kind"], action["state"], action["by"], action["exclude"]) == ("restart", "done", "recover", ["n2"])
    assert action["outcome"].startswith("Hung on n2, restarted without n2 from step 40, training again after ")
    assert (card.title, card.colour) == ("llama came back", "green") and action["outcome"] in card.text
    assert "<at" not in card.markup and cluster.requeues == [job.id]
    assert job.run.attempts.get(number=1).diagnosis.report.detail.endswith("data.py:88 in fetch")
    assert not Alert.objects.filter(state="firing")


@pytest.mark.twice
def test_a_gpu_fault_is_one_quiet_message_that_names_the_faulty_host(cluster, world, pager):
    chat = world.channel("chat")
    world.route(chat, pager, mention=["all"])
    job = cluster.job().train()
    cluster.restart(job, job.fail)
    cluster.wait(60)
    job.start(["n1", "n3"], step=30).train(20)
    [card] = chat.messages
    assert "Failed on n2 (GPU fault), restarted without n2" in card.text and "in need of repair: n2" in card.text
    assert "<at" not in card.markup
    assert [json.loads(body)["type"] for _, body in pager.requests] == ["host.opened", "alert.handled"]


def test_the_rule_is_off_by_default(cluster, bot):
    job = cluster.job(recover=False).train().hang()
    cluster.wait(STALL_AFTER + 8)
    assert bot.titles == ["llama hung"] and not job.actions()
    save_rules({"recover": {}}, cluster=Cluster.objects.get())
    cluster.wait(6)
    assert job.states == ["done"]


def test_turning_it_on_brings_back_no_job_that_failed_before(cluster):
    job = cluster.job(recover=False).train().fail()
    cluster.wait(20)
    save_rules({"recover": {}}, cluster=Cluster.objects.get())
    cluster.wait(10)
    assert not job.actions()


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_dry_run_pages_and_says_what_it_would_have_done(cluster, bot, is_watched):
    cluster.is_watched = is_watched
    job = cluster.job(recover={"dry_run": True}).train().hang()
    cluster.wait(STALL_AFTER + 20)
    [action], [card] = job.actions(), bot.messages
    assert (action["state"], action["exclude"], cluster.requeues) == ("proposed", ["n2"], [])
    assert card.colour == "red" and "Dry run: it would have been restarted without n2." in card.text


def assert_refused(job, bot, words):
    job.cluster.wait_until(lambda: bot.messages and bot.messages[-1].colour == "red")
    job.cluster.wait(10)
    action = job.actions()[-1]
    [card] = [card for card in bot.messages if card.colour == "red"]
    assert action["state"] == "refused" and words in action["result"] and words in action["reason"]
    assert "Not restarted: " in card.text and words in card.text


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "SyntaxError: invalid syntax",
        "ModuleNotFoundError: No module named 'flash_attn'",
        "OSError: [Errno 28] No space left on device",
    ],
)
def test_what_a_restart_would_not_mend_is_never_restarted(cluster, bot, error):
    job = cluster.job().train().fail(error)
    assert_refused(job, bot, "a restart would not mend its cause")
    assert not cluster.requeues


def test_a_job_that_hangs_after_a_nan_is_not_restarted(cluster):
    job = cluster.job().train()
    for step in range(60, 90):
        job.send({"step": step, "loss": "NaN"})
    job.step = 89
    job.hang()
    cluster.wait_until(job.actions)
    assert job.states == ["refused"] and "NaN" in job.actions()[0]["result"]


@pytest.mark.twice
def test_a_job_that_was_asked_to_stop_is_not_restarted(cluster, bot):
    job = cluster.job().train()
    job.ask("stop")
    assert_refused(job.hang(), bot, "somebody has asked it to stop")


def test_a_job_that_somebody_cancels_while_it_hangs_is_left_alone(cluster, bot):
    job = cluster.job().train().hang()
    cluster.wait(STALL_AFTER - 4)
    job.end("cancelled")
    cluster.wait(40)
    assert not cluster.requeues and not bot.messages


@pytest.mark.parametrize(
    ("usage", "who"),
    [
        ({"culprit": SPINNING}, "rank 1 on n2"),
        ({"culprit": WRITING}, "rank 1 on n2"),
        ({"culprit": IDLE | {"threads_in_io": 1}}, "rank 1 on n2"),
        ({"others": WRITING}, "rank 0 on n1"),
    ],
)
def test_a_job_whose_ranks_still_work_is_not_restarted(cluster, bot, usage, who):
    assert_refused(cluster.job().train().hang(**usage), bot, f"CPU, GPU or I/O is still in use by {who}")


def test_a_hang_with_no_word_of_cpu_or_io_is_not_restarted(cluster, bot):
    job = cluster.job().train()
    job.is_training = False
    assert_refused(job, bot, "have not reported whether they use CPU or I/O")


@pytest.mark.twice
def test_the_page_for_a_run_that_shows_no_step_is_not_held(cluster, bot):
    job = cluster.job()
    cluster.wait(STALL_AFTER + 10)
    assert bot.titles == ["llama has shown no step"] and not job.actions()


def test_a_rank_that_falls_silent_while_the_others_wait_is_a_hang(cluster, bot):
    job = cluster.job().train()
    cluster.restart(job, lambda: job.hang(culprit=None))
    assert job.actions()[0]["exclude"] == ["n2"] and not bot.messages


def test_a_job_that_is_only_cut_off_from_the_server_is_not_restarted(cluster, bot):
    job = cluster.job().train()
    job.is_training = job.is_alive = False
    cluster.wait(150)
    assert bot.titles == ["llama went silent"] and not cluster.requeues


def test_a_job_with_no_checkpoint_is_not_restarted_again(cluster, bot):
    job = cluster.job().train()
    cluster.restart(job, job.hang)
    job.start().train(30)
    assert "It resumed no checkpoint, so the work up to step 50 is lost." in bot.messages[0].text
    assert_refused(job.hang(), bot, "began again at step 10, so it resumes no checkpoint")


def test_a_job_that_gets_no_further_is_not_restarted_again(cluster, bot):
    job = cluster.job().train()
    cluster.restart(job, job.hang)
    assert_refused(job.start(step=30).train(4).hang(), bot, "has not passed step 50")


def test_a_run_has_a_budget(cluster, bot):
    job = cluster.job(recover={"max": 2, "within": "1h"}).train()
    for _ in range(2):
        cluster.restart(job, lambda: job.fail(NETWORK))
        job.start(step=job.step - 10).train()
    assert_refused(job.fail(NETWORK), bot, "it has had its 2 restarts within 60 min")
    cluster.skip(3600)
    job.start(step=job.step).train()
    cluster.restart(job, lambda: job.fail(NETWORK))


@pytest.mark.parametrize(
    ("record", "watcher", "words"),
    [
        ({"requeueable": False}, {}, "--no-requeue"),
        ({"interactive": True}, {}, "an interactive allocation"),
        ({}, {"recover": False}, "was started without --recover"),
        ({}, {"operator": False, "user": "bob"}, "may not act on this user's jobs"),
        ({"id": "1"}, {}, "no watcher has reported its job"),
    ],
)
def test_a_job_that_no_watcher_can_restart_is_refused(cluster, bot, record, watcher, words):
    job = cluster.job()
    job.record |= record
    cluster.watcher |= watcher
    assert_refused(job.train().hang(), bot, words)
    assert not cluster.requeues


def test_only_the_task_of_an_array_that_hung_is_named(cluster):
    tasks = [cluster.job(f"sweep-{index}", job_id=f"70_{index}") for index in range(2)]
    for index, task in enumerate(tasks):
        task.id = task.record["id"] = f"70_{index}"
        task.train(4)
    cluster.restart(tasks[1], tasks[1].hang)
    assert cluster.requeues == ["70_1"]


def two_runs_in_one_job(cluster, **details):
    first = cluster.job("lr-1", nodes=["n1"])
    second = cluster.job("lr-2", nodes=["n1"], job_id=first.id, **details)
    return first.train(), second.train()


def test_a_job_is_not_restarted_while_another_of_its_runs_trains(cluster, bot):
    hung, _ = two_runs_in_one_job(cluster)
    assert_refused(hung.hang(), bot, "other runs that still train: lr-2")
    assert cluster.requeues == []


def test_a_job_whose_runs_all_hang_is_restarted_once(cluster):
    first, second = two_runs_in_one_job(cluster)
    first.hang()
    cluster.wait(4)
    cluster.restart(first, second.hang)
    cluster.wait(20)
    assert cluster.requeues == [first.id]


def test_a_run_that_claims_anothers_job_does_not_hold_its_restart_back(cluster):
    hung, _ = two_runs_in_one_job(cluster, owner="eve")
    cluster.restart(hung, hung.hang)
    assert cluster.requeues == [hung.id]


@pytest.mark.twice
def test_a_job_whose_script_goes_on_after_a_failure_is_not_restarted(cluster, bot):
    job = cluster.job().train()
    job.fail(ends_job=False)
    job.end("completed")
    assert_refused(job, bot, "exited with 0")


def test_a_dry_run_promises_no_restart_of_a_job_that_cannot_be_requeued(cluster, bot):
    job = cluster.job(recover={"dry_run": True})
    job.record["requeueable"] = False
    assert_refused(job.train().hang(), bot, "--no-requeue")


@pytest.mark.twice
def test_torchrun_is_left_to_restart_its_workers(cluster):
    job = cluster.job().train().fail(NETWORK, ends_job=False)
    cluster.wait(20)
    job.launch("torchrun-second")
    job.train()
    assert not job.actions()
    cluster.restart(job, lambda: job.fail(NETWORK))  # it has given up


@pytest.mark.parametrize("record", [{"retrying": True}, {}])
def test_a_failure_is_left_to_a_controller_or_scheduler_that_starts_it_again(cluster, bot, record):
    job = cluster.job().train().fail(NETWORK, ends_job=False)
    job.record |= record
    if not record:
        job.end("failed", "queued", started=None)
    cluster.wait(80)
    assert not job.actions() and not bot.messages
    job.end("failed", "queued")
    job.start(step=30).train()
    [card] = bot.messages
    assert "restarted by its launcher or scheduler from step 40" in card.text and not job.actions()


@pytest.mark.parametrize(
    ("rule", "checkpoint", "seconds", "words"),
    [
        (True, 0, 20, "resumes no checkpoint"),
        (True, 30, 4, "has not passed step 50"),
        ({"max": 1}, 30, 20, "its 1 restart"),
    ],
)
def test_a_job_that_another_party_keeps_restarting_in_vain_is_a_page(cluster, bot, rule, checkpoint, seconds, words):
    job = cluster.job(recover=rule).train()
    for _ in range(2):
        job.fail(NETWORK, ends_job=False).end("failed", "queued", started=None)
        cluster.wait(10)
        job.start(step=checkpoint).train(seconds)
    cluster.wait(10)
    assert [card.colour for card in bot.messages[:2]] == ["green", "red"]
    assert "keeps restarting it" in bot.messages[1].text and words in bot.messages[1].text


def test_a_job_that_its_scheduler_does_not_bring_back_is_a_page(cluster, bot):
    job = cluster.job(recover={"back_within": 40}).train().fail(NETWORK, ends_job=False)
    job.end("failed", "queued", started=None)
    cluster.wait(50)
    assert bot.titles == ["llama crashed"] and not job.actions()


def test_a_bug_is_a_page_even_if_torchrun_restarts_the_job_at_once(cluster, bot):
    job = cluster.job().train().fail("KeyError: 'label'", ends_job=False)
    job.launch("torchrun-second")
    job.train()
    assert bot.titles == ["llama crashed"]


@pytest.mark.twice
def test_a_refusal_that_comes_after_the_page_is_a_follow_up(cluster, bot):
    job = cluster.job(recover=False).train().hang()
    job.record["requeueable"] = False
    cluster.wait(STALL_AFTER + 8)
    save_rules({"recover": {}}, cluster=Cluster.objects.get())
    cluster.wait(10)
    assert bot.titles == ["llama hung", "Update: llama hung"] and "--no-requeue" in bot.messages[1].text


def test_a_node_failure_that_ends_the_job_is_restarted_without_the_node(cluster, bot):
    job = cluster.job().train()
    job.is_alive = False
    job.end("node_failure")
    job.record["ending"]["nodes"] = ["n2"]
    cluster.wait_until(lambda: cluster.requeues)
    job.start(["n1", "n3"], step=30).train()
    assert job.actions()[0]["exclude"] == ["n2"] and bot.titles == ["llama came back"]


def test_a_controller_does_not_see_a_hang(cluster):
    job = cluster.job().train()
    job.record["retrying"] = True
    cluster.restart(job, job.hang)


def test_maintenance_holds_recovery_until_it_ends(cluster, bot):
    job = cluster.job().train().hang()
    silences.create_silence(OPERATOR, cluster.now, ends=cluster.now + 120, match={"cluster": "default"})
    cluster.wait(110)
    assert not job.actions()
    cluster.wait(20)
    assert job.states == ["done"] and not bot.messages


@pytest.mark.twice
def test_muting_an_alert_from_its_card_does_not_hold_recovery(cluster):
    job = cluster.job().train().hang(SPINNING)
    cluster.wait(STALL_AFTER + 4)
    silences.silence_alert(OPERATOR, Alert.objects.get(), cluster.now, 3600)
    cluster.restart(job, job.hang)


@pytest.mark.slow
def test_when_the_file_system_stops_the_clusters_limit_holds_and_there_is_one_page(cluster, bot):
    cluster.TICK = 5
    jobs = [cluster.job(f"run-{number}", [f"n{number}"], {"cluster_max": 1000}) for number in range(50)]
    for job in jobs:
        job.is_training = True
    cluster.wait(10)
    for job in jobs:
        job.hang()
    cluster.wait(70)
    [card] = bot.messages
    assert card.title == "50 runs on default hung together" and "more than 10 runs of this cluster" in card.text
    assert not cluster.requeues


@pytest.mark.twice
def test_failures_that_come_one_by_one_meet_the_clusters_limit_too(cluster):
    jobs = [cluster.job(f"run-{number}", [f"n{number}"]).train(2) for number in range(3)]
    save_rules({"recover": {"cluster_max": 2}}, cluster=Cluster.objects.get())
    for job in jobs:
        job.fail(NETWORK)
        cluster.wait(10)
    assert [job.states for job in jobs] == [["done"], ["done"], ["refused"]]


@pytest.mark.twice
def test_a_node_that_fails_every_job_at_once_is_avoided_after_the_second(cluster, bot):
    first = cluster.job("alpaca", ["n9"], recover=False).fail(NO_DRIVER)
    cluster.wait(10)
    assert not Host.objects.filter(state="faulty")
    second = cluster.job("bert", ["n9"], owner="bob")
    cluster.restart(second, lambda: second.fail(NO_DRIVER))
    third = cluster.job("clip", ["n1"]).train()
    cluster.restart(third, lambda: third.fail(NETWORK))
    assert [job.actions()[0]["exclude"] for job in (second, third)] == [["n9"], ["n9"]] and not first.actions()
    assert bot.titles == ["alpaca crashed", "n9 became faulty"]
    assert "alpaca and bert both failed here before their first step" in bot.messages[1].text


@pytest.mark.parametrize(("error", "owner"), [(NO_DRIVER, "ada"), ("ModuleNotFoundError: No module named 'x'", "bob")])
def test_a_node_is_not_blamed_for_what_its_jobs_may_share(cluster, error, owner):
    for name, who in (("alpaca", "ada"), ("bert", owner)):
        cluster.job(name, ["n9"], owner=who).fail(error)
        cluster.wait(10)
    assert not Host.objects.filter(state="faulty") and not cluster.requeues
