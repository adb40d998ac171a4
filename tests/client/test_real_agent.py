"""A real agent, jobs and server. Only the GPUs, the kernel's log and Feishu are stand-ins."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

from tests.client.recorder import eventually
from tests.support.feishu import Feishu

pytestmark = [pytest.mark.once, pytest.mark.skipif(sys.platform != "linux", reason="the agent needs Linux")]

JOB = """
    import itertools, select, sys, trainbeat
    run = trainbeat.init(sys.argv[1])
    for step in itertools.count():
        run.log({"loss": 1 / (step + 1)}, step=step)
        if select.select([sys.stdin], [], [], 0.2)[0]:
            break
"""


def with_its_monitor(job):
    """The monitor is no child of the job's, but has its environment."""

    def is_the_jobs(process):
        try:
            return process.environ().get("THE_JOB") == job
        except psutil.Error:
            return False

    return list(filter(is_the_jobs, psutil.process_iter()))


@pytest.mark.timeout(600)
def test_a_job_killed_whole_and_a_fatal_xid_each_give_one_card(new_server, jobs, tmp_path, monkeypatch):
    with Feishu() as feishu:
        bot = feishu.bot()
        server = new_server(**bot.env).start()
        token = server.run("token", "create", "agents").stdout.split()[-1]
        for name, value in {"URL": server.url, "TOKEN": token, "NODE": "node-7", "PING_INTERVAL": "1"}.items():
            monkeypatch.setenv(f"TRAINBEAT_{name}", value)
        script, log = jobs.script(JOB), tmp_path / "kern.log"
        log.write_text("[    0.000000] Linux version 6.8.0\n")
        killed, on_gpu, finishing = (
            jobs.start(sys.executable, script, name, env={"THE_JOB": str(tmp_path / name)})
            for name in ("greedy", "llama", "brief")
        )

        def start_agent():
            command = ("-m", "tests.support.nvml", *map(str, (killed.pid, finishing.pid, on_gpu.pid)), "--", "agent")
            env = {"PYTHONPATH": str(Path(__file__).parents[2])}
            return jobs.start(sys.executable, *command, "--kernel-log", str(log), env=env)

        def host():
            return next(iter(server.get("hosts", name="node-7")["results"]), {"gpus": []})

        def logs(line):
            with log.open("a") as file:
                print(line, file=file)

        agent = start_agent()
        runs_by_gpu = [["greedy"], ["brief"], ["llama"], *[[]] * 5]
        eventually(lambda: [[run["name"] for run in gpu["runs"]] for gpu in host()["gpus"]] == runs_by_gpu, 200)
        for route in ("hosts", f"hosts/{host()['id']}", "runs", "alerts"):
            reply = requests.get(f"{server.url}/api/v1/{route}", headers={"Authorization": f"Bearer {token}"})
            assert reply.status_code == 403

        jobs.wait(finishing, input="\n")
        whole = with_its_monitor(str(tmp_path / "greedy"))
        assert len(whole) > 1
        for number in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that none outlives another
            for process in whole:
                os.kill(process.pid, number)
        killed_at = time.time()
        logs(f"[  812.345678] Memory cgroup out of memory: Killed process {killed.pid} (python) total-vm:900kB")
        [crash] = eventually(lambda: bot.about("greedy"))
        print(f"The crash card came after {crash.at - killed_at:.1f} s:\n{crash.text}")
        assert crash.at - killed_at < 15 and "out of memory" in crash.text.lower()
        assert [alert["rule"] for alert in server.alerts(server.find_run("greedy")["id"])] == ["crash"]
        assert host()["state"] == "healthy"

        logs(f"[  900.000001] NVRM: Xid (PCI:0000:38:00): 79, pid={on_gpu.pid}, GPU has fallen off the bus.")
        for number in range(50):
            logs(f"[  900.1{number:05}] NVRM: Xid (PCI:0000:38:00): {(45, 48, 119)[number % 3]}, pid={on_gpu.pid}")
        [fault] = eventually(lambda: bot.about("Xid 79"))
        print(fault.text)
        assert all(name in fault.text for name in ("node-7", "GPU 2", "llama")) and host()["state"] == "faulty"

        server.post(f"hosts/{host()['id']}/clear", {})
        agent.terminate()
        assert jobs.wait(agent).returncode == 0
        logs("[  950.000000] NVRM: Xid (PCI:0000:18:00): 63, pid=1, Row Remapper")
        start_agent()
        route = f"hosts/{host()['id']}"
        eventually(lambda: any(": 63," in event["text"] for event in server.get(route)["events"]))
        assert sum(": 79," in event["text"] for event in server.get(route)["events"]) == 1
        assert host()["state"] != "faulty" and len(server.get("alerts", host="node-7")["results"]) == 1
        assert [message for message in bot.messages if message.colour == fault.colour] == [crash, fault]
        assert server.find_run("brief")["state"] == "finished"
