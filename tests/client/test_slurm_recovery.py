"""`trainbeat watch slurm --recover` between a real Slurm and a real server.

The jobs are all submitted at the start and meet their faults side by side. The tests then read what came of each.
"""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.services import find_program, kill_tree, wait_for
from tests.support.slurm import Slurm, missing_program

pytestmark = [pytest.mark.once, pytest.mark.processes]

# It resumes from a checkpoint. Its last rank meets the fault that the run is named for, at step 8 of the first start.
TRAIN = """
    import os, sys, time, trainbeat
    from pathlib import Path

    name, rank, size = sys.argv[1], int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    start, checkpoint = os.environ.get("SLURM_RESTART_COUNT", "0"), Path(f"{name}.checkpoint")
    if name == "impostor":
        os.environ.update(SLURM_JOB_ID=sys.argv[2], LOGNAME="eve")
    hangs = start == "0" and name in ("hang", "no-requeue", "impostor") or name == "no-checkpoint"
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    run = trainbeat.init(name, rules={"recover": {"max": 3}, "stall": {"after": "5s" if hangs else "1h"}})
    while not run.url:  # a job that has ended before the server has heard it is only history
        time.sleep(0.2)

    def all_reduce():
        Path(f"{name}.{start}.{step}.{rank}").touch()
        while not all(Path(f"{name}.{start}.{step}.{other}").exists() for other in range(size)):
            time.sleep(0.2)

    def load_batch():
        if hangs:
            time.sleep(3600)
        while name == "ecc" and not os.path.exists("ecc.now"):
            time.sleep(0.2)
        if start == "0" and name in ("ecc", "oom", "bug"):
            raise RuntimeError(sys.argv[2])

    while step < 12:
        step += 1
        if step == 8 and rank == size - 1:
            load_batch()
        all_reduce()
        run.log({"loss": 1 / step}, step=step)
        if step == 5 and rank == 0 and name != "no-checkpoint":
            checkpoint.write_text("5"), run.checkpoint(5)
    if name not in ("hang", "ecc"):
        time.sleep(3600)
"""
# It has no Trainbeat code, and hangs in its first start.
PRINTING = 'for step in 1 2 3; do echo "step=$step loss=2.0"; done; [ -n "$SLURM_RESTART_COUNT" ] || exec sleep 3600'
JOBS = {
    "time-limit": ("", "--time=60"),
    "hang": ("", "-N2"),
    "ecc": ("'CUDA error: uncorrectable ECC error encountered'",),
    "oom": ("'CUDA out of memory. Tried to allocate 2.00 GiB'",),
    "bug": ("'no such column'",),
    "no-requeue": ("", "--no-requeue"),
    "no-checkpoint": ("",),
    "scancel": ("",),
    "by-hand": ("",),
    "node-failure": ("", "--nodelist=n3"),
}
# The watcher's scontrol. While `kills` has lines, it kills the watcher before or after a command that changes a job.
SCONTROL = """
    [ "$1" = show ] && exec {real} "$@"
    when=$(head -n 1 kills); sed -i 1d kills
    [ "$when" = before ] || {real} "$@" || exit
    [ -z "$when" ] || kill -KILL $PPID
"""
SQUEUE = """
    [ -e outage ] && echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2 && exit 1
    exec {real} "$@"
"""


class Site:
    def __init__(self, slurm, server, folder):
        self.slurm, self.server, self.folder = slurm, server, folder
        self.env = server.client_env | slurm.env | {"TRAINBEAT_PING_INTERVAL": "1"}
        self.variables = " ".join(f"{name}={value}" for name, value in self.env.items())
        (folder / "train.py").write_text(textwrap.dedent(TRAIN))
        (folder / "kills").touch()
        for name, script in (("scontrol", SCONTROL), ("squeue", SQUEUE)):
            (folder / name).write_text("#!/bin/sh" + script.format(real=find_program(name)))
            (folder / name).chmod(0o755)
        self.start_watcher()
        self.ids = {name: self.submit(name, *job) for name, job in JOBS.items()}
        (folder / "printing.sh").write_text(PRINTING)
        rules = json.dumps({"recover": {"max": 3}, "stall": {"after": "5s"}})
        wrapped = f"-m trainbeat run --run printing --rules '{rules}' -- sh printing.sh"
        self.ids["printing"] = slurm.submit(f"{self.variables} {sys.executable} {wrapped}", cwd=folder)
        self.ids["silent"] = slurm.submit("exec sleep 600", "--gres=gpu:1", "--job-name=silent", cwd=folder)

    def start_watcher(self):
        command = [sys.executable, "-m", "trainbeat", "watch", "slurm", "--recover", "--interval=1"]
        env = {**self.env, "PATH": f"{self.folder}:{os.environ['PATH']}"}
        self.watcher = subprocess.Popen(command, env=env, cwd=self.folder)

    def submit(self, name, argument, *options):
        script = f"{self.variables} srun {sys.executable} train.py {name} {argument}"
        return self.slurm.submit(script, "--job-name", name, *options, cwd=self.folder)

    def run(self, name, condition=lambda run: run["job"] and run["step"] == 12):
        def find():
            self.send_spooled()
            run = (found := self.server.find_run(name)) and self.server.get(f"runs/{found['id']}")
            return run if run and condition(run) else None

        return wait_for(find, 200, f"the run {name}")

    def send_spooled(self):
        """A job waits only 3 s for the reply to its ending, and a busy machine may take longer."""
        if any(Path(self.env["TRAINBEAT_SPOOL_DIR"]).glob("*/*.gz")):
            subprocess.run([sys.executable, "-m", "trainbeat", "sync"], env=self.env, cwd=self.folder)

    def ended(self, name):
        return self.run(name, lambda run: run["state"] != "running" and run["job"] and run["job"]["ending"])

    def actions(self, name, count=0):
        """The run's actions, oldest first, once `count` have a result."""
        route = {"run": self.run(name, bool)["id"]}

        def settled():
            found = sorted(self.server.get("actions", **route)["results"], key=lambda action: action["id"])
            return [found] if sum(bool(action["result"]) for action in found) >= count else None

        return wait_for(settled, 200, f"the actions of {name}")[0]

    def wait_for_cause(self, run, cause):
        url = f"{self.server.url}/api/v1/runs/{run['id']}/diagnosis"
        wait_for(lambda: self.server.session.get(url).json().get("cause") == cause, 200, cause)
        return self.server.get(f"runs/{run['id']}/diagnosis")

    def show(self, name, field):
        option = "--format" if field.startswith("%") else "--Format"
        return self.slurm.command("squeue", "-h", "--states=all", option, field, "-j", self.ids[name])


@pytest.fixture(scope="module")
def shared_site(server, tmp_path_factory):
    if name := missing_program():
        pytest.skip(f"{name} is not installed")
    with Slurm(kill_wait=3) as slurm:
        site = Site(slurm, server, tmp_path_factory.mktemp("jobs"))
        try:
            site.run("time-limit")  # Slurm looks at time limits every 30 s, so this comes first
            slurm.command("scontrol", "update", f"JobId={site.ids['time-limit']}", "EndTime=now")
            site.submit("impostor", site.ids["by-hand"], "--nodelist", site.show("by-hand", "%N"))
            yield site
        finally:
            kill_tree(site.watcher)


@pytest.fixture
def site(shared_site):
    yield shared_site
    print(shared_site.slurm.describe(), shared_site.server.get("actions"))  # shown if the test fails


def test_a_hang_is_requeued_without_its_node_and_resumes_from_its_checkpoint(site):
    run = site.run("hang", lambda run: run["state"] == "finished")
    (action,) = site.actions("hang", 1)
    (node,) = site.wait_for_cause(run, "hang")["hosts"]
    assert (action["kind"], action["state"], action["exclude"]) == ("restart", "done", [node])
    assert (site.show("hang", "%x"), site.show("hang", "RestartCnt")) == (node, "1")
    assert node not in site.slurm.command("scontrol", "show", "hostnames", site.show("hang", "%N")).split()
    assert sorted(int(path.name.split(".")[2]) for path in site.folder.glob("hang.1.*.0")) == list(range(6, 13))
    assert (run["attempts"], run["step"]) == (2, 12)


def test_a_hang_is_requeued_under_a_plain_wrapper_with_no_client_in_the_job(site):
    assert site.run("printing", lambda run: run["state"] == "finished")["attempts"] == 2
    assert [action["state"] for action in site.actions("printing", 1)] == ["done"]


def test_a_job_that_failed_on_a_bad_gpu_is_requeued_without_its_node(site):
    (site.folder / "ecc.now").touch()  # not before, since every later restart avoids that node too
    site.run("ecc", lambda run: run["state"] == "finished")
    (action,) = site.actions("ecc", 1)
    assert [site.show("ecc", "%x")] == action["exclude"] != [site.show("ecc", "%N")]


@pytest.mark.parametrize(("name", "cause"), [("oom", "gpu_oom"), ("bug", "user_code")])
def test_a_fault_of_the_job_is_never_restarted(site, name, cause):
    site.wait_for_cause(site.ended(name), cause)
    assert [action["state"] for action in site.actions(name, 1)] == ["refused"]
    assert (site.show(name, "%T"), site.show(name, "RestartCnt")) == ("FAILED", "0")


def test_a_job_that_cannot_be_requeued_is_refused_with_the_reason(site):
    (action,) = site.actions("no-requeue", 1)
    assert action["state"] == "refused" and "requeue" in action["reason"]
    assert site.show("no-requeue", "%T") == "RUNNING"


def test_a_job_that_starts_from_step_0_is_not_restarted_again(site):
    first, second = site.actions("no-checkpoint", 2)
    assert (first["state"], second["state"], site.show("no-checkpoint", "RestartCnt")) == ("done", "refused", "1")
    assert "checkpoint" in second["reason"]


def test_a_run_that_claims_anothers_job_does_not_get_it_restarted(site):
    (action,) = site.actions("impostor", 1)
    assert action["state"] == "refused" and "eve" in action["reason"]
    assert site.show("by-hand", "RestartCnt") == "0"


def test_a_job_that_holds_gpus_and_never_reports_is_listed(site):
    wait_for(lambda: [job["name"] for job in site.server.get("schedulers")["unreported"]] == ["silent"], 200)
    (watcher,) = site.server.get("schedulers")["watchers"]
    assert (watcher["cluster"], watcher["status"], watcher["recover"]) == ("test", "watching", True)


def test_while_squeue_fails_no_job_has_ended(site):
    site.run("scancel")
    (site.folder / "outage").touch()
    try:
        wait_for(lambda: "Socket timed out" in site.server.get("schedulers")["watchers"][0]["error"], 200)
        run = site.run("scancel")
        assert (run["state"], run["job"]["ending"]) == ("running", None)
    finally:
        (site.folder / "outage").unlink()


def test_scancel_pages_nobody(site):
    site.run("scancel")
    site.slurm.command("scancel", site.ids["scancel"])
    run = site.ended("scancel")
    site.wait_for_cause(run, "cancelled")
    assert (run["state"], run["job"]["ending"]["how"]) == ("terminated", "cancelled")
    assert (site.server.alerts(run["id"]), site.actions("scancel")) == ([], [])


def test_a_watcher_that_is_killed_at_each_command_restarts_the_job_once_and_never_holds_it(site):
    run, node = site.run("by-hand"), site.show("by-hand", "%N")
    kills = ["before", "after"] * 3  # the requeue, the exclusion and the start time
    (site.folder / "kills").write_text("\n".join([*kills, ""]))
    site.server.post(f"runs/{run['id']}/restart", {"exclude": [node]})
    for _ in kills:
        site.watcher.wait(200)
        assert site.show("by-hand", "PriorityLong") != "0"
        site.start_watcher()
    (action,) = site.actions("by-hand", 1)
    assert (action["state"], site.show("by-hand", "%x")) == ("done", node)
    site.run("by-hand", lambda run: run["attempts"] == 2)
    assert site.show("by-hand", "RestartCnt") == "1" and site.show("by-hand", "%N") != node


def test_a_person_cancels_from_the_api(site):
    site.server.post(f"runs/{site.run('no-requeue', bool)['id']}/cancel")
    assert site.ended("no-requeue")["job"]["ending"]["how"] == "cancelled"


def test_a_time_limit_is_told_apart(site):
    run = site.ended("time-limit")
    site.wait_for_cause(run, "time_limit")
    assert (run["state"], run["job"]["ending"]["how"], site.actions("time-limit")) == ("terminated", "time_limit", [])


def test_a_node_failure_is_told_apart_and_the_job_is_shown_as_queued(site):
    site.run("node-failure")
    site.slurm.take_down("n3")
    run = site.ended("node-failure")
    assert (run["job"]["state"], run["job"]["ending"]["how"]) == ("queued", "node_failure")
    assert site.wait_for_cause(run, "node_failure")["hosts"] == ["n3"]
    hosts = {host["name"]: host["drain"] for host in site.server.get("hosts")["results"]}
    assert (hosts["n3"]["state"], hosts["n3"]["reason"]) == ("down", "Not responding")
    assert site.show("node-failure", "RestartCnt") == "1"  # by Slurm, and by nobody else
