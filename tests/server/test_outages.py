"""A real job, beside a server whose database is down, read-only or on a disk that is really full."""

import os
import random
import subprocess
import sys
from contextlib import contextmanager

import psycopg
import pytest
import requests

from tests.conftest import program
from tests.support.disks import SmallDisk
from tests.support.feishu import Feishu
from tests.support.services import Postgres, wait_for

pytestmark = [pytest.mark.once, pytest.mark.timeout(600)]

# Its values do not compress, so that the database soon needs more room. Any outage here outlasts its limit.
JOB = """
import random, select, sys, trainbeat

run, steps = trainbeat.init(run="healthy", rules={"stall": {"after": 12}, "slowdown": False}, cpu_stats=False), 0
while not select.select([sys.stdin], [], [], 0.05)[0]:
    run.log({"tokens": steps, **{f"m{i}": random.random() for i in range(200)}}, step=steps)
    steps += 1
while not run.flush(5):
    pass
run.finish()
print(steps)
"""


@pytest.fixture
def disk():
    with SmallDisk() as disk:
        yield disk


@pytest.fixture
def bot():
    with Feishu() as feishu:
        yield feishu.bot()


@contextmanager
def healthy_job(server):
    """It must lose nothing, and be blamed for nothing."""
    env = os.environ | server.client_env | {"TRAINBEAT_PING_INTERVAL": "2"}
    with subprocess.Popen([sys.executable, "-c", JOB], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            run_id = wait_for(lambda: server.find_run("healthy"))["id"]
            yield
            steps = int(job.communicate(timeout=120)[0])
        finally:
            job.kill()
    assert server.series(run_id, "tokens", max_points=100_000)[0]["value"] == list(range(steps))
    assert server.alerts(run_id) == []


def live_through(server, bot, begin, end, title):
    def refusal():
        body = {"run": "probe", "heartbeats": [{"noise": random.random()} for _ in range(2000)], "backfill": True}
        reply = requests.post(f"{server.url}/api/v1/heartbeats", json=body, headers=server.session.headers, timeout=60)
        return not reply.ok and (reply.status_code, reply.headers["Retry-After"], "database" in reply.json()["detail"])

    before = len(bot.messages)
    begin()
    assert wait_for(refusal) == (503, "5", True)
    wait_for(lambda: bot.titles[before:], 120, "the alert")
    assert not server.answers("readyz")
    end()
    wait_for(lambda: bot.titles[before + 1 :], 120, "the recovery")
    assert bot.titles[before:] == [title, "Trainbeat recovered"]


def test_a_postgres_that_is_down_read_only_or_full(disk, new_server, bot):
    program("initdb")
    with Postgres(parent=disk.folder) as postgres:
        server = new_server("postgres", DATABASE_URL=postgres.new_database(), **bot.env).start()
        server.fork("worker")

        def execute(*statements):
            with psycopg.connect(server.env["DATABASE_URL"], autocommit=True) as connection:
                for statement in statements:
                    connection.execute(statement)

        def set_read_only(value):
            execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}", "SELECT pg_reload_conf()")

        with healthy_job(server):
            live_through(server, bot, postgres.kill, postgres.start, "Trainbeat lost its database")
            read_only = (lambda: set_read_only("on"), lambda: set_read_only("off"))
            live_through(server, bot, *read_only, "Trainbeat could not write to its database")
            full = (disk.fill, lambda: (disk.free(), postgres.start()))
            if not disk.is_mounted:  # raise the error that a full disk gives
                execute("CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
                full = (
                    lambda: execute("CREATE TRIGGER fail BEFORE INSERT ON heartbeat_inbox EXECUTE FUNCTION fail()"),
                    lambda: execute("DROP TRIGGER fail ON heartbeat_inbox"),
                )
            live_through(server, bot, *full, "Trainbeat ran out of disk")
        assert len(bot.messages) == 6 and "Traceback" not in server.log


def test_an_embedded_server_whose_disk_is_full(disk, new_server, bot):
    if not disk.is_mounted:
        pytest.skip("mounting a small file system takes root")
    server = new_server("embedded", **bot.env)
    server.set_up()
    (server.folder / "data").rename(server.folder / "template")
    subprocess.run(["cp", "-a", server.folder / "template", disk.folder / "data"], check=True)
    (server.folder / "data").symlink_to(disk.folder / "data")
    with server.start(), healthy_job(server):
        live_through(server, bot, disk.fill, disk.free, "Trainbeat ran out of disk")
        assert not list((disk.folder / "data" / "queue").glob("*.draft"))[5:]
