"""Retries, broken channels, and the other kinds of channel."""

import json
import logging

import pytest
from django.db import connection

from alerts import incidents
from alerts.apply import apply
from alerts.models import Channel, Delivery, Event
from alerts.notify import health, notifier
from alerts.notify.channels import http, webhook
from alerts.notify.notifier import send_test
from server import health as server_health
from server import tasks
from tests.alerts.notify.conftest import WHSEC, run_migration, timeline
from tests.support.jobs import START
from tests.support.services import free_port

pytestmark = pytest.mark.once
RETRYABLE = [11232, 500, 503, 429, (429, {"code": 11232}), (400, {"code": 9499, "msg": "too many request"})]
NOT_FEISHU = [(200, "<html>Sign in</html>"), (200, [0]), (200, {"code": False})]


@pytest.mark.parametrize("answer", RETRYABLE + NOT_FEISHU)
def test_a_retryable_error_is_retried(world, bot, answer):
    bot.fail(answer, times=3)
    alert = world.alert()
    world.wait(20)
    assert [message.kind for message in bot.messages] == ["interactive"] and len(bot.refused) == 3
    assert timeline(alert) == ["opened", "failed", "sent"] and health.broken_channels() == []


def test_retries_back_off_and_are_signed_afresh(world, bot):
    bot.fail(500)
    world.alert()
    world.wait(60)
    gaps = [later - earlier for earlier, later in zip(bot.times, bot.times[1:], strict=False)]
    assert gaps[0] <= 2 and 8 <= gaps[3] <= 17
    assert health.outbox_depth(world.now) == (1, 60)
    world.now += 2 * 3600
    bot.mend()
    world.deliver()
    assert len(bot.messages) == 1 and health.outbox_depth(world.now) == (0, 0)


@pytest.mark.parametrize("answer", [19001, 19007, 19021, 19022, 19024, 404])
def test_a_permanent_error_breaks_the_channel_until_a_test_gets_through(world, bot, answer):
    bot.fail(answer)
    world.alert()
    world.wait(600)
    [channel] = health.broken_channels()
    assert bot.refused == [answer] and str(answer) in channel.last_error
    bot.mend()
    assert send_test(channel, world.now).ok
    world.deliver()
    assert bot.titles == ["Trainbeat test", "llama went silent"] and health.broken_channels() == []


def test_correcting_a_channel_sends_what_failed(world):
    bot = world.channel("oncall", secret="wrong")
    world.alert()
    world.wait(60)
    apply({"channels": {"oncall": {"url": bot.url, "secret": bot.secret}}})
    world.deliver()
    assert bot.titles == ["llama went silent"]


@pytest.mark.parametrize("way", ["form", "api", "apply"])
@pytest.mark.twice
def test_an_edit_keeps_a_lease_that_was_taken_after_the_channel_was_read(world, api, admin_client, monkeypatch, way):
    settings = {"url": "https://open.feishu.cn/open-apis/bot/v2/hook/x", "language": "zh"}
    channel = Channel.objects.create(name="oncall", url=settings["url"], declared=way == "apply")
    monkeypatch.setattr(Channel, "clean", lambda _: Channel.objects.update(lease="a worker's", leased_until=START + 9))
    if way == "form":
        admin_client.post(f"/settings/channels/{channel.pk}", settings | {"name": "oncall"})
    elif way == "api":
        api.patch(f"/api/v1/channels/{channel.pk}", settings)
    else:
        apply({"channels": {"oncall": settings}})
    assert Channel.objects.values_list("language", "lease", "leased_until").get() == ("zh", "a worker's", START + 9)


@pytest.mark.parametrize(("answer", "within"), [(19021, 1), (500, 95)])
def test_a_broken_channel_is_reported_once_through_another_which_takes_its_alerts(world, bot, answer, within):
    oncall = world.channel("oncall")
    world.route(oncall)
    oncall.fail(answer)
    world.alert()
    world.wait(within)
    assert bot.titles == ["llama went silent", "The channel oncall is broken"]
    world.alert("next")
    world.wait(300)
    assert bot.titles[2:] == ["next went silent"]


def test_an_alert_that_reached_someone_is_not_handed_over(world, bot):
    oncall, team = world.channel("oncall"), world.channel("team")
    world.route(oncall, team)
    oncall.fail(19007)
    world.alert()
    world.wait(60)
    assert (team.titles, bot.titles) == (["llama went silent"], ["The channel oncall is broken"])


def test_a_leased_channel_is_left_alone_until_the_lease_lapses(world, bot):
    world.alert()
    Channel.objects.update(lease="a dead worker's", leased_until=START + notifier.LEASE_SECONDS)
    notifier.serve(Channel.objects.get().pk, world.clock)
    world.wait(60)
    assert [message.at - START for message in bot.messages] == [notifier.LEASE_SECONDS]


def test_a_send_holds_no_transaction(world, bot, monkeypatch):
    depths, post = [], http.post
    monkeypatch.setattr(
        http, "post", lambda *given, **named: depths.append(len(connection.atomic_blocks)) or post(*given, **named)
    )
    world.alert()
    world.deliver()
    assert depths == [len(connection.atomic_blocks)]  # the test's own


@pytest.mark.twice
def test_an_idle_pass_is_one_query_that_does_not_read_the_history(world, bot, django_assert_num_queries):
    alert = world.alert()
    world.deliver()
    old = {"channel": Channel.objects.get(), "alert": alert, "kind": "alert", "state": "sent", "sent": 1}
    Delivery.objects.bulk_create(Delivery(**old) for _ in range(3000))
    with django_assert_num_queries(1) as queries:
        assert notifier.due_channels(world.now) == []
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("ANALYZE alerts_delivery")  # autovacuum may have seen the table empty
        cursor.execute(f"{connection.ops.explain_query_prefix()} {queries[0]['sql']}")
        assert "delivery_due" in str(cursor.fetchall())


@pytest.mark.twice
def test_no_url_or_secret_is_logged_or_stored_with_an_error(world, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(http, "REPLY_SECONDS", 0.2)
    closed = f"127.0.0.1:{free_port()}/TOKEN"
    hanging = world.channel("hanging")
    hanging.hang()
    others = [
        world.channel("feishu", url=f"http://{closed}", secret="SECRET"),
        world.channel("webhook", kind="webhook", url=f"http://{closed}", secret=WHSEC),
        world.channel("apprise", kind="apprise", url=f"json://user:SECRET@{closed}"),
    ]
    world.route(hanging, *others)
    world.alert()
    world.deliver()
    assert Channel.objects.filter(failures=1).count() == 4
    said = f"{caplog.text} {list(Event.objects.values())} {list(Delivery.objects.values())}"
    assert "did not answer in time" in said and "Could not connect" in said
    assert not any(secret in said for secret in ("TOKEN", "SECRET", WHSEC, hanging.token))


def test_a_fault_of_our_own_is_retried_and_shown(world, bot, monkeypatch, caplog):
    def fail(url, body, wait):
        raise RuntimeError(url)

    world.alert()
    with monkeypatch.context() as patch:
        patch.setattr(http, "post", fail)
        world.wait(100)
    assert "RuntimeError" in health.broken_channels()[0].last_error and bot.token not in caplog.text
    world.wait(31)
    assert bot.titles == ["llama went silent"]


@pytest.mark.parametrize(("kind", "scheme"), [("feishu", "http"), ("webhook", "http"), ("apprise", "json")])
def test_no_redirect_is_followed(world, receiver, kind, scheme):
    elsewhere = world.feishu.bot()
    receiver.answers = [(307, "", ("Location", elsewhere.url))]
    moved = world.channel("moved", kind=kind, url=receiver.url.replace("http", scheme), secret=WHSEC)
    assert not send_test(moved.channel, world.now).ok
    assert len(receiver.requests) == 1 and elsewhere.times == []


def test_the_webhook_signature_matches_a_known_vector():
    assert webhook.sign(WHSEC, "msg_1", 1700000000, b'{"a":1}') == "v1,WUgAXU8H0NQ1/7M+TtMwKma2b74a3/TCgekiM3YUdN8="


def test_a_webhook_gets_each_change_once_in_order_with_an_id_that_survives_retries(world, pager):
    pager.answers = [(503, "", ("Retry-After", "20"))]
    alerts = [world.alert(world.run(name, job_id="4711"), "crash") for name in ("a", "b")]
    world.resolve(alerts[0], "restarted")
    world.wait(86_400)
    events = [json.loads(body) for _, body in pager.requests]
    told = [(event["type"], event["data"]["run"]["name"]) for event in events]
    assert sorted(told[1:3]) == [("alert.opened", "a"), ("alert.opened", "b")] and told[3:] == [("alert.resolved", "a")]
    assert (events[0]["data"]["run"]["job_id"], events[0]["data"]["alert"]["cause"]) == ("4711", "failed")
    ids = [headers["webhook-id"] for headers, _ in pager.requests]
    assert ids[0] == ids[1] and len(set(ids)) == 3
    assert int(pager.requests[1][0]["webhook-timestamp"]) == START + 20
    for headers, body in pager.requests:
        signature = webhook.sign(WHSEC, headers["webhook-id"], int(headers["webhook-timestamp"]), body)
        assert headers["webhook-signature"] == signature


def test_a_chat_channel_that_becomes_a_webhook_is_not_broken_by_its_reminders(world, receiver):
    world.channel("oncall")
    world.alert()
    world.deliver()
    apply({"channels": {"oncall": {"kind": "webhook", "url": receiver.url, "secret": WHSEC}}})
    world.wait(2000)
    assert health.broken_channels() == [] and receiver.requests == []


def test_a_webhook_that_is_gone_is_not_retried(world, pager):
    pager.answers = [(410, "")]
    world.alert()
    world.wait(600)
    assert len(pager.requests) == 1 and health.broken_channels() == [pager.channel]


def test_a_mended_webhook_hears_the_end_of_what_it_missed(world, pager):
    pager.answers = [(410, "")]
    alert = world.alert(type="crash")
    world.wait(10)
    world.resolve(alert, "restarted")
    world.wait(10)
    assert send_test(Channel.objects.get(), world.now).ok
    world.wait(60)
    assert [json.loads(body)["type"] for _, body in pager.requests[2:]] == ["alert.opened", "alert.resolved"]


def test_apprise_gets_text_that_can_mention_nobody(world, receiver):
    world.channel("slack", kind="apprise", url=receiver.url.replace("http", "json"))
    alert = world.alert("<!channel> @all", detail="see https://example.com")
    world.deliver()
    sent = json.loads(receiver.requests[0][1])
    assert (sent["title"], sent["type"]) == ("＜!channel＞ ＠all went silent", "failure")
    assert f"Open run: {alert.url}" in sent["message"] and "https://example.com" not in sent["message"]


def test_the_dead_man_url_is_pinged_only_while_all_is_well(world, bot, receiver, settings, monkeypatch):
    settings.DEADMAN_URL = receiver.url
    tasks.ping_deadman(world.now)  # no worker has ever run
    assert receiver.requests == []
    monkeypatch.setattr(server_health, "problems", lambda now: {})
    tasks.ping_deadman(world.now)
    assert len(receiver.requests) == 1
    bot.fail(19007)
    world.alert()
    world.deliver()
    assert not health.ping_deadman() and len(receiver.requests) == 1


@pytest.mark.twice
def test_the_migration_queues_unsent_alerts_that_still_need_someone(world):
    _, acknowledged, resolved = (world.alert(name) for name in ("waiting", "acknowledged", "resolved"))
    world.alert("quiet", severity="info")
    incidents.acknowledge(acknowledged, "olga", world.now)
    world.resolve(resolved)
    Delivery.objects.all().delete()  # the release left only a line on the timeline
    run_migration("0005_queue_unsent_alerts", "queue_unsent")
    assert list(Delivery.objects.values_list("alert__run__name", "channel")) == [("waiting", None)]
    bot = world.channel("oncall")
    world.wait(60)
    assert bot.titles == ["waiting went silent"]
