"""What an agent reports, and the state and the history that follow."""

import pytest

from diagnosis.hosts import kernel_lines, states
from diagnosis.hosts.models import HostEvent
from heartbeat import pulse
from server import stored_times
from tests.support.reports import gpu, port, xid

pytestmark = pytest.mark.once
FELL = xid(79, more="pid=4242, name=python, GPU has fallen off the bus.")


@pytest.mark.parametrize(
    "line",
    [
        *map(xid, (13, 31, 43, 45, 63, 94, 154, 999)),
        xid(145, more="RLW_REMAP Nonfatal XC0 i0 Link 00 (0x00000004 0x00000001)"),
        "Out of memory: Killed process 4242 (python) total-vm:1kB",
        "mce: [Hardware Error]: Machine check events logged",
    ],
)
def test_a_line_that_is_no_hard_evidence_is_recorded_and_pages_nobody(fleet, bot, line):
    fleet.log(line)
    fleet.wait(2)
    host = fleet.host()
    assert (host["state"], host["faults"], [event["text"] for event in host["events"]]) == ("healthy", [], [line])
    assert not bot.messages and not fleet.alerts()


def test_a_fatal_xid_and_fifty_more_are_one_fault_and_one_card(fleet, bot):
    fleet.report()
    fleet.log(FELL)
    for _ in range(10):
        fleet.wait(1)
        fleet.log(*(xid(number, index) for index, number in enumerate((74, 45, 154, 119, 48))))
    fleet.wait(30)
    host = fleet.host()
    [fault], [card], [alert] = host["faults"], bot.messages, fleet.alerts(host="n0")
    assert (host["state"], fault["xid"], fault["gpus"], fault["evidence"]) == ("faulty", 79, [3], FELL)
    assert [one["state"] for one in host["gpus"]] == [*["free"] * 3, "faulty", *["free"] * 4]
    assert host["free_gpus"] == 0
    assert card.title == "n0 became faulty" and "Xid 79 on GPU 3 (0000:1d:00, GPU-00000003-b600)" in card.text
    assert (alert["rule"], alert["run_id"], alert["host"]) == ("host_fault", None, "n0")


def test_another_gpu_that_breaks_later_gets_a_follow_up(fleet, bot):
    fleet.log(FELL)
    fleet.wait(1)
    fleet.skip(600)
    fleet.log(xid(79), xid(48, 5))
    fleet.wait(2)
    assert bot.titles == ["n0 became faulty", "Update: n0 became faulty"]
    assert "Xid 48 on GPU 5" in bot.messages[1].text and fleet.host()["faults"][0]["gpus"] == [3, 5]


@pytest.mark.parametrize("log, dated", [("boot-1", True), ("boot-1", False), ("other", True), ("other", False)])
def test_a_cleared_host_stays_cleared_when_its_agent_sends_the_old_line_again(fleet, bot, log, dated):
    [line] = fleet.log(FELL)
    fleet.wait(10)
    host = fleet.clear()
    assert (host["state"], host["faults"][0]["note"]) == ("suspect", "Reseated")
    fleet.wait(10)
    again = line | {"backlog": True, "time": line["time"] if dated else None}
    fleet.report(kernel={"log": log, "lines": [again]})
    fleet.wait(10)
    assert fleet.host()["state"] == "suspect" and bot.titles == ["n0 became faulty", "n0 recovered"]

    fleet.log(FELL)
    assert fleet.host()["state"] == "faulty" and len(fleet.host()["faults"]) == 2


def test_a_spooled_report_from_before_the_repair_faults_nothing_whatever_the_agents_clock_says(fleet):
    fleet.report()
    fleet.skip(100)
    fleet.clear()
    made = fleet.world.now + 86_400
    lines = [{"seq": 1, "time": made, "text": FELL}]
    fleet.report(time=made, sent=made + 50, gpus=[gpu(0)], kernel={"log": "boot-1", "lines": lines})
    assert fleet.host()["state"] == "healthy"


def test_a_new_agent_does_not_fault_a_working_gpu_for_last_months_line(fleet):
    for host, age in (("n0", 30 * 86_400), ("n1", 600)):
        lines = [{"seq": 1, "time": fleet.world.now - age, "text": xid(119), "backlog": True}]
        fleet.report(host, kernel={"log": "boot-1", "lines": lines})
    assert [fleet.host(name)["state"] for name in ("n0", "n1")] == ["healthy", "faulty"]


def test_a_report_that_comes_twice_counts_once(fleet):
    lines = fleet.log(xid(13))
    fleet.report(kernel={"log": "boot-1", "lines": lines})
    assert len(fleet.host()["events"]) == 1


@pytest.mark.twice
def test_a_flood_of_lines_is_bounded(fleet, monkeypatch):
    monkeypatch.setattr(kernel_lines, "MAX_LINES", 25)
    fleet.log(*[xid(13)] * 1000)
    assert HostEvent.objects.count() == 10
    fleet.log(*(xid(number) for number in range(200, 300)))
    assert HostEvent.objects.count() == 25


def test_a_missing_gpu_is_named_although_the_others_are_numbered_anew(fleet):
    fleet.report()
    seven = [gpu(old) | {"index": new} for new, old in enumerate((0, 1, 2, 4, 5, 6, 7))]
    fleet.report(gpus=seven, boot="boot-2")
    host = fleet.host()
    assert host["state"] == "faulty"
    assert host["reason"] == "GPU 3 (0000:1d:00, GPU-00000003-b600) is missing: 7 of 8 GPUs are left."
    assert [one["uuid"] for one in host["gpus"] if one["state"] == "faulty"] == ["GPU-00000003-b600"]

    fleet.clear(note="It runs with seven")
    fleet.report(gpus=seven)
    assert fleet.host()["state"] == "suspect" and len(fleet.host()["gpus"]) == 7


def test_a_replaced_gpu_is_not_missing(fleet):
    fleet.report()
    fleet.report(gpus=[gpu(index, uuid=f"GPU-new-{index}") for index in range(8)])
    assert fleet.host()["state"] == "healthy"


@pytest.mark.parametrize("flag", ["lost", "remap_failed"])
def test_a_reading_that_stands_does_not_fault_a_cleared_host_again(fleet, flag):
    gpus = [gpu(index, **{flag: index == 2}) for index in range(8)]
    fleet.report(gpus=gpus)
    fleet.report(gpus=[{"index": index} for index in range(8)], hung=[{"what": "users", "seconds": 99}])
    assert fleet.host()["state"] == "faulty" and fleet.host()["reason"].startswith("GPU 2 ")
    fleet.clear()
    fleet.report(gpus=None)
    fleet.report(gpus=gpus)
    assert fleet.host()["state"] == "suspect"


def test_only_a_port_that_was_up_is_a_fault_and_that_ends_when_it_is_back(fleet, bot):
    fleet.report(ports=[port(0), port(1, up=False)])
    fleet.report(ports=[port(0, up=False), port(1, up=False)], uptime=40)
    assert fleet.host()["state"] == "healthy"
    fleet.report(ports=[port(0, up=False), port(1, up=False)])
    fleet.wait(10)
    fleet.report(ports=None)
    assert (fleet.host()["state"], fleet.host()["reason"]) == ("faulty", "The InfiniBand port mlx5_0:1 has gone down.")
    for up in (True, False, True, True):  # it flaps
        fleet.world.now += 200
        fleet.report(ports=[port(0, up=up), port(1, up=False)])
        assert fleet.host()["state"] == "faulty" and len(fleet.host()["faults"]) == 1
    fleet.world.now += 100
    fleet.report(ports=[port(0), port(1, up=False)])
    fleet.wait(2)
    assert fleet.host()["state"] == "suspect" and bot.titles == ["n0 became faulty", "n0 recovered"]


def test_a_gpu_that_comes_back_after_a_fatal_xid_still_needs_a_person(fleet):
    fleet.report()
    fleet.log(FELL, gpus=[gpu(index) for index in range(8) if index != 3])
    fleet.report(boot="boot-2")
    assert fleet.host()["state"] == "faulty"


def test_a_hung_driver_is_a_fault_after_a_minute_and_a_hung_file_system_never(fleet):
    fleet.report()
    fleet.report(hung=[{"what": "disk", "name": "/lustre", "seconds": 900}])
    assert (fleet.host()["state"], fleet.host()["reason"]) == ("suspect", "The file system /lustre has hung.")
    fleet.report()
    assert fleet.host()["state"] == "healthy"
    for seconds, state in ((15, "suspect"), (75, "faulty")):
        fleet.report(gpus=None, hung=[{"what": "driver", "seconds": seconds}])
        assert fleet.host()["state"] == state
    assert [one["state"] for one in fleet.host()["gpus"]] == ["unknown"] * 8


def test_a_repaired_host_is_suspect_for_a_week_or_until_a_person_vouches_for_it(fleet):
    for name in ("n0", "n1"):
        fleet.log(FELL, host=name)
        fleet.clear(name)
    assert fleet.clear("n1")["state"] == "healthy"
    for seconds, state in ((states.SUSPECT_SECONDS - 10, "suspect"), (20, "healthy")):
        fleet.world.now += seconds
        fleet.report()
        fleet.wait(1)
        assert fleet.host()["state"] == state


def test_an_agent_is_silent_only_for_the_time_in_which_the_server_listened(fleet, bot):
    fleet.report()
    fleet.world.now += 1000
    for seconds, state in ((100, "healthy"), (40, "silent")):
        for _ in range(seconds // 10):
            fleet.world.now += 10
            pulse.record(pulse.INGEST, fleet.world.now)
        fleet.wait(1)
        assert fleet.host()["state"] == state
        fleet.world.now -= 1
    assert fleet.host()["free_gpus"] == 0 and not bot.messages
    fleet.report()
    assert fleet.host()["state"] == "healthy"


@pytest.mark.parametrize("seconds", [-3600, 3600])
def test_hosts_follow_a_step_of_the_clock(fleet, seconds):
    fleet.log(FELL)
    fleet.clear()
    fleet.world.now += seconds
    stored_times.move(stored_times.Step(seconds, fleet.world.now, fleet.world.now))
    fleet.wait(2)
    assert fleet.host()["state"] == "suspect"
    fleet.log(FELL)
    assert fleet.host()["state"] == "faulty"


def test_the_most_suspect_are_those_in_service_with_the_latest_trouble():
    histories = {"old": (1, None), "new": (9, None), "never": (None, None), "out": (10, states.Text("Broken"))}
    judged = {states.judge(states.History(fault, repaired=at), 2e6): name for name, (at, fault) in histories.items()}
    assert [judged[one] for one in states.most_suspect(judged)] == ["new", "old"]


@pytest.mark.parametrize("age, state", [(30, "suspect"), (5, "faulty")])
def test_what_a_file_gained_while_its_agent_was_stopped_counts_only_if_written_since_the_repair(fleet, age, state):
    fleet.log(FELL)
    fleet.skip(60)
    fleet.clear()
    fleet.skip(10)
    line = {"seq": 99, "text": xid(119), "backlog": True, "before": fleet.world.now - age}
    fleet.report(kernel={"log": "boot-1", "lines": [line]})
    assert fleet.host()["state"] == state


@pytest.mark.parametrize("device, state", [("loop3", "healthy"), ("loop12", "healthy"), ("nvme0n1p2", "faulty")])
def test_a_jobs_damaged_disk_image_is_not_the_hosts_disk(fleet, device, state):
    fleet.log(f"EXT4-fs ({device}): Remounting filesystem read-only")
    assert fleet.host()["state"] == state
