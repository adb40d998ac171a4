"""Real processes whose wall clock is moved by an offset in a file. The machine's own clock is never touched."""

import os
import time

import pytest

from tests.support.feishu import Feishu
from tests.support.services import kill_tree, wait_for

HOUR = 3600
END = {"msg_type": "end", "status": "finished"}
SITECUSTOMIZE = """
import datetime, pathlib, time
import celery.app.base, celery.worker.request

real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + int(offset.read_text())
time.time_ns = lambda: int(time.time() * 1e9)

class Datetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.fromtimestamp(time.time(), tz)

celery.app.base.Celery.now = lambda self: Datetime.now(self.timezone)
celery.worker.request.datetime = Datetime
"""


@pytest.mark.once
def test_hangs_are_paged_after_a_step_back_after_an_hour_ahead_and_across_a_restart(new_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    setting, error = tmp_path / "offset", 0

    def set_clock(seconds):
        nonlocal error
        error = seconds
        (tmp_path / "draft").write_text(f"{seconds:+d}\n")
        os.replace(tmp_path / "draft", setting)

    def ping(run, step, **rules):
        beat = {"msg_type": "ping", "step": step}
        server.post("heartbeats", {"run": run, "process": "p", "rules": rules, "heartbeats": [beat]})

    def work():
        ping("healthy", int(time.monotonic() * 10), stall={"after": 50}, max_duration={"after": 1800})

    def hang(run):
        began = time.monotonic()
        # The wait is shorter than the smallest step, so a card that the step delays fails the test.
        wait_for(lambda: work() or ping(run, 1, stall={"after": 3}) or bot.about(run), 45, f"the card of {run}")
        print(f"{run}: the card came after {time.monotonic() - began:.1f} s")
        server.post("heartbeats", {"run": run, "process": "p", "heartbeats": [END]})
        wait_for(lambda: server.answers("readyz"))

    set_clock(0)
    with Feishu(lambda: time.time() + error) as feishu:
        bot = feishu.bot()
        server = new_server(**bot.env, PYTHONPATH=str(tmp_path)).start()
        work()
        set_clock(-60)
        hang("after-a-step-back")

        set_clock(HOUR)
        work()
        wait_for(lambda: "stepped by +3660" in server.log)
        set_clock(0)
        hang("after-an-hour-ahead")

        kill_tree(server.process)
        set_clock(-HOUR)
        server.start()
        hang("after-a-restart")
    assert server.alerts(server.find_run("healthy")["id"]) == []
