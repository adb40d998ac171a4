"""Routing, grouping, reminders, escalation, silences and notices."""

import pytest

from alerts import incidents
from alerts.notify import notifier, silences
from heartbeat import lifecycle
from heartbeat.translation import Text
from tests.alerts.notify.conftest import OPERATOR, timeline
from tests.support.jobs import START, send

pytestmark = pytest.mark.once


def times(bot):
    return [message.at - START for message in bot.messages]


def test_the_first_route_that_matches_wins_unless_it_keeps_going(world, bot):
    audit, oncall, team = world.channel("audit"), world.channel("oncall"), world.channel("team")
    world.route(audit, oncall, match={"run": "big"}, keep_going=True, mention=["ou_a"])
    world.route(oncall, match={"min_world_size": 64}, mention=["ou_b"])
    world.route(team, match={"labels": {"team": "nlp"}})
    world.alert(world.run("big", world_size=64, labels={"team": "nlp"}))
    world.alert(world.run("small", labels={"team": "nlp"}))
    world.alert("stray")
    world.deliver()
    assert audit.titles == oncall.titles == ["big went silent"]
    assert oncall.messages[0].markup == "<at id=ou_a></at> <at id=ou_b></at>"
    assert (team.titles, bot.titles) == (["small went silent"], ["stray went silent"])


def test_with_no_channel_the_timeline_says_so_and_a_first_channel_needs_no_route(world):
    assert timeline(world.alert("early")) == ["opened", "unsent"]
    first, second = world.channel("first"), world.channel("second")
    world.alert()
    world.deliver()
    assert (first.titles, second.titles) == (["2 runs on a100 went silent together"], [])


def test_info_notifies_nobody(world, bot):
    world.resolve(world.alert(severity="info"))
    world.wait(60)
    assert bot.messages == []


def test_a_first_critical_alert_waits_for_no_warning_and_no_other_cluster(world, bot):
    for run, type in [("a", "spike"), (world.run("b", "h800"), "nan"), ("c", "nan"), ("d", "crash"), ("e", "nan")]:
        world.alert(run, type)
        world.deliver()
    world.wait(60)
    assert times(bot) == [0, 0, 0, 5]
    assert bot.titles[3] == "2 alerts on a100" and "1 crashed, 1 hit NaN" in bot.messages[3].text


@pytest.mark.parametrize("seconds", [20, 120])
@pytest.mark.once
def test_200_stalls_and_their_recoveries_are_at_most_5_messages_each(world, bot, seconds):
    alerts = []
    for number in range(200):
        alerts.append(world.alert(world.run(f"run-{number:03}", experiment="main")))
        if number % 4 == 0:
            world.wait(seconds / 50)
    world.wait(60)
    assert times(bot)[0] == 0 and len(bot.messages) <= 5
    assert all(len(bot.about(alert.run.name)) == 1 for alert in alerts)
    bot.messages.clear()
    for alert in alerts:
        world.resolve(alert)
        if alert.pk % 10 == 0:
            world.wait(1)
    world.wait(3600)
    assert len(bot.messages) <= 5 and {message.colour for message in bot.messages} == {"green"}
    assert all(len(bot.about(alert.run.name)) == 1 for alert in alerts)


@pytest.mark.once
def test_unrelated_alerts_and_their_recoveries_never_wait_long_even_after_a_flood(world, bot):
    for number in range(100):
        world.alert(f"flood-{number}")
        world.wait(0.5)
    world.wait(20)
    assert len(bot.about("flood-99")) == 1
    for number in range(20):
        alert = world.alert(world.run(f"lone-{number:02}", experiment="main"))
        world.wait(20 if number < 8 else 5)
        assert bot.titles[-1] == f"lone-{number:02} went silent"
        world.resolve(alert)
        world.wait(5)
        assert bot.titles[-1] == f"lone-{number:02} recovered"


@pytest.mark.once
def test_a_nan_does_not_wait_for_a_flood_of_stalls(world, bot):
    for number in range(80):
        world.alert(f"flood-{number}")
        world.wait(0.5)
    world.alert("other", "nan")
    world.deliver()
    assert bot.titles[-1] == "other hit NaN"


@pytest.mark.twice
def test_an_experiments_first_few_failures_wait_20_seconds_at_most(world, bot):
    for number in range(5):
        world.alert(world.run(f"lr-{number}", experiment="main"), "crash")
        world.wait(20 if number > 2 else 6)
        assert bot.titles[-1] == f"lr-{number} crashed"


def test_a_sweep_that_fails_run_by_run_becomes_a_digest_that_holds_up_no_large_run(world, bot):
    for number in range(20):
        world.alert(world.run(f"lr-{number:02}", experiment="lr-sweep"), "crash")
        world.wait(20)
        if number == 15:
            world.alert(world.run("big", experiment="lr-sweep", world_size=512), "crash")
            world.alert(world.run("stuck", experiment="lr-sweep"))
            world.deliver()
            assert bot.titles[-2:] == ["big crashed", "stuck went silent"]
    world.wait(590)
    assert bot.titles[:3] == ["lr-00 crashed", "lr-01 crashed", "lr-02 crashed"]
    assert len(bot.about("lr-")) == 7 and bot.titles[-1].startswith("Digest of lr-sweep: ")
    assert all(len(bot.about(f"lr-{number:02}")) == 1 for number in range(20))


def test_one_run_that_keeps_failing_is_no_sweep(world, bot):
    for _ in range(5):
        world.resolve(world.alert(world.run(experiment="main"), "crash"), "restarted")
        world.wait(60)
    assert times(bot) == [0, 60, 120, 180, 240]


@pytest.mark.once
def test_two_channels_on_one_bot_keep_to_its_limits_together(world, bot):
    twin = world.channel("twin", url=bot.url)
    world.route(twin, keep_going=True)
    for number in range(52):
        world.alert(world.run(cluster=f"cluster-{number}"))
    for _ in range(160):
        world.deliver()
        world.now += 0.4
    assert len(bot.messages) == 104 and bot.refused == []


def test_reminders_back_off_until_someone_acknowledges(world, bot):
    alert = world.alert()
    world.wait(4 * 3600)
    assert times(bot) == [0, 1800, 5400, 12_600] and bot.titles[1] == "Still firing: llama went silent"
    incidents.acknowledge(alert, "olga", world.now)
    world.wait(86_400)
    assert len(bot.messages) == 4


@pytest.fixture
def leads(world):
    """Hears of what on-call leaves for 10 minutes."""
    leads, world.oncall = world.channel("leads"), world.channel("oncall")
    world.route(world.oncall, escalate_to=leads.channel, escalate_after=600, remind_after=0)
    return leads


def test_only_an_unacknowledged_critical_alert_escalates_and_its_recovery_follows_it(world, leads):
    ignored, seen, brief = world.alert("ignored"), world.alert("seen"), world.alert("brief")
    world.alert("mild", "spike")
    world.wait(599)
    incidents.acknowledge(seen, "olga", world.now)
    world.resolve(brief)
    world.wait(3600)
    assert (leads.titles, times(leads)) == (["Not acknowledged: ignored went silent"], [600])
    world.resolve(ignored)
    world.deliver()
    assert leads.titles[1:] == world.oncall.titles[-1:] == ["ignored recovered"]


@pytest.mark.parametrize("minutes", [5, 20])
def test_escalation_counts_from_the_end_of_a_silence(world, leads, minutes):
    silences.create_silence(OPERATOR, START, ends=START + minutes * 60, match={"cluster": "*"})
    world.alert()
    world.wait(3600)
    assert (times(world.oncall), times(leads)) == ([minutes * 60], [minutes * 60 + 600])


def test_what_comes_and_goes_in_a_silence_is_never_sent(world, bot):
    silences.create_silence(OPERATOR, START, ends=START + 600, match={"cluster": "a100"})
    alerts = [world.alert(), world.alert(type="spike")]
    world.wait(60)
    for alert in alerts:
        world.resolve(alert)
    world.wait(3600)
    assert bot.messages == []


def test_a_silence_holds_from_its_start_until_it_is_ended(world, bot):
    silence = silences.create_silence(OPERATOR, START, starts=START + 100, ends=START + 9000, match={"rule": "stall"})
    world.alert("before")
    world.wait(200)
    world.alert("during")
    world.wait(100)
    silences.end_silence(silence, world.now)
    world.deliver()
    assert (bot.titles, times(bot)) == (["before went silent", "during went silent"], [0, 300])


def test_a_silence_by_host_covers_its_suspects_and_else_the_runs_on_it(world, bot):
    silences.create_silence(OPERATOR, START, ends=START + 600, match={"host": "n5"})
    for run in ("on-it", "blames-another"):
        send({"loss": 1}, run=run, host="n5")
    world.alert("blames-it", hosts=["n5"])
    world.alert("on-it")
    world.alert("blames-another", hosts=["n7"])
    world.wait(60)
    assert bot.titles == ["blames-another went silent"]


def test_a_spike_that_is_over_is_sent_once_and_a_stall_that_is_over_not_at_all(world, bot):
    world.resolve(world.alert(type="spike"))
    world.resolve(world.alert())
    world.wait(86_400)
    [card] = bot.messages
    assert card.title == "llama had a spike" and "Since then: recovered" in card.text


def test_an_alert_that_resolves_in_mid_send_still_gets_its_recovery(world, bot, monkeypatch):
    alert, attempt = world.alert(), notifier._send

    def resolve_meanwhile(*arguments):
        if alert.is_firing:
            world.resolve(alert)
        return attempt(*arguments)

    monkeypatch.setattr(notifier, "_send", resolve_meanwhile)
    world.wait(5)
    assert bot.titles == ["llama went silent", "llama recovered"]


def test_a_late_recovery_never_has_the_last_word_on_a_run_that_is_down_again(world, bot):
    alert = world.alert()
    world.wait(60)
    bot.fail(503)
    world.resolve(alert)
    world.wait(10)
    world.alert()
    bot.mend()
    world.wait(60)
    assert [message.colour for message in bot.messages] == ["red", "red"]


def test_a_run_that_stalls_again_too_briefly_to_be_told_still_gets_its_recovery(world, bot):
    alert = world.alert()
    world.wait(1)
    world.resolve(alert)
    again = world.alert()
    world.wait(2)
    world.resolve(again)
    world.wait(60)
    assert bot.titles == ["llama went silent", "llama recovered"]


def test_notices_are_opt_in_and_sent_once(world, bot):
    team = world.channel("team")
    send({"loss": 1}, run="old", now=START - 600, owner="li", rules={"stall": {"enabled": False}})
    world.wait(0, rules=True)
    world.route(team, match={"owner": "li", "severity": "critical"}, notices=["started", "finished"])
    send({"loss": 1}, run="old")
    send({"loss": 1}, run="history", owner="li", backfill=True)
    for heartbeat in ({"loss": 2}, {"loss": 1}, {"msg_type": "end", "status": "finished"}):
        send(heartbeat, now=world.now, owner="li")
        send(heartbeat, now=world.now, run="other")
        world.wait(10, rules=True)
    assert team.titles == ["llama started", "llama finished"] and bot.messages == []


@pytest.mark.twice
def test_a_stop_is_on_the_timeline(world, bot):
    alert = world.alert()
    lifecycle.request_stop(alert.attempt, Text("Stopped by olga"), world.now)
    assert list(alert.events.values_list("kind", "text"))[-1] == ("stop_requested", "Stopped by olga")


@pytest.mark.parametrize("differing", ["owner", "error"])
def test_unrelated_crashes_on_one_branch_are_no_sweep(world, bot, differing):
    errors = ["KeyError", "OSError", "ValueError", "TypeError", "IndexError", "ImportError", "MemoryError"]
    for number, error in enumerate(errors):
        owner, error = (f"person-{number}", "KeyError") if differing == "owner" else ("root", error)
        run = world.run(f"run-{number}", experiment="main", owner=owner)
        world.alert(run, "crash", summary=f"Rank 0 failed at step {number}: {error}: no")
        world.wait(30)
    assert times(bot) == [0, 30, 60, 90, 120, 150, 180]


def test_a_sweeps_errors_may_differ_in_their_numbers_and_paths(world, bot):
    for number in range(8):
        summary = f"Rank 0 failed at step {number}: OSError: {number} GiB wanted for /runs/{'abcdefgh'[number]}"
        world.alert(world.run(f"lr-{number}", experiment="main", owner="li"), "crash", summary=summary)
        world.wait(30)
    assert len(bot.messages) == 5


def test_a_route_by_host_hears_once_of_a_host_that_fails_later(world, bot):
    rack = world.channel("rack")
    world.route(rack, match={"host": "rack-*"})
    alert = world.alert(type="crash", hosts=["node-1"])
    for hosts in (["node-1", "rack-1"], ["node-1", "rack-1", "rack-2"]):
        world.wait(30)
        incidents.revise_alert(alert, world.now, hosts=hosts)
    world.wait(30)
    assert bot.titles == rack.titles == ["llama crashed"]


@pytest.mark.parametrize(("severity", "messages"), [("warning", 2), ("info", 1)])
def test_an_alert_whose_severity_is_lowered_does_not_escalate(world, severity, messages):
    oncall, leads = world.channel("oncall"), world.channel("leads")
    world.route(oncall, escalate_to=leads.channel)
    alert = world.alert()
    world.deliver()
    incidents.revise_alert(alert, world.now, severity=severity)
    world.wait(2000)
    assert len(oncall.messages) == messages and leads.messages == []
