"""Real jobs that break, against a real server: the card and the stored alert name the culprit and its real cause."""
# ruff: noqa: F811

import re
import signal
import sys
from contextlib import ExitStack
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.client.conftest import clean_client, jobs  # noqa: F401
from tests.client.recorder import eventually
from tests.client.test_real_jobs import LOOPBACK, RENDEZVOUS
from tests.conftest import _new_server
from tests.support.feishu import Feishu

pytestmark = [pytest.mark.once, pytest.mark.processes]

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", "--local-addr", "127.0.0.1")
WRAPPER = (sys.executable, "-m", "trainbeat", "run")
JOB = """
    import ctypes, datetime, os, time, torch, torch.distributed as dist

    def load_batch(step):
        if step == 20 and dist.get_rank() == 2:
            {fault}

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds={timeout}))
    run = {init}
    dist.barrier()
    try:
        for step in range(1000):
            load_batch(step)
            dist.all_reduce(torch.ones(1), group=group)
            run.log({{"loss": 1.0}}, step=step) if run else print(f"step={{step}} loss=1.0")
            time.sleep(0.01)
    finally:
        {cleanup}
"""
DESTROY = "dist.destroy_process_group()"
RAISE = 'raise ValueError("bad batch")'


@pytest.fixture(scope="module")
def service(request, tmp_path_factory):
    with ExitStack() as cleanup:
        bot = cleanup.enter_context(Feishu()).bot()
        server = _new_server(request, cleanup, tmp_path_factory.mktemp("server"), "embedded", bot.env).start()
        server.bot = bot
        yield server


@pytest.fixture
def start(service, jobs, request):
    """Each job has a cluster of its own, so that no card waits for another's."""

    def start(*command):
        env = {"TRAINBEAT_RUN": start.name, "CLUSTER_NAME": start.name, "TRAINBEAT_PING_INTERVAL": "0.5"}
        return jobs.start(*command, env=service.client_env | LOOPBACK | env)

    start.name = re.sub(r"\W", "-", request.node.name)[-60:]
    return start


@pytest.fixture
def train(start, jobs):
    pytest.importorskip("torch")

    def train(fault, wrapper=(), rules=None, cleanup="pass", timeout=600):
        init = "None" if wrapper else f"__import__('trainbeat').init(rules={rules})"
        script = jobs.script(JOB.format(fault=fault, init=init, cleanup=cleanup, timeout=timeout), "train.py")
        return start(*wrapper, *TORCHRUN, *RENDEZVOUS, script)

    return train


@pytest.fixture
def told(service, start):
    def told(rule, cause, words):
        """Waits until the last card and the alert both blame rank 2 for this cause. Returns them."""

        def cards():
            return service.bot.about(start.name)

        def alert():
            run = service.find_run(start.name)
            return next((one for one in service.alerts(run["id"]) if one["rule"] == rule), {}) if run else {}

        def is_right():
            found = alert().get("diagnosis") or {}
            return (found.get("cause"), found.get("ranks")) == (cause, [2]) and cards() and words in cards()[-1].text

        try:
            eventually(is_right)
        finally:
            print(alert(), *(card.text for card in cards()), sep="\n\n")
        stored, card = alert(), cards()[-1]
        for text in (stored["summary"], card.text):
            assert re.search(r"[Rr]ank 2\b", text) and words in text
            assert "Connection closed" not in text and "Timed out" not in text
        assert len(cards()) <= 2 and "Next step" in card.text
        assert stored["diagnosis"]["cause"] == service.get(f"runs/{stored['run_id']}/diagnosis")["cause"]
        return stored, card

    return told


def test_raises_under_the_wrapper(train, told, jobs, service):
    assert jobs.wait(train(RAISE, wrapper=(*WRAPPER, "--"))).returncode
    alert, card = told("crash", "user_code", "ValueError: bad batch")
    query = dict(parse_qsl(urlsplit(card.buttons["Open log"]).query))
    assert "ValueError: bad batch" in service.get(f"runs/{alert['run_id']}/logs", **query)["results"][0]["text"]


def test_is_killed_under_inject(train, told, jobs, service):
    assert jobs.wait(train("os.kill(os.getpid(), 9)", wrapper=(*WRAPPER, "--inject", "--"))).returncode
    run_id = told("crash", "host_oom", "SIGKILL")[0]["run_id"]
    eventually(lambda: service.alerts(run_id)[0]["step"] == 19)


def test_raises_and_destroys_its_process_group(train, told, jobs):
    assert jobs.wait(train(RAISE, cleanup=DESTROY)).returncode
    assert "load_batch" in told("crash", "user_code", "ValueError: bad batch")[0]["detail"]


def test_raises_and_waits_for_ever_to_destroy_its_process_group(train, told, jobs):
    blocks = "type(group).shutdown = lambda _: time.sleep(600)"  # as NCCL's may
    assert jobs.wait(train(f"{blocks}; {RAISE}", cleanup=f"dist.get_rank() == 2 and {DESTROY}", timeout=3)).returncode
    told("crash", "user_code", "ValueError: bad batch")


def test_raises_with_the_client(train, told, jobs):
    assert jobs.wait(train(RAISE)).returncode
    assert "load_batch" in told("crash", "user_code", "ValueError: bad batch")[0]["detail"]


def test_hangs_until_the_collective_times_out(train, told, jobs):
    assert jobs.wait(train("time.sleep(600)", timeout=3)).returncode
    assert "train.py:5 in load_batch" in told("crash", "hang", "train.py:5")[0]["detail"]


def test_hangs_holding_the_gil(train, told):
    train("ctypes.PyDLL(None).sleep(600)", rules={"stall": {"after": 3}})
    alert, card = told("stall", "hang", "train.py:5")
    assert alert["step"] == 19 and "import" not in alert["detail"]


FIRST = """step=1 loss=3
step=2 loss=2
step=3 loss=1
slurmstepd: error: *** JOB 77 ON n1 CANCELLED AT 2026-12-23T04:26:40 DUE TO PREEMPTION ***
"""
SECOND = """loading the checkpoint of step 1, which takes a while, and makes this file longer than the first one was
step=2 loss=2.5
Traceback (most recent call last):
  File "train.py", line 9, in <module>
    save(model)
OSError: [Errno 28] No space left on device
srun: error: n1: task 0: Exited with exit code 1
"""


@pytest.mark.parametrize("mode", ["a", "w"])
def test_requeued_under_tail(service, start, jobs, mode):
    def lines():
        run = service.find_run(start.name)
        return [line["text"] for line in service.get(f"runs/{run['id']}/logs")["results"]] if run else []

    def causes():
        route = f"{service.url}/api/v1/runs/{service.find_run(start.name)['id']}/diagnosis"
        return [service.session.get(route, params={"attempt": number}).json().get("cause") for number in (1, 2)]

    log = jobs.folder / "slurm-77.out"
    log.touch()
    tail = start(sys.executable, "-m", "trainbeat", "tail", "--rules", '{"stall": {"after": 2}}', str(log))
    eventually(lambda: service.find_run(start.name))
    log.write_text(FIRST)
    eventually(lambda: len(lines()) == 4)
    with log.open(mode) as file:
        file.write(SECOND)
    eventually(lambda: causes() == ["preempted", "storage"])  # under `tail`, a crash shows as a stall
    tail.send_signal(signal.SIGINT)
    assert jobs.wait(tail).returncode == 0
    assert lines() == (FIRST + SECOND).splitlines()
