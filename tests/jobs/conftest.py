"""A scheduler as its watcher reports it, jobs, the worker and a fake Feishu, on one clock that the tests move."""

from itertools import count

import pytest

from heartbeat.models import Run, Token
from server.tasks import end_gone_senders
from tests.alerts.notify.conftest import bot, world  # noqa: F401
from tests.support.hosts import Job, end, ping
from tests.support.jobs import START
from tests.support.schedule import run_tasks

CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"


class Cluster:
    """It has one job, 77, on n0 and n1. Its watcher polls every 10 s, and its clock is `skew` ahead."""

    def __init__(self, world, api, bot):  # noqa: F811
        self.world, self.api, self.bot, self.watcher = world, api, bot, api
        self.launches, self.jobs, self.extra, self.skew, self.is_watched = count(), {}, {}, 0, True

    @property
    def at(self):
        return self.world.now - START

    @property
    def clock(self):
        return self.world.now + self.skew

    def post(self, client=None, **changes):
        report = {"scheduler": "slurm", "watcher": "ops@login", "sent": self.clock, "polled": self.clock}
        report |= {"ok": True, "complete": True, "operator": True, "jobs": list(self.jobs.values())}
        return (client or self.watcher).post("/api/v1/watcher", report | self.extra | changes)

    def poll(self, client=None, **changes):
        reply = self.post(client, **changes)
        assert reply.status_code == 200, reply.json()
        return reply.json()

    def submit(self, job_id="77", **more):
        usual = {"id": job_id, "name": "llama", "user": "ada", "state": "running", "nodes": ["n0", "n1"], "gpus": 16}
        self.jobs[job_id] = usual | {"started": int(self.clock), "restarts": 0} | more

    def train(self, run="llama", job_id="77", step=19, **details):
        job = Job(f"launch-{next(self.launches)}", 2, 1, run, job_id=job_id, **details)
        return job.post_all(self.at, {"step": step, "loss": 1.0}, ping(step))

    def start(self, **details):
        self.submit()
        job = self.train(**details)
        self.wait(3, job)
        self.poll()
        return job

    def finish(self, how, requeue=None, job_id="77", **more):
        """The scheduler ends the job's present start. `requeue` is the reason for which it then waits."""
        job = self.jobs[job_id]
        job["ending"] = {"how": how, "time": int(self.clock), "started": job["started"], "restarts": job["restarts"]}
        job["ending"] |= more
        job["state"] = "ended"
        if requeue:
            job |= {"state": "queued", "reason": requeue, "restarts": job["restarts"] + 1, "started": None, "nodes": []}

    def die(self, job, rank, status, message=""):
        job.send(self.at, [job.batch(self.at, rank, end(status, message))])

    def wait(self, seconds, *training, every=1):
        for left in reversed(range(0, seconds, every)):
            now = self.world.now
            for job in training:
                job.post_all(self.at, {"step": 20 + int(self.at), "loss": 1.0}, ping())
            if self.is_watched and (every >= 10 or self.at % 10 == 9):
                self.poll()
            end_gone_senders(now)
            run_tasks(now, left if every == 1 else 0)
            self.world.deliver()
            self.world.now += every

    def run(self, name="llama"):
        return self.api.get(f"/api/v1/runs/{Run.objects.get(name=name).pk}").json()

    def diagnosis(self, name="llama"):
        return self.api.get(f"/api/v1/runs/{Run.objects.get(name=name).pk}/diagnosis").json()

    def alerts(self):
        return self.api.get("/api/v1/alerts").json()["results"]

    def sent_with_newest_token(self, name="llama"):
        Run.objects.filter(name=name).update(token_id=Token.objects.latest("pk").pk)


@pytest.fixture
def cluster(world, api, bot):  # noqa: F811
    return Cluster(world, api, bot)
