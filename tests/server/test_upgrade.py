"""What each earlier version stored must open whole. tests/fixtures/make.py says what is in it."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.make import STEPS

pytestmark = pytest.mark.once
VERSIONS = sorted((Path(__file__).parents[1] / "fixtures").glob("v*"))


@pytest.mark.parametrize("stack", ["embedded", "postgres"])
@pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)
def test_an_upgrade_keeps_curves_limits_acknowledgements_and_silences_and_old_clients_go_on(new_server, stored, stack):
    server = new_server(stack)
    if stack == "embedded":
        (server.folder / "data").mkdir()
        database = gzip.decompress((stored / "trainbeat.sqlite3.gz").read_bytes())
        (server.folder / "data" / "trainbeat.sqlite3").write_bytes(database)
    else:
        server.run("restore", stored / "backup.tbk").check_returncode()
    run = server.up().find_run("llama")

    request = json.loads((stored / "last_request.json").read_text())
    server.post("heartbeats", request)  # its reply was lost in the upgrade
    later = {"step": STEPS + 1, "time": request["heartbeats"][0]["time"] + 1, "loss": None}
    server.post("heartbeats", request | {"seq": 2, "heartbeats": [later]})
    (loss,) = server.series(run["id"], "loss", max_points=100_000)
    assert (loss["step"], loss["value"]) == (list(range(STEPS + 2)), [2.0] * STEPS + ["NaN"] * 2)
    assert max(server.series(run["id"], "a", max_points=10)[0]["value"]) == 6
    assert [(alert["rule"], alert["acknowledged"]) for alert in server.alerts(run["id"])] == [("nan", True)]
    assert [silence["comment"] for silence in server.get("silences")["results"]] == ["known"]
    assert 200 < server.get(f"runs/{run['id']}/rules")["stall_limit"]["seconds"] < 400
    assert server.get(f"runs/{run['id']}/goodput")["seconds"]["training"] > STEPS - 100
    assert server.get(f"runs/{server.find_run('bert')['id']}/mlperf")["time_to_train_s"] == 120

    shutil.copytree(stored / "spool", server.client_env["TRAINBEAT_SPOOL_DIR"])
    subprocess.run([sys.executable, "-m", "trainbeat", "sync", "--all"], env=os.environ | server.client_env, check=True)
    spooled = server.find_run("spooled")
    assert (spooled["state"], server.series(spooled["id"], "loss")[0]["value"]) == ("finished", [2.5])
