"""A real job hangs under a real server, which is killed amid the action. The test itself plays the watcher."""

import time

import pytest

from tests.client.conftest import jobs  # noqa: F401
from tests.support.feishu import Feishu
from tests.support.services import kill_tree, wait_for

SOURCE = """
    import os, time, trainbeat
    first = int(os.environ["FIRST_STEP"])
    run = trainbeat.init("llama", rules={"recover": True, "stall": {"after": "4s"}})
    for step in range(first, first + 20):
        run.log({"loss": 1 / step}, step=step)
        time.sleep(0.01)
    if first == 1:
        time.sleep(600)
"""


@pytest.mark.once
def test_a_server_that_is_killed_amid_a_restart_hands_out_the_same_action(new_server, jobs):  # noqa: F811
    with Feishu() as feishu:
        bot = feishu.bot()
        server = new_server(**bot.env).start()
        record = {"id": "77", "state": "running", "nodes": ["n5"], "started": time.time(), "restarts": 0}
        env = server.client_env | {"SLURM_JOB_ID": "77", "SLURMD_NODENAME": "n5", "TRAINBEAT_PING_INTERVAL": "1"}

        def poll(*results):
            watcher = {"scheduler": "slurm", "watcher": "w", "recover": True, "operator": True, "interval": 120}
            report = {"sent": time.time(), "polled": time.time(), "jobs": [record], "results": results}
            return server.post("watcher", watcher | report)["actions"]

        poll()
        hung = jobs.python(SOURCE, env=env | {"FIRST_STEP": "1"})
        [action] = wait_for(poll, 240)
        assert (action["job"], action["exclude"]) == ("77", ["n5"])
        kill_tree(server.process)
        server.start()
        assert [again["id"] for again in poll()] == [action["id"]]

        hung.terminate()
        hung.wait()
        record |= {"nodes": ["n6"], "started": time.time(), "restarts": 1}
        assert not poll({"id": action["id"], "state": "done"})
        jobs.run(SOURCE, env=env | {"FIRST_STEP": "11", "SLURMD_NODENAME": "n6", "SLURM_RESTART_COUNT": "1"})
        wait_for(lambda: "llama came back" in bot.titles, 240)
        assert "Hung on n5, restarted without n5 from step 11" in bot.messages[-1].text
        assert [one["state"] for one in server.get("actions")["results"]] == ["done"]
