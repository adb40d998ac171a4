"""Jobs, a watcher, the worker and a fake Feishu, in-process and on one clock that the tests move."""

from itertools import count

import pytest

from alerts.diagnoses import diagnose_due
from alerts.pipeline import evaluate_due
from diagnosis import schedule
from diagnosis.jobs import endings
from heartbeat import pulse
from server.tasks import check_hosts, recover
from tests.alerts.notify.conftest import bot, pager, receiver, world  # noqa: F401
from tests.hosts.conftest import CLOSED, ECC
from tests.support.hosts import Job, end, ping
from tests.support.jobs import START

IDLE = {"seconds": 10, "cpu_seconds": 0.01, "read_bytes": 0, "write_bytes": 0, "children_cpu_seconds": 0}
SPINNING = IDLE | {"cpu_seconds": 10}
WRITING = IDLE | {"write_bytes": 10**9}
WAITING = "train.py:40 in main\n/env/site-packages/torch/distributed/distributed_c10d.py:2900 in all_reduce"
STUCK = "train.py:31 in main\ndata.py:88 in fetch"
STALL_AFTER = 20


class SlurmJob:
    """One job, with a rank on each of its nodes. It is also the scheduler's record of itself."""

    def __init__(self, cluster, name, nodes, rules, **details):
        self.cluster, self.name, self.id = cluster, name, str(next(cluster.ids))
        self.details = {"job_id": self.id, "owner": "ada", "rules": {"stall": {"after": STALL_AFTER}} | rules} | details
        self.record = {"id": self.id, "user": "ada", "gpus": 8, "restarts": -1}
        self.start(nodes)

    def start(self, nodes=None, step=0):
        """`step` is that of the checkpoint."""
        self.nodes, self.step, self.late, self.is_training = nodes or self.nodes, step, {}, False
        restarts = self.record["restarts"] + 1
        self.record |= {"state": "running", "nodes": self.nodes, "started": self.cluster.now, "restarts": restarts}
        self.launch(f"slurm-{self.id}.0#{restarts}")
        return self

    def launch(self, key):
        self.ranks, self.is_alive = Job(key, len(self.nodes), 1, self.name, **self.details), True
        self.send(*[ping()] * len(self.nodes))

    def send(self, *heartbeats):
        """One for each rank; None sends nothing."""
        for rank, heartbeat in enumerate(heartbeats):
            if heartbeat:
                at = self.cluster.now - START
                self.ranks.send(at, [self.ranks.batch(at, rank, heartbeat, host=self.nodes[rank])])

    def tick(self):
        if self.is_training:
            self.step += 10
            self.send({"step": self.step, "loss": 1.0})
        if self.is_alive:
            self.send(*[self.late.get(rank, ping(self.step or None)) for rank in range(len(self.nodes))])

    def train(self, seconds=10):
        self.is_training, self.late = True, {}
        self.cluster.wait(seconds)
        return self

    def hang(self, culprit=IDLE, others=SPINNING):
        """The last rank is stuck, and the others wait for it. With no `culprit`, it is not heard from."""
        self.is_training = False
        self.late = {rank: ping(self.step, stack=WAITING, process_usage=others) for rank in range(len(self.nodes))}
        self.late[len(self.nodes) - 1] = culprit and ping(self.step, stack=STUCK, process_usage=culprit)
        return self

    def fail(self, error=ECC, ends_job=True):
        """The last rank fails first."""
        self.is_training = self.is_alive = False
        for rank in reversed(range(len(self.nodes))):
            words = error if rank == len(self.nodes) - 1 else CLOSED
            trace = f'Traceback (most recent call last):\n  File "train.py", line 88, in forward\n    work()\n{words}'
            self.send(*[None] * rank, end("failed", trace))
        if ends_job:
            self.end("failed")
        return self

    def end(self, how, state="ended", **record):
        if self.is_alive:
            self.send(*[end("terminated", "Received SIGTERM")] * len(self.nodes))
        self.is_training = self.is_alive = False
        start = {key: self.record[key] for key in ("started", "restarts")}
        if self.record["state"] == "running":
            self.record["ending"] = {"how": how, "time": self.cluster.now, **start}
        self.record |= {"state": state} | record

    def requeue(self):
        self.end("requeued", "queued", reason="Resources", started=None)
        self.cluster.requeues.append(self.id)

    @property
    def run(self):
        return self.ranks.run

    def actions(self):
        """Oldest first."""
        found = self.cluster.api.get("/api/v1/actions", {"run": self.run.pk}).json()["results"]
        return sorted(found, key=lambda action: action["id"])

    @property
    def states(self):
        return [action["state"] for action in self.actions()]

    def ask(self, kind="restart", **body):
        return self.cluster.api.post(f"/api/v1/runs/{self.run.pk}/{kind}", body)


class Cluster:
    TICK = 2  # seconds
    IDLE_TICK = 5  # while no job trains, since a tick takes a tenth of a second of CPU

    def __init__(self, world, api):  # noqa: F811
        self.world, self.api, self.ids, self.jobs, self.requeues = world, api, count(77), [], []
        self.watcher = {"scheduler": "slurm", "watcher": "root@login", "recover": True, "operator": True}
        self.is_watched = self.obeys = self.recovers = True
        self.handed = []  # the actions of the latest reply

    @property
    def now(self):
        return self.world.now

    def job(self, name="llama", nodes=("n1", "n2"), recover=True, **details):
        self.jobs.append(SlurmJob(self, name, list(nodes), {"recover": recover} if recover else {}, **details))
        return self.jobs[-1]

    def poll(self, results=(), api=None, **changes):
        jobs = [job.record for job in self.jobs]
        report = {"sent": self.now, "polled": self.now, "ok": True, "complete": True, "jobs": jobs, "results": results}
        reply = (api or self.api).post("/api/v1/watcher", self.watcher | report | changes)
        assert reply.status_code == 200, reply.content
        self.handed = reply.json()["actions"]
        return self.handed

    def obey(self, action):
        """As the real watcher does, it restarts only the start of the job that the action names."""
        [job] = [job for job in self.jobs if job.id == action["job"]]
        if action["kind"] == "cancel":
            job.end("cancelled")
        elif (job.record["restarts"], job.record["started"]) == (action["restarts"], action["started"]):
            job.requeue()
        return {"id": action["id"], "state": "done", "message": "Requeued."}

    @property
    def tick(self):
        return self.TICK if any(job.is_training for job in self.jobs) else self.IDLE_TICK

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.world.now += max(self.TICK, min(self.tick, end - self.now))
            for job in self.jobs:
                job.tick()
            if self.is_watched and self.poll() and self.obeys:
                self.poll([self.obey(action) for action in self.handed])
            self.work()

    def work(self):
        pulse.record(schedule.COMPONENT, self.now)
        for task in (endings.settle_due, check_hosts, evaluate_due, diagnose_due, *[recover] * self.recovers):
            task(self.now)
        self.world.deliver()

    def wait_until(self, condition, seconds=120):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline
            self.wait(self.tick)

    def skip(self, seconds):
        self.world.now += seconds
        self.wait(4)

    def restart(self, job, trouble):
        """Let the job get into trouble, and wait until it has been requeued."""
        before = len(self.requeues)
        trouble()
        self.wait_until(lambda: len(self.requeues) > before)


@pytest.fixture
def cluster(world, api, bot):  # noqa: F811
    return Cluster(world, api)
