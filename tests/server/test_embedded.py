import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
from django.core.exceptions import ImproperlyConfigured
from kombu import Connection, Producer
from requests.adapters import HTTPAdapter, Retry

from server import environment
from server.broker import Transport
from tests.support.services import wait_for

pytestmark = pytest.mark.once


def test_a_folder_is_looked_up_by_its_deepest_and_latest_mount(tmp_path, monkeypatch):
    (tmp_path / "self").mkdir()
    table = ["/dev/a / ext4", "auto /my\\040home autofs", "nas:/h /my\\040home nfs4", "/dev/b /my\\040home/local xfs"]
    (tmp_path / "self" / "mounts").write_text("".join(f"{line} rw 0 0\n" for line in table))
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    folders = ["/my home/ada", "/my home/local/ada", "/my homework"]
    assert [environment.filesystem_of(Path(folder)) for folder in folders] == ["nfs4", "xfs", "ext4"]


def test_a_data_folder_on_a_network_is_refused_with_a_command_that_works(monkeypatch):
    monkeypatch.setattr(environment, "filesystem_of", lambda folder: "lustre")
    with pytest.raises(ImproperlyConfigured, match=r"on lustre.*TRAINBEAT_DATA_DIR=/var/tmp/\S+ \S+ up --port 9$"):
        environment.prepare_data_dir(["up", "--port", "9"])


def test_the_broker_delivers_every_message_while_it_is_being_written_to(tmp_path):
    options = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    (tmp_path / "0_emptied_by_a_power_cut.q.msg").touch()

    def queue():
        return Connection(transport=Transport, transport_options=options | {"polling_interval": 0}).SimpleQueue("q")

    def publish(sender):
        for number in range(500):
            Producer(sender.channel).publish(number, routing_key="q")  # with no exchange, as Celery does

    receiver = queue()
    threading.Thread(target=publish, args=[queue()]).start()
    assert sorted(receiver.get(timeout=30).payload for _ in range(500)) == list(range(500))


def test_twenty_jobs_post_at_once_and_the_database_is_never_locked(new_server):
    server = new_server("embedded").start()

    def job(number):
        session = requests.Session()
        session.headers.update(server.session.headers)
        # A busy machine makes the server answer 429, which a job's client waits out.
        session.mount("http://", HTTPAdapter(max_retries=Retry(30, status_forcelist=[429], allowed_methods=None)))
        for step in range(50):
            body = {"run": f"job-{number}", "step": step, "loss": 1 / (step + 1), "process": "p", "seq": step}
            session.post(f"{server.url}/api/v1/heartbeats", json=body).raise_for_status()
        end = {"run": f"job-{number}", "msg_type": "end", "status": "failed", "process": "p"}
        return session.post(f"{server.url}/api/v1/heartbeats", json=end).json()["run_id"]

    with ThreadPoolExecutor(20) as pool:
        run_ids = list(pool.map(job, range(20)))
    wait_for(lambda: len(server.get("alerts")["results"]) == 20, what="every crash to be seen")
    assert all(server.series(run_id, "loss")[0]["step"] == list(range(50)) for run_id in run_ids)
    assert "locked" not in server.log
