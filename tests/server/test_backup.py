import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.services import kill_tree, wait_for

pytestmark = pytest.mark.once
FIXTURES = Path(__file__).parents[1] / "fixtures"


def everything(server):
    runs = [server.get(f"runs/{run['id']}") for run in server.get("runs")["results"]]
    exports = [server.get(f"runs/{run['id']}/samples")["results"] for run in runs]
    exports += [server.session.get(f"{server.url}/api/v1/runs/{run['id']}/export.csv").text for run in runs]
    exports += [server.session.get(f"{server.url}/api/v1/runs/{run['id']}/logs.txt").text for run in runs]
    lists = [server.get(route)["results"] for route in ("alerts", "rules", "silences")]
    return [{key: value for key, value in run.items() if key != "url"} for run in runs], exports, lists


@pytest.mark.timeout(900)
def test_a_backup_moves_a_running_embedded_server_to_postgres_whole_and_back(new_server, tmp_path):
    public = {"TRAINBEAT_PUBLIC_URL": "http://trainbeat.example.com"}
    embedded = new_server("embedded", **public).start()
    beats = [{"step": step, "loss": None if step > 4998 else 1 / (step + 1), "损失": step} for step in range(5000)]
    beats.append({"msg_type": "console", "lines": [[1, "损失 is NaN"]]})
    beats.append({"msg_type": "samples", "step": 7, "samples": [{"prompt": "2+2?", "completion": "四", "reward": 1}]})
    batch = {"run": "llama", "process": "p", "seq": 0, "config": {"seed": 2**70}, "heartbeats": beats}
    run_id = embedded.post("heartbeats", batch)["run_id"]
    embedded.post("heartbeats", {"run": "done", "heartbeats": [*beats[:9], {"msg_type": "end", "status": "finished"}]})
    embedded.post(f"alerts/{wait_for(lambda: embedded.alerts(run_id))[0]['id']}/ack")
    embedded.post("silences", {"run_id": run_id, "ends": time.time() + 3600})
    embedded.post("rules", {"name": "stall", "params": {"after": "2h"}})
    embedded.session.put(f"{embedded.url}/api/v1/runs/{run_id}/goal", json={"metric": "损失"}).raise_for_status()
    wait_for(lambda: embedded.get("runs/2")["best_loss"], what="the worker's summary")
    before = everything(embedded)
    assert before[1][-1].endswith("损失 is NaN\n") and before[1][1][0]["samples"][0]["completion"] == "四"
    made = embedded.run("backup", tmp_path / "first")
    assert "100%" in made.stderr
    assert (tmp_path / "first").stat().st_mode & 0o077 == 0
    assert "--replace" in embedded.run("restore", tmp_path / "first").stderr
    assert "Stop it" in embedded.run("restore", "--replace", tmp_path / "first").stderr
    kill_tree(embedded.process)

    postgres = new_server("postgres", **public)
    postgres.run("restore", tmp_path / "first").check_returncode()
    assert everything(postgres.start()) == before
    postgres.post("heartbeats", batch)
    assert everything(postgres) == before
    assert postgres.post("heartbeats", {"run": "new", "loss": 1})["run_id"] == 3

    wait_for(lambda: postgres.get("runs/3")["best_loss"], what="the worker's summary")
    wait_for(lambda: postgres.get("runs/3")["best_loss"], what="the worker to summarise the new run")
    after = everything(postgres)
    postgres.run("backup", tmp_path / "second").check_returncode()
    embedded.run("restore", "--replace", tmp_path / "second").check_returncode()
    assert everything(embedded.web()) == after


KILLED = """
import django, os, signal
from server import cli
os.environ["DJANGO_SETTINGS_MODULE"] = "server.settings"
django.setup()
from server import backup
backup.ProgressPrinter.__call__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
cli.main()
"""


@pytest.mark.parametrize("stack", ["embedded", "postgres"])
def test_a_restore_that_is_killed_leaves_the_old_data(new_server, stack):
    server = new_server(stack).set_up()
    server.run("token", "create", "survivor").check_returncode()
    usual, server.command = server.command, [sys.executable, "-P", "-c", KILLED]
    assert server.run("restore", "--replace", FIXTURES / "v1" / "backup.tbk").returncode == -signal.SIGKILL
    server.command = usual
    assert "survivor" in server.run("token", "list").stdout
