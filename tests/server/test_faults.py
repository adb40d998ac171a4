import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest
import requests

from tests.conftest import program
from tests.support.faults import run_with_kills
from tests.support.services import Postgres, wait_for

pytestmark = pytest.mark.once


@pytest.mark.processes
@pytest.mark.timeout(600)
def test_killing_each_part_once_loses_and_doubles_nothing():
    program("initdb"), program("redis-server")
    report = run_with_kills(kills=6, seed=1, jobs=2)
    assert len(report.kills) == 6 and report.counts["points"] > 1000 and report.counts["lines"] > 50
    assert not any(report.failures.values()), report.failures


def test_ingest_goes_on_while_redis_is_hung_or_down_and_the_rules_catch_up(new_server):
    server = new_server("postgres").start()
    for number, fault in enumerate([lambda: server.redis.process.send_signal(signal.SIGSTOP), server.redis.kill]):
        fault()
        for step in range(50):
            run_id = server.post("heartbeats", {"run": "r", "step": 50 * number + step, "loss": None})["run_id"]
    server.redis.start()
    assert [alert["rule"] for alert in wait_for(lambda: server.alerts(run_id), 120)] == ["nan"]
    assert server.series(run_id, "loss")[0]["count"] == 100


def assert_unavailable(server):
    reply = server.session.post(f"{server.url}/api/v1/heartbeats", json={"run": "r", "loss": 1}, timeout=60)
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")


def test_without_its_database_the_server_says_503_and_a_job_spools(new_server):
    program("initdb")
    with Postgres() as postgres:
        server = new_server("postgres", DATABASE_URL=postgres.new_database()).start()
        browser = server.log_in()
        postgres.kill()
        assert_unavailable(server)
        assert (server.answers("healthz"), server.answers("readyz")) == (True, False)
        for page in ("", "no-such-page"):
            assert browser.get(f"{server.url}/{page}").status_code == 503
        job = "import trainbeat\nwith trainbeat.init(run='spooled') as run: run.log({'loss': 2}, step=7)"
        subprocess.run([sys.executable, "-c", job], env=os.environ | server.client_env, check=True)
        postgres.start()
        wait_for(lambda: server.answers("readyz"))
        sync = [sys.executable, "-m", "trainbeat", "sync"]
        wait_for(lambda: subprocess.run(sync, env=os.environ | server.client_env).returncode == 0)
        assert server.series(server.find_run("spooled")["id"], "loss")[0]["step"] == [7]


def test_pages_work_at_once_after_postgres_has_closed_their_connections(new_server):
    server = new_server("postgres", TRAINBEAT_WEB_WORKERS="1").web()
    server.get("runs")
    with psycopg.connect(server.env["DATABASE_URL"]) as connection:
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        connection.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")
    assert [server.get("runs")["results"] for _ in range(3)] == [[]] * 3


def test_an_embedded_database_that_cannot_grow_gives_503_and_then_recovers(new_server):
    server = new_server("embedded").web()
    (worker,) = server.web_workers()
    usual = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
    assert_unavailable(server)
    worker.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert server.series(server.post("heartbeats", {"run": "r", "loss": 2})["run_id"], "loss")[0]["value"] == [2]


def test_the_web_process_lifts_its_own_limit_on_open_files(new_server):
    server = new_server("embedded")
    server.command = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *server.command]
    soft, hard = server.web().web_workers()[0].rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard > 256


def test_a_request_that_waits_too_long_gets_429_but_no_ping_does_and_no_other_token(new_server):
    server = new_server("postgres", TRAINBEAT_WEB_WORKERS="1").web()
    with psycopg.connect(server.env["DATABASE_URL"]) as connection:
        connection.execute(
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.5); RETURN NEW; END'"
        )
        connection.execute("CREATE TRIGGER slow BEFORE INSERT ON heartbeat_inbox FOR EACH ROW EXECUTE FUNCTION slow()")
    other = {"Authorization": f"Bearer {server.run('token', 'create', 'other').stdout.strip()}"}

    def post(run, headers=server.session.headers, **fields):
        body = {"run": run, **(fields or {"loss": 1})}
        return requests.post(f"{server.url}/api/v1/heartbeats", json=body, headers=headers, timeout=60)

    assert post("first").ok and post("first of the other", other).ok
    with ThreadPoolExecutor(80) as pool:
        flood = [pool.submit(post, f"run-{number}") for number in range(80)]
        wait_for(lambda: any(one.done() for one in flood))
        assert post("modest", other).ok and post("run-79", msg_type="ping").ok
    replies = {(one.result().status_code, one.result().headers.get("Retry-After")) for one in flood}
    assert replies == {(200, None), (429, "2")}
