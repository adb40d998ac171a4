"""Several web and worker instances on one Postgres and Redis, behind PgBouncer in transaction mode."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
import requests

from tests.conftest import program
from tests.support.feishu import Feishu
from tests.support.server import Server
from tests.support.services import PgBouncer, kill_tree, wait_for

pytestmark = pytest.mark.once


class Job(threading.Thread):
    """Posts to each web instance in turn, as through a load balancer, and repeats a request until it is stored."""

    def __init__(self, run, servers):
        super().__init__(daemon=True)
        self.run_name, self.servers, self.steps, self.statuses = run, servers, 0, set()
        self.failing = threading.Event()

    def run(self):
        while not self.failing.wait(0.05):
            self.post({"step": self.steps, "loss": 1.0, "tokens": self.steps})
            self.steps += 1
        self.post({"msg_type": "end", "status": "failed"})

    def post(self, heartbeat):
        body = {"run": self.run_name, "process": "p", "seq": self.steps, "heartbeats": [heartbeat]}
        for server in self.servers[self.steps % 2 :] + self.servers:
            with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                reply = requests.post(f"{server.url}/api/v1/heartbeats", json=body, headers=server.session.headers)
                return self.statuses.add(reply.status_code)


def test_two_of_each_share_the_work_behind_pgbouncer_and_one_of_each_can_die(new_server, postgres, tmp_path):
    program("pgbouncer")
    with PgBouncer(postgres, "transaction") as pooler, Feishu() as feishu:
        bot, direct = feishu.bot(), postgres.new_database()
        name = direct.rpartition("/")[2]
        with psycopg.connect(direct, autocommit=True) as connection:  # Django then sets each session's time zone
            connection.execute(f"ALTER DATABASE {name} SET timezone = 'Asia/Shanghai'")
        first = new_server("postgres", DATABASE_URL=pooler.url(name), TRAINBEAT_SECRET_KEY="k" * 50, **bot.env)
        settings = ("DATABASE_URL", "REDIS_URL", "TRAINBEAT_SECRET_KEY", "TRAINBEAT_PUBLIC_URL", *bot.env)
        with Server(tmp_path / "second", **{setting: first.env[setting] for setting in settings}) as second:
            servers = [first, second]
            with ThreadPoolExecutor() as pool:  # both migrate the empty database at once
                list(
                    pool.map(subprocess.CompletedProcess.check_returncode, pool.map(lambda s: s.run("setup"), servers))
                )
            doomed = [first.fork("web", "--port", str(first.port)), first.fork("worker")]
            others = [second.fork("web", "--port", str(second.port)), second.fork("worker"), second.fork("beat")]
            wait_for(lambda: first.answers("readyz") and second.answers("readyz"), 180)

            jobs = [Job(f"job-{number}-end", servers) for number in range(3)]
            for job in jobs:
                job.start()
            wait_for(lambda: min(job.steps for job in jobs) > 20)
            jobs[0].failing.set()
            wait_for(lambda: bot.about(jobs[0].run_name) and second.get("alerts")["results"])
            assert second.run("backup", "live.tbk").returncode == 0
            for process in doomed:
                kill_tree(process)
            before = jobs[1].steps
            wait_for(lambda: jobs[1].steps > before + 20)
            for job in jobs:
                job.failing.set()
                job.join()

            wait_for(lambda: all(bot.about(job.run_name) for job in jobs) and not second.figures()["inbox_rows"])
            for job in jobs:
                run_id = second.find_run(job.run_name)["id"]
                assert job.statuses == {200}
                assert second.series(run_id, "tokens", max_points=100_000)[0]["value"] == list(range(job.steps))
                assert sum("crashed" in message.title for message in bot.about(job.run_name)) == 1
                exported = second.session.get(f"{second.url}/api/v1/runs/{run_id}/export.csv").text
                assert len(exported.splitlines()) == 1 + 2 * job.steps
            assert second.log_in().get(f"{second.url}/runs/{run_id}").status_code == 200
            assert "Traceback" not in first.log + second.log and "database failed" not in first.log + second.log

            for process in others:
                kill_tree(process)
            restored = second.run("restore", "--replace", "live.tbk")
            assert restored.returncode == 0, restored.stderr
        with psycopg.connect(direct) as connection:
            assert connection.execute("SELECT count(*) FROM heartbeat_run").fetchone() == (3,)
            locks = "SELECT 1 FROM pg_locks, pg_database d WHERE locktype = 'advisory' AND database = d.oid"
            assert not connection.execute(f"{locks} AND datname = %s", [name]).fetchall()
