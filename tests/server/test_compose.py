"""No Docker engine is needed: the compose file's own commands and health checks run here directly."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.services import wait_for

pytestmark = pytest.mark.once
SERVICES = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())["services"]


def test_no_secret_has_a_built_in_value():
    for service in SERVICES.values():
        for name, value in service.get("environment", {}).items():
            if any(word in name for word in ("PASSWORD", "SECRET", "TOKEN")):
                assert value.startswith(f"${{{name}:?") or value == f"${{{name}:-}}"


def test_its_commands_make_a_healthy_server_and_so_do_two_of_each(new_server):
    server = new_server("postgres", TRAINBEAT_SECRET_KEY="a key for this test alone")

    def here(command):
        return [word.replace("8000", str(server.port)).replace("0.0.0.0", "127.0.0.1") for word in command]

    def is_healthy(name):
        _, program, *arguments = here(SERVICES[name]["healthcheck"]["test"])
        check = subprocess.run([sys.executable, *arguments]) if program == "python" else server.run(*arguments)
        return check.returncode == 0

    assert server.run(*SERVICES["setup"]["command"]).returncode == 0
    assert not is_healthy("worker")
    for name in ("web", "worker", "diagnosis", "beat", "worker", "beat"):
        server.fork(*here(SERVICES[name]["command"]))
    second = new_server("postgres", **{name: server.env[name] for name in ("DATABASE_URL", "REDIS_URL")})
    second.spawn("web", "--port", str(second.port))
    wait_for(lambda: server.answers("readyz") and second.answers("readyz"), 180)
    assert all(is_healthy(name) for name in ("web", "worker", "diagnosis", "beat"))

    for step in range(20):
        body = {"run": "r", "process": "p", "seq": step, "step": step, "loss": None if step == 19 else 1}
        run_id = [web.post("heartbeats", body) for web in (server, second)][0]["run_id"]
    assert [alert["rule"] for alert in wait_for(lambda: second.alerts(run_id))] == ["nan"]
    assert server.series(run_id, "loss")[0]["step"] == list(range(20))
