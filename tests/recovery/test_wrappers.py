"""The server's side of `trainbeat run --restarts`. tests/client/test_restarts.py has real wrappers."""

import pytest
from django.contrib.auth.models import User

from alerts.models import Silence
from heartbeat.models import Sender

pytestmark = pytest.mark.once


class Wrapper:
    """It runs around a job of the fixture, and asks at each of the cluster's ticks."""

    is_training = False  # the cluster takes it for one of its jobs

    def __init__(self, cluster, job, restarts=2):
        self.cluster, self.job, self.restarts, self.used, self.status = cluster, job, restarts, 0, {}
        cluster.jobs.append(self)
        self.record = {"id": "unrelated", "state": "queued"}
        self.id, self.results = "", []

    @property
    def process(self):
        return f"wrapper-{self.used}"

    def ask(self, api=None, **changes):
        Sender.objects.filter(wrapped_by="").update(wrapped_by=self.process)
        said = {"run": self.job.name, "process": self.process, "sent": self.cluster.now, "results": self.results}
        said |= {"restarts": self.restarts, "used": self.used} | self.status | changes
        return (api or self.cluster.api).post("/api/v1/wrapper", said)

    def tick(self):
        self.answer = self.ask().json()
        self.results = [one for one in self.results if one["process"] not in self.answer["recorded"]]

    def restart(self, action_id=None, trouble="hang"):
        result = {"process": self.process, "time": self.cluster.now, "state": "done", "trouble": trouble}
        self.results.append(result | {"id": action_id})
        self.job.end("completed", "running")
        del self.job.record["ending"]
        self.used, self.status, self.job.late = self.used + 1, {}, {}
        self.job.launch(f"start-{self.used}")

    def await_action(self):
        self.cluster.wait_until(lambda: self.answer.get("action"))
        return self.answer["action"]


def wrapped(cluster, restarts=2, **options):
    job = cluster.job(nodes=["n1"], **{"recover": False} | options)
    wrapper = Wrapper(cluster, job, restarts)
    job.train()
    return job, wrapper


@pytest.mark.twice
def test_a_hang_that_a_wrapper_mends_is_one_quiet_message(cluster, bot):
    job, wrapper = wrapped(cluster)
    job.hang()
    wrapper.restart(wrapper.await_action()["id"])
    job.train()
    [action], [message] = job.actions(), bot.messages
    assert (action["state"], action["exclude"], cluster.requeues) == ("done", [], [])
    assert "Hung on n1, restarted from step" in message.text


def test_the_watcher_gets_the_job_only_when_the_wrapper_has_no_restarts_left(cluster):
    job, wrapper = wrapped(cluster, restarts=1, recover=True)
    job.hang()
    action = wrapper.await_action()
    cluster.wait(6)
    assert (cluster.handed, cluster.requeues) == ([], [])
    wrapper.restart(action["id"])
    job.train()
    cluster.restart(job, job.hang)
    assert (wrapper.answer["action"], [one["by"] for one in job.actions()]) == (
        None,
        ["trainbeat run --restarts", "recover"],
    )


@pytest.mark.parametrize(("idle", "state"), [(True, "done"), (False, "refused")])
def test_a_wrapper_that_makes_no_restarts_says_whether_a_job_with_no_client_is_idle(cluster, idle, state):
    job, wrapper = wrapped(cluster, restarts=0, recover=True)
    job.is_training, wrapper.status = False, {"idle": idle, "leaving": True}
    cluster.wait_until(lambda: state in job.states, 50)
    assert (cluster.requeues, wrapper.answer.get("action")) == ([job.id] * idle, None)


def test_the_quiet_message_leaves_out_a_diagnosis_that_says_nothing(cluster, bot):
    job, wrapper = wrapped(cluster)
    job.is_training, wrapper.status = False, {"idle": True}
    wrapper.restart(wrapper.await_action()["id"])
    job.train()
    assert "Hung, restarted from step" in bot.messages[0].text and "Unknown cause" not in bot.messages[0].text


def test_a_failure_is_left_to_the_launcher_until_the_command_exits(cluster):
    job, wrapper = wrapped(cluster)
    job.fail(ends_job=False)
    cluster.wait(20)
    assert job.actions() == []
    wrapper.status = {"exited": True}
    assert wrapper.await_action()["trouble"] == "failure"


@pytest.mark.parametrize(("restarts", "recover"), [(0, False), (0, True), (2, True)])
def test_a_wrapper_with_no_restarts_left_is_not_kept_waiting_after_a_failure(cluster, restarts, recover):
    job = cluster.job(nodes=["n1"], recover=recover)
    wrapper = Wrapper(cluster, job, restarts)
    wrapper.used = restarts
    job.train().fail(ends_job=False)
    assert wrapper.ask(exited=True).json()["refusal"]["trouble"] == "failure"


def test_a_job_that_goes_on_by_itself_is_left_alone(cluster):
    job, wrapper = wrapped(cluster)
    job.hang()
    wrapper.await_action()
    job.train(4)
    assert (wrapper.answer["action"], wrapper.answer["refusal"], job.states) == (None, None, ["refused"])


@pytest.mark.twice
def test_a_restart_that_the_wrapper_made_alone_is_recorded_once_and_settles_the_servers(cluster):
    job, wrapper = wrapped(cluster)
    wrapper.restart(trouble="failure")
    for _ in range(2):
        assert wrapper.ask().json()["recorded"] == ["wrapper-0"]
    job.train().hang()
    wrapper.await_action()
    wrapper.restart()
    job.train()
    assert [(one["state"], one["attempt"]) for one in job.actions()] == [("done", 1), ("done", 2)]
    assert "while the server was away" in job.actions()[0]["result"]


def test_a_silence_for_maintenance_holds_a_wrapper_back(cluster):
    job, wrapper = wrapped(cluster)
    Silence.objects.create(run=job.run, starts=cluster.now, ends=cluster.now + 3600)
    assert wrapper.answer["stall"] == {"enabled": True, "after": 20}
    job.hang()
    cluster.wait(60)
    assert (wrapper.answer["held"], wrapper.answer["action"]) == (True, None)


def test_only_the_jobs_own_wrapper_gets_its_action(cluster, api_with):
    job, wrapper = wrapped(cluster)
    assert job.ask().json()["state"] == "pending"
    assert wrapper.ask(process="a guess").json() == {"judging": False, "recorded": []}
    assert wrapper.ask(api_with("ingest", user=User.objects.create_user("eve"))).status_code == 403
    assert wrapper.ask(restarts=-1).status_code == 400
    assert wrapper.ask().json()["action"]["kind"] == "restart"
