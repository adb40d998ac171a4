"""Agents, jobs, the worker and a fake Feishu, in-process and on one clock that the tests move."""

from itertools import count

import pytest

from diagnosis.hosts import gone
from tests.alerts.notify.conftest import bot, pager, receiver, world  # noqa: F401
from tests.support import reports
from tests.support.hosts import Job, end, ping
from tests.support.jobs import START
from tests.support.schedule import run_tasks

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"


class Fleet:
    def __init__(self, world, api, agent):  # noqa: F811
        self.world, self.api, self.agent, self.seqs = world, api, agent, count(1)

    @property
    def at(self):
        return self.world.now - START

    def report(self, host="n0", **changes):
        reply = self.agent.post("/api/v1/agent", reports.report(host, self.world.now) | changes)
        assert (reply.status_code, reply.json()) == (200, {"accepted": 1})

    def log(self, *texts, host="n0", **changes):
        lines = [{"seq": next(self.seqs), "time": self.world.now, "text": text} for text in texts]
        self.report(host, kernel={"log": "boot-1", "lines": lines}, **changes)
        return lines

    def host(self, name="n0"):
        [listed] = self.api.get("/api/v1/hosts", {"name": name}).json()["results"]
        return self.api.get(f"/api/v1/hosts/{listed['id']}").json()

    def clear(self, name="n0", note="Reseated"):
        reply = self.api.post(f"/api/v1/hosts/{self.host(name)['id']}/clear", {"note": note})
        assert reply.status_code == 200
        return reply.json()

    def alerts(self, **query):
        return self.api.get("/api/v1/alerts", query).json()["results"]

    def job(self, run="llama", hosts=1, size=1, **details):
        """On n0, n1 and so on."""
        return Job(f"{next(self.seqs):010}", hosts, size, run, **details).post_all(self.at, ping(19))

    def fail(self, job, rank, error):
        trace = f'Traceback (most recent call last):\n  File "train.py", line 88, in forward\n    work()\n{error}'
        job.send(self.at, [job.batch(self.at, rank, end("failed", trace))])

    def wait(self, seconds):
        for left in reversed(range(seconds)):
            now = self.world.now
            gone.end_due(now)
            run_tasks(now, left)
            self.world.deliver()
            self.world.now += 1

    def skip(self, seconds):
        self.world.now += seconds
        self.wait(1)


def process(job, rank=0):
    return f"{job.launch}.{rank}"


@pytest.fixture
def fleet(world, api, api_with):  # noqa: F811
    return Fleet(world, api, api_with("ingest"))
