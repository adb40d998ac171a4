"""Real web, worker and beat processes, some of which die."""

import signal

import pytest
import redis

from tests.support.feishu import Feishu
from tests.support.services import wait_for


@pytest.fixture
def feishu():
    with Feishu() as feishu:
        yield feishu


def start(server, workers=1, beats=1):
    server.set_up()
    server.fork("web", "--port", str(server.port))
    started = [server.fork("worker") for _ in range(workers)]
    for _ in range(beats):
        server.fork("beat")
    wait_for(lambda: server.answers("readyz"), 120)
    return started


def crash(server, run, cluster=None):
    body = {"run": run, "cluster": cluster or run, "msg_type": "end", "status": "failed", "message": "Error"}
    return server.post("heartbeats", body)["run_id"]


@pytest.mark.on_postgres
def test_an_alert_arrives_after_a_killed_worker_a_failing_feishu_and_a_lost_redis(new_server, feishu):
    bot = feishu.bot()
    server = new_server(**bot.env)
    [worker] = start(server)

    bot.hang()
    crash(server, "mid-send")
    wait_for(lambda: bot.waiting)
    worker.send_signal(signal.SIGKILL)
    worker.wait()
    bot.mend()
    server.fork("worker")
    wait_for(lambda: bot.about("mid-send"), 90)

    bot.fail(500)
    crash(server, "failing")
    wait_for(lambda: len(bot.refused) >= 2)
    if server.redis:
        redis.Redis.from_url(server.redis.url).flushall()
    bot.mend()
    wait_for(lambda: bot.about("failing"))

    if server.redis:
        server.redis.kill()
        crash(server, "no-redis")
        server.redis.start()
        wait_for(lambda: bot.about("no-redis"), 90)
    assert len(set(bot.titles)) == len(bot.titles)
    assert bot.token not in server.log and bot.secret not in server.log


@pytest.mark.on_postgres
def test_two_workers_and_two_beats_send_nothing_twice_and_wait_for_no_hanging_channel(new_server, feishu):
    bot, hanging = feishu.bot(), [feishu.bot(secret="") for _ in range(8)]
    server = new_server(**bot.env, TRAINBEAT_WEBHOOK_HOSTS="127.0.0.1")
    start(server, workers=2, beats=2)
    for number, slow in enumerate(hanging):
        slow.hang()
        server.post("channels", {"name": f"slow-{number}", "url": slow.url})
    server.post("routes", {"name": "slow", "match": {"run": "first"}, "channels": [f"slow-{n}" for n in range(8)]})
    first = crash(server, "first")
    wait_for(lambda: all(slow.waiting for slow in hanging))
    # More channels hang than there are delivery tasks, yet all were tried before any had timed out.
    [alert] = server.alerts(first)
    assert {delivery["tries"] for delivery in server.get(f"alerts/{alert['id']}")["deliveries"]} == {0}

    runs = [f"alone-{number:02}" for number in range(12)] + [f"among-{number:02}" for number in range(30)]
    for run in runs:
        crash(server, run, "a100" if run.startswith("among") else None)
    wait_for(lambda: all(bot.about(run) for run in runs), 120)
    crash(server, "last")
    wait_for(lambda: bot.about("last crashed"))
    assert all(len(bot.about(run)) == 1 for run in runs) and bot.refused == []


@pytest.mark.on_postgres
def test_on_call_acknowledges_from_a_phone_with_no_login(new_server, feishu, browser):
    bot = feishu.bot()
    server = new_server(**bot.env).start()
    run_id = crash(server, "<b>llama</b>-" + "x" * 80)
    [card] = wait_for(lambda: bot.messages)
    page, errors = browser.new_page(viewport={"width": 360, "height": 640}), []
    page.on("console", lambda message: errors.append(message.text))
    page.goto(card.buttons["Acknowledge"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and page.locator("li b").count() == 0
    page.get_by_label("Your name").fill("Li")
    page.get_by_role("button", name="Acknowledge").click()
    page.get_by_role("heading", name="Acknowledged").wait_for()
    assert server.alerts(run_id)[0]["acknowledged_by"].startswith("Li ") and errors == []
