"""What a scheduler's word does to a run's state, its diagnosis and its pages."""

import pytest

from tests.jobs.conftest import CLOSED
from tests.support.hosts import ping
from tests.support.jobs import send

pytestmark = pytest.mark.once
BUG = "Traceback (most recent call last):\n  File \"train.py\", line 8, in <module>\n    x['a']\nKeyError: 'a'"
DEATHS = {
    "SIGTERM": [("terminated", "Received SIGTERM")] * 2,
    "SIGKILL": [("failed", "Killed by SIGKILL")] * 2,
    "a rank loses its peer first": [("failed", CLOSED), ("terminated", "Received SIGTERM")],
    "without a word": [],
}


def kill(cluster, job, death):
    for rank, (status, message) in enumerate(DEATHS[death]):
        cluster.die(job, rank, status, message)


@pytest.mark.parametrize("death", DEATHS)
def test_a_persons_scancel_pages_nobody(cluster, death):
    job = cluster.start()
    cluster.finish("cancelled", by="bob")
    kill(cluster, job, death)
    cluster.wait(30)
    cluster.wait(7200, every=1200)
    run, diagnosis = cluster.run(), cluster.diagnosis()
    assert (cluster.alerts(), cluster.bot.messages) == ([], [])
    assert (run["state"], run["job"]["state"], run["job"]["ending"]["by"]) == ("terminated", "ended", "bob")
    assert (diagnosis["cause"], diagnosis["summary"]) == ("cancelled", "The job was cancelled by bob")
    assert (diagnosis["retry"], diagnosis["hosts"], diagnosis["evidence"][0]["source"]) == (False, [], "scheduler")


@pytest.mark.parametrize(
    ("how", "death", "words"),
    [
        ("time_limit", "SIGTERM", "The job reached its time limit."),
        ("time_limit", "SIGKILL", "The job reached its time limit."),
        ("preempted", "without a word", "The job was preempted."),
    ],
)
def test_a_job_that_the_scheduler_ended_is_missed_if_it_does_not_come_back(cluster, how, death, words):
    job = cluster.start()
    cluster.finish(how)
    kill(cluster, job, death)
    cluster.wait(25)
    assert (cluster.alerts(), cluster.run()["state"], cluster.diagnosis()["cause"]) == ([], "terminated", how)
    cluster.wait(3600, every=900)
    [alert] = cluster.alerts()
    assert (alert["rule"], alert["summary"].endswith(words)) == ("absent", True)


@pytest.mark.parametrize("death", ["SIGTERM", "without a word"])
@pytest.mark.parametrize(("how", "cause"), [("node_failure", "node_failure"), ("out_of_memory", "host_oom")])
def test_a_fault_pages_with_the_schedulers_cause(cluster, how, cause, death):
    job = cluster.start()
    cluster.finish(how, nodes=["n1"])
    kill(cluster, job, death)
    cluster.wait(30)
    cluster.wait(3600, every=1200)
    [alert] = [one for one in cluster.alerts() if one["run_id"]]
    found = alert["diagnosis"]
    assert (alert["rule"], found["cause"], found["hosts"], found["ranks"]) == ("crash", cause, ["n1"], [])
    assert found["retry"] == found["blame_host"] == (how == "node_failure")
    assert "n1" in cluster.bot.messages[0].text


@pytest.mark.parametrize(
    ("message", "cause"),
    [("The node was low on resource: ephemeral-storage.", "storage"), ("Eviction API: evicting", "preempted")],
)
def test_an_eviction_says_what_it_was_for(cluster, message, cause):
    cluster.start()
    cluster.finish("evicted", message=message, nodes=["n1"])
    cluster.wait(25)
    found = cluster.diagnosis()
    assert (found["cause"], found["summary"]) == (cause, "One of the job's pods was evicted")
    assert found["evidence"][0]["text"].endswith(message)


def test_an_error_of_the_jobs_own_pages_at_once_even_if_its_script_then_cancels_it(cluster):
    job = cluster.start()
    cluster.die(job, 1, "failed", BUG)
    cluster.finish("cancelled", by="ada")
    cluster.die(job, 0, "terminated")
    cluster.wait(1)
    assert [alert["rule"] for alert in cluster.alerts()] == ["crash"]
    cluster.wait(20)
    assert (cluster.run()["state"], cluster.diagnosis()["cause"], len(cluster.bot.messages)) == (
        "failed",
        "user_code",
        1,
    )


def test_a_kill_that_the_scheduler_knows_nothing_of_pages_at_the_next_poll(cluster):
    job = cluster.start()
    cluster.wait(1)
    kill(cluster, job, "SIGKILL")
    cluster.wait(1)
    assert cluster.alerts() == []
    assert cluster.poll(polled=None, jobs=None)["poll"]
    assert not cluster.poll()["poll"]
    cluster.wait(1)
    assert [(alert["rule"], alert["diagnosis"]["cause"]) for alert in cluster.alerts()] == [("crash", "host_oom")]


def test_a_cancel_does_not_explain_an_earlier_kill(cluster):
    job = cluster.start()
    kill(cluster, job, "SIGKILL")
    cluster.wait(4)
    cluster.finish("cancelled")
    cluster.wait(15)
    assert [(alert["rule"], alert["diagnosis"]["cause"]) for alert in cluster.alerts()] == [("crash", "host_oom")]


@pytest.mark.parametrize(("death", "rule"), [("SIGKILL", "crash"), ("without a word", "stall")])
def test_a_watcher_that_has_just_died_delays_a_page_by_20_seconds_at_most(cluster, death, rule):
    job = cluster.start(rules={"stall": {"after": 5}})
    cluster.is_watched = False
    cluster.wait(2, job)
    kill(cluster, job, death)
    cluster.wait(15)
    assert cluster.alerts() == []
    cluster.wait(12)
    assert [alert["rule"] for alert in cluster.alerts()] == [rule]


def test_a_failing_squeue_ends_no_job_and_delays_no_page(cluster):
    job = cluster.start()
    cluster.extra = {"ok": False, "error": "squeue: timed out", "jobs": None}
    cluster.wait(25, job)
    assert (cluster.run()["state"], cluster.run()["job"]["state"]) == ("running", "running")
    [watcher] = cluster.api.get("/api/v1/schedulers").json()["watchers"]
    assert (watcher["status"], watcher["error"]) == ("failing", "squeue: timed out")
    kill(cluster, job, "SIGKILL")
    cluster.wait(1)
    assert len(cluster.alerts()) == 1


@pytest.mark.twice
def test_a_job_that_is_missing_from_a_list_has_not_ended(cluster):
    job = cluster.start()
    cluster.jobs.clear()
    cluster.wait(25, job)
    assert (cluster.run()["state"], cluster.run()["job"]["state"]) == ("running", "unknown")


@pytest.mark.parametrize("death", ["SIGTERM", "without a word"])
def test_a_requeued_job_is_queued_for_as_long_as_it_waits(cluster, death):
    job = cluster.start()
    cluster.finish("preempted", requeue="Resources")
    kill(cluster, job, death)
    cluster.wait(25)
    cluster.wait(6 * 3600, every=3600)
    cluster.poll()
    run = cluster.run()
    assert (cluster.alerts(), run["state"]) == ([], "terminated")
    assert (run["job"]["state"], run["job"]["reason"]) == ("queued", "Resources")

    cluster.jobs["77"] |= {"state": "running", "started": int(cluster.clock), "nodes": ["n0", "n1"]}
    cluster.wait(10)
    cluster.wait(15, cluster.train())
    run = cluster.run()
    assert (cluster.alerts(), run["state"], run["job"]["ending"]) == ([], "running", None)
    assert [
        (one["job"]["restarts"], one["job"]["ending"] and one["job"]["ending"]["how"]) for one in run["history"]
    ] == [
        (0, "preempted"),
        (1, None),
    ]


@pytest.mark.parametrize(
    ("change", "seconds", "words"),
    [
        ({"never_starts": True, "reason": "BadConstraints"}, 100, "can never start: BadConstraints."),
        ({"held": True, "reason": "JobHeldAdmin"}, 2000, "held in the queue: JobHeldAdmin."),
    ],
)
def test_a_job_that_will_not_start_is_not_left_queued_in_silence(cluster, change, seconds, words):
    job = cluster.start()
    cluster.finish("requeued", requeue="BeginTime")
    kill(cluster, job, "SIGTERM")
    cluster.wait(15)
    cluster.jobs["77"] |= change
    cluster.wait(2 * seconds, every=seconds)
    [alert] = cluster.alerts()
    assert (alert["rule"], alert["summary"].endswith(words)) == ("absent", True)


def test_a_queued_job_is_missed_once_its_watcher_is_silent(cluster):
    job = cluster.start()
    cluster.finish("preempted", requeue="Priority")
    kill(cluster, job, "SIGTERM")
    cluster.wait(15)
    cluster.is_watched = False
    cluster.wait(3000, every=1000)
    assert ([alert["rule"] for alert in cluster.alerts()], cluster.run()["job"]["state"]) == (["absent"], "unknown")
    assert cluster.api.get("/api/v1/schedulers").json()["watchers"][0]["status"] == "silent"


def test_a_job_that_is_cancelled_in_the_queue_is_not_missed(cluster):
    job = cluster.start()
    cluster.finish("preempted", requeue="Priority")
    kill(cluster, job, "SIGTERM")
    cluster.wait(15)
    cluster.finish("cancelled", by="ada")
    cluster.wait(3000, every=1000)
    assert (cluster.alerts(), cluster.diagnosis()["cause"]) == ([], "preempted")


def test_a_suspended_job_is_not_silent(cluster):
    job = cluster.start()
    cluster.jobs["77"]["state"] = "suspended"
    cluster.wait(7200, every=1200)
    cluster.jobs["77"]["state"] = "running"
    cluster.wait(12, job)
    assert (cluster.alerts(), cluster.run()["state"]) == ([], "running")
    cluster.wait(600, every=200)
    assert [alert["cause"] for alert in cluster.alerts()] == ["silent"]


def test_a_job_that_is_still_heard_is_not_ended(cluster):
    job = cluster.start()
    cluster.finish("node_failure")
    cluster.wait(30, job)
    assert (cluster.run()["state"], cluster.alerts()) == ("running", [])


def test_a_script_that_completes_does_not_hide_that_its_program_vanished(cluster):
    cluster.start()
    cluster.finish("completed")
    cluster.wait(600, every=200)
    assert [alert["cause"] for alert in cluster.alerts()] == ["silent"]


@pytest.mark.twice
def test_a_job_that_posts_by_hand_finishes_with_its_job(cluster):
    cluster.submit()
    send({"step": 1, "loss": 1}, ping(1), cluster="default", job_id="77")
    cluster.wait(12)
    cluster.finish("completed")
    cluster.wait(15)
    cluster.wait(600, every=200)
    assert (cluster.run()["state"], cluster.run()["attempts"], cluster.alerts()) == ("finished", 1, [])


def test_a_job_that_failed_without_a_word_blames_no_rank_or_host(cluster):
    cluster.start()
    cluster.finish("failed", exit_code=3)
    cluster.wait(25)
    [alert] = cluster.alerts()
    assert (alert["hosts"], alert["diagnosis"]["ranks"]) == ([], [])
    assert alert["summary"].endswith("The job failed with exit code 3.")


@pytest.mark.twice
def test_a_person_who_cancels_again_and_again_is_no_restart_loop(cluster):
    for number in range(5):
        cluster.submit(job_id := str(number))
        job = cluster.train(job_id=job_id, step=19 - number)
        cluster.poll()
        cluster.wait(2)
        cluster.finish("cancelled", job_id=job_id)
        kill(cluster, job, "SIGTERM")
        cluster.wait(11)
    assert (cluster.run()["attempts"], cluster.alerts()) == (5, [])
