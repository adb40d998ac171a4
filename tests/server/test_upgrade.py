"""What each earlier version stored must open whole. tests/fixtures/make.py says what is in it."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from server import backup
from tests.fixtures.make import STEPS
from tests.fixtures.make_alerting import SECRET, STALL_SECONDS, send
from tests.support.feishu import Feishu
from tests.support.services import wait_for

pytestmark = pytest.mark.once
FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted(FIXTURES.glob("v*"))


def unpack(stored, server):
    (server.folder / "data").mkdir()
    database = gzip.decompress((stored / "trainbeat.sqlite3.gz").read_bytes())
    (server.folder / "data" / "trainbeat.sqlite3").write_bytes(database)


@pytest.mark.parametrize("stack", ["embedded", "postgres"])
@pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)
def test_an_upgrade_keeps_curves_limits_acknowledgements_and_silences_and_old_clients_go_on(new_server, stored, stack):
    server = new_server(stack)
    if stack == "embedded":
        unpack(stored, server)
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


@pytest.mark.parametrize("stored", [*VERSIONS, FIXTURES / "alerting" / "v1"], ids=lambda folder: folder.parent.name)
def test_a_database_can_be_backed_up_before_it_is_migrated(new_server, stored, tmp_path):
    def rows(path):
        with path.open("rb") as file:
            return [(block.model, block.columns, block.rows) for block in backup._read(file)[1]]

    unpack(stored, server := new_server("embedded"))
    server.run("backup", tmp_path / "backup").check_returncode()
    assert sorted(rows(tmp_path / "backup")) == sorted(rows(stored / "backup.tbk"))


# Postgres gets the released schema and rows as they were, so that the server migrates them in place.
AS_RELEASED = """
from django.db import connection
from heartbeat import database
from heartbeat.tokens import digest
from server import backup
if database.is_postgres():
    with open({backup!r}, "rb") as file, database.schema_transaction():
        header, blocks = backup._read(file)
        backup._migrate(backup._latest_per_app(header.migrations))
        backup._load(header, blocks)
connection.cursor().execute("UPDATE alerts_channel SET url = %s", [{url!r}])  # the fake bot's port is new each time
connection.cursor().execute(
    "INSERT INTO heartbeat_token (name, digest, hint, scope, cluster_id, created)"
    " SELECT 'bound', %s, '', 'read', MIN(id), 0 FROM heartbeat_cluster", [digest("bound")]
)
connection.cursor().execute(
    'INSERT INTO alerts_silence (cluster, "match", starts, ends, comment, created_by) VALUES (%s, %s, 1, 2, %s, %s)',
    ["h100", '{{"cluster": "*"}}', "", "ada"],
)
"""


@pytest.mark.parametrize("stack", ["embedded", "postgres"])
def test_after_an_upgrade_a_waiting_card_is_sent_and_a_live_runs_next_hang_pages(new_server, stack):
    stored = FIXTURES / "alerting" / "v1"
    server = new_server(stack, TRAINBEAT_WEBHOOK_HOSTS="127.0.0.1")
    if stack == "embedded":
        unpack(stored, server)
    with Feishu() as feishu:
        bot = feishu.bot(SECRET)
        script = AS_RELEASED.format(backup=str(stored / "backup.tbk"), url=bot.url)
        server.run("shell", "--no-imports", "-c", script).check_returncode()
        server.run("setup").check_returncode()
        server.web()
        send(server, "live", {"msg_type": "ping", "step": 41})
        server.fork("worker")
        server.fork("beat")
        wait_for(lambda: send(server, "live", {"msg_type": "ping", "step": 41}) and bot.about("Hung at step 41"), 120)
        wait_for(lambda: bot.about("OSError: disk"))
        assert (len(bot.messages), bot.refused) == (2, [])
    assert f"over {STALL_SECONDS} s" in bot.about("Hung at step 41")[0].text
    alerts = [(alert["rule"], alert["state"]) for alert in server.get("alerts")["results"]]
    assert alerts == [("stall", "firing"), ("crash", "firing"), ("nan", "firing")]
    assert [silence["bound_to"] for silence in server.get("silences", ended=True)["results"]] == ["h100"]
    assert server.log_in().get(f"{server.url}/api/v1/whoami").json()["clusters"] is None
    cluster = server.find_run("live")["cluster"]
    server.session.headers["Authorization"] = "Bearer bound"
    assert server.get("whoami").items() >= {"cluster": cluster, "clusters": [cluster]}.items()
