"""The real journeys, in Chromium against real server processes. Any console error or outside request fails a test."""

import random
import re
import time
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.dashboard.conftest import HOSTILE
from tests.heartbeat.mlperf.logs import launch
from tests.support.feishu import Feishu
from tests.support.server import Server
from tests.support.services import wait_for

pytestmark = pytest.mark.once
TIMEOUT_MS = 90_000
NO_STALL_ALERTS = {"stall": {"after": "1d"}}
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Feishu() as feishu:
        bot = feishu.bot()
        with Server(tmp_path_factory.mktemp("site"), **bot.env) as server:
            server.bot = bot
            yield server.start()


@pytest.fixture
def visit(browser, site):
    """Opens an address in a new browser profile, by way of the login form."""
    problems = []

    def open_page(address="/", username="admin", password=Server.password, tolerated="$^", **options):
        page = cleanup.enter_context(browser.new_context(base_url=site.url, **options)).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda m: m.type == "error" and not re.search(tolerated, m.text) and problems.append(m.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: request.url.startswith(site.url) or problems.append(request.url))
        page.goto(address)
        page.fill("#username", username)
        page.fill("#password", password)
        page.click("button[type=submit]")
        return page

    with ExitStack() as cleanup:
        yield open_page
    assert problems == []


def post(site, run, heartbeats, **envelope):
    return site.post(
        "heartbeats", {"run": run, "heartbeats": heartbeats, "rules": NO_STALL_ALERTS, "process": "p", **envelope}
    )


def curve(steps, spike=None, start=1e9):
    noise = random.Random(0).gauss
    return [{"step": n, "time": start + n, "loss": 9.5 if n == spike else noise(2, 0.02)} for n in steps]


def plot(page, chart="loss"):
    page.wait_for_selector("#charts[aria-busy=false]", state="attached")
    return page.locator(f'[id="chart-{chart}"] .plot')


def drawn(page, condition, chart="loss"):
    """Wait until the chart's first trace `t` and x range `r` meet a condition."""
    check = f"p => {{ const [t, r] = [p.data[0], p.layout.xaxis.range]; return {condition}; }}"
    page.wait_for_function(check, arg=plot(page, chart).element_handle())


def drag(page, start, end):
    area = plot(page).locator(".nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()


def test_a_cards_link_leads_through_the_login_to_the_spike(site, visit):
    post(site, "spiky", curve(range(3000), spike=2400))
    card = wait_for(lambda: site.bot.about("spiky"), 90, "the card")[0]
    page = visit(card.buttons["Open run"])
    drawn(page, "r[0] > 2300 && r[1] < 2500 && t.y[t.x.indexOf(2400)] === 9.5")
    assert plot(page).evaluate("p => p.data.find(t => t.name === 'warning').x") == [2400]
    page.get_by_role("button", name="Reset zoom").click()
    drawn(page, "r[0] === 0 && r[1] === 2999 && t.y.includes(9.5)")


def test_a_zoom_fetches_finer_data_for_every_chart_and_outlasts_updates_and_a_reload(site, visit):
    run = post(site, "zoomed", [beat | {"lr": 0.1} for beat in curve(range(10_000))])
    page = visit(run["run_url"])
    drawn(page, "t.x.length <= 1000 && r[1] === 9999")
    # The script took the first data from the page's preload, and did not ask for it again.
    loads = page.evaluate("performance.getEntriesByType('resource').map(one => one.toJSON())")
    loads = [one for one in loads if one["name"].endswith("/charts?")]
    assert loads[0]["initiatorType"] == "link" and all(one["startTime"] > 4000 for one in loads[1:])
    drag(page, 0.5, 0.56)
    drawn(page, "r[0] > 4900 && t.x.length === r[1] - r[0] + 1")
    low, high = plot(page).evaluate("p => p.layout.xaxis.range")
    drawn(page, f"r[0] === {low} && r[1] === {high}", "train_metrics:lr")
    post(site, "zoomed", [{"step": low + 5, "loss": 1.5}, {"step": 10_000, "loss": 2}])
    drawn(page, f"t.y.includes(1.5) && r[0] === {low} && r[1] === {high}")
    expect(page.locator(".facts")).to_contain_text("10,000")

    page.get_by_label("Log scale").check()
    page.locator("[name=smooth]").fill("0.9")
    page.reload()
    drawn(page, f"r[0] === {low} && p.layout.yaxis.type === 'log'")
    band, line = plot(page).evaluate("p => p.data.slice(0, 2).map(t => Math.min(...t.y))")
    assert band == 1.5 < line


def test_the_curve_is_shown_without_plotly_which_takes_over_once_it_can_be_loaded(site, visit):
    beats = [{"step": step, "loss": loss} for step, loss in enumerate([8, 4, "NaN", 2, 1])]
    page = visit("/login?next=/settings", tolerated="ERR_FAILED")
    page.wait_for_url("/settings")
    page.route("**/plotly.min.js*", lambda route: route.abort())
    page.goto(f"{post(site, 'sketched', beats)['run_url']}?log=1")
    expect(page.locator("#chart-loss .sketch span")).to_have_text(["1", "8", "0", "4"])
    outline = "M0.0 55.0h0L250.0 351.7M750.0 648.3h0L1000.0 945.0"
    expect(page.locator("#chart-loss .sketch path")).to_have_attribute("d", outline)
    expect(page.locator("#charts-failed")).to_be_visible()
    page.unroute("**/plotly.min.js*")
    drawn(page, "t.y[0] === 8 && p.layout.yaxis.type === 'log'")
    expect(page.locator(".sketch")).to_have_count(0)


def test_discarded_steps_are_pale_and_labelled_on_both_axes_and_when_zoomed(site, visit):
    post(site, "resumed", [*curve(range(800)), {"msg_type": "end", "status": "terminated"}])
    run = post(site, "resumed", curve(range(500, 700), start=1e9 + 3600), process="q")
    page = visit(f"{run['run_url']}?from=650&to=799")
    drawn(page, "t.name === 'loss (attempt 1, discarded)' && t.opacity < 0.5 && t.x.length === 150")
    drawn(page, "p.data[1].opacity === 1 && p.data[1].x.at(-1) === 699")
    expect(plot(page).locator(".legend")).to_contain_text("Discarded steps")
    page.goto(f"{run['run_url']}?x=time")
    drawn(page, "p.data.filter(t => t.name === 'loss').map(t => t.x.length).join() === '500,200'")
    assert "Attempt 1 was terminated" in plot(page).evaluate("p => p.data.find(t => t.name === 'restart').text[0]")


def test_a_time_axis_is_in_the_viewers_zone_and_zooms_too(site, visit):
    noon_utc = 1_700_049_600
    run = post(site, "timed", curve(range(3600), start=noon_utc))
    page = visit(f"{run['run_url']}?x=time", timezone_id="Asia/Shanghai")
    expect(plot(page).locator(".xtick").first).to_have_text("20:00")
    drag(page, 0.25, 0.5)
    drawn(page, "t.x.length < 950 && t.x.length > 850")
    assert 850 < int(parse_qs(urlsplit(page.url).query)["from"][0]) < 950
    page.get_by_role("link", name="Attempts").click()
    expect(page.locator("time[data-local]").first).to_contain_text("20:00:00")


def test_all_evals_are_drawn_nan_is_marked_and_any_metric_is_found_with_the_keyboard(site, visit):
    layers = {f"layer{n}": n for n in range(3000)}
    evals = [{"step": step, "eval_loss": 2.1} for step in range(0, 9000, 900)]
    run = post(site, "wide", [*curve(range(9000)), *evals, {"step": 9000, "loss": "NaN", **layers}])
    page = visit(run["run_url"])
    expect(plot(page).locator(".scatterlayer .trace").nth(1).locator(".point")).to_have_count(10)
    drawn(page, "t.y.at(-1) === null && p.data.find(t => t.name === 'NaN').x[0] === 9000")
    assert page.locator(".chart").count() <= 3
    page.keyboard.press("/")
    page.keyboard.type("layer2718")
    expect(page.locator("#found [role=option]")).to_have_count(1)
    page.keyboard.press("Enter")
    drawn(page, "t.y[0] === 2718", "train_metrics:layer2718")


def test_a_spike_is_read_from_beside_it_and_values_with_no_place_on_the_scale_are_named(site, visit):
    odd = {500: -1, 501: 0, **dict.fromkeys(range(4800, 5000), "Infinity")}
    beats = [beat | {"loss": odd.get(beat["step"], beat["loss"])} for beat in curve(range(5000), spike=2500)]
    page = visit(f"{post(site, 'odd', beats)['run_url']}?log=1", viewport={"width": 800, "height": 1200})
    drawn(page, "p.data.find(t => t.name === '≤ 0').x[0] === 500 && !p.data.some(t => t.name === 'NaN')")
    expect(page.locator("#chart-loss")).to_contain_text(re.compile("Infinity.*values ≤ 0", re.DOTALL))
    area = plot(page).locator(".nsewdrag").first
    area.hover(force=True, position={"x": area.bounding_box()["width"] / 2 + 3, "y": 120})
    expect(plot(page).locator(".hoverlayer")).to_contain_text(re.compile("2,500.*loss : 9.5"))


def test_ticked_runs_are_compared_and_hostile_names_stay_text_in_legends_and_hover_labels(site, visit):
    name = "<b>x</b><a href='/'>%{y}</a>"
    for run in (name, "plain"):
        post(site, run, curve(range(30)), cluster="versus")
    page = visit("/?cluster=versus")
    page.get_by_label(name).check()
    with page.expect_response(lambda response: "hx-request" in response.request.headers):
        pass
    page.get_by_label("plain").check()
    page.get_by_role("button", name="Compare").click()
    expect(plot(page).locator(".legendtext")).to_have_text(["plain", name])
    plot(page).locator(".nsewdrag").first.hover(force=True)
    expect(plot(page).locator(".hoverlayer")).to_contain_text(name)
    assert page.locator("#charts svg a").count() == 0


def test_hostile_stages_hosts_and_alerts_stay_text_in_a_runs_charts(site, visit):
    name = "<a href='/'>%{x}</a>"
    rules = NO_STALL_ALERTS | {name: {"type": "threshold", "metric": "loss", "above": 5}}
    for rank in range(2):
        beats = [{"msg_type": kind, "step": 1, "metrics": {name: 1 + rank}} for kind in ("stage_time", "init_time")]
        beats += [{"msg_type": "device_stats", "device": name, "gpu_percent": 5}, *curve(range(1, 4), spike=3)]
        run = post(site, HOSTILE, beats, rank=rank, host=name, process=f"p{rank}", rules=rules)
    wait_for(lambda: site.alerts(run["run_id"]), 90, "the alert")
    page = visit(run["run_url"], viewport={"width": 1400, "height": 1600})
    for chart in ("stages", "gpu", "startup"):
        expect(plot(page, chart)).to_contain_text(name)
    plot(page, "ranks").locator(".nsewdrag").hover(force=True, position={"x": 20, "y": 20})
    expect(plot(page, "ranks").locator(".hoverlayer")).to_contain_text(name)
    area = plot(page).locator(".nsewdrag").first
    area.hover(force=True, position={"x": area.bounding_box()["width"] - 2, "y": 20})
    expect(plot(page).locator(".hoverlayer")).to_contain_text(name)
    assert page.locator("#charts svg a, main img").count() == 0
    expect(plot(page, "ranks").locator(".heatmap-label")).to_have_text(["0", "1"])
    plot(page, "ranks").locator(".nsewdrag").click(force=True, position={"x": 280, "y": 20})
    expect(page.locator("#chart-stages figcaption")).to_contain_text("rank 1")
    page.get_by_label("Rank", exact=True).fill("0")
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("rank=0"))


def said(*texts, start=1e9):
    return [{"msg_type": "console", "lines": [[start + place, text] for place, text in enumerate(texts)]}]


def test_logs_open_at_the_end_follow_a_late_line_and_are_searched_downloaded_and_deleted(site, visit):
    run = post(site, "talker", curve(range(3)), world_size=16_384)
    page = visit(f"{run['run_url']}/logs", viewport={"width": 1280, "height": 800})
    texts = page.locator(".log-line .text")
    expect(page.get_by_text("The job has sent no output")).to_be_visible()
    post(site, "talker", said(*(f"line {number}" for number in range(1200))))
    expect(page.get_by_text("line 1199")).to_be_in_viewport()
    page.reload()
    expect(page.get_by_text("line 1199")).to_be_in_viewport()
    post(site, "talker", said(HOSTILE, start=1e9 + 10.5), rank=16_383, process="q", world_size=16_384)
    expect(texts.last).to_have_text(HOSTILE)
    page.get_by_role("button", name="Earlier lines").click()
    expect(texts.first).to_have_text("line 200")
    expect(page.get_by_text("line 700")).to_be_in_viewport()
    expect(page.get_by_label("Follow")).not_to_be_checked()

    page.get_by_label("Search the logs").fill("ALERT(1")
    expect(page.locator(".log-line mark")).to_have_text(["alert(1"])
    expect(texts).to_have_text([HOSTILE])
    assert page.locator("#logs img, .text a").count() == 0
    page.locator(".log-line .at").click()
    expect(page.locator(".chosen + .log-line .text")).to_have_text("line 11")
    expect(texts.first).to_have_text("line 0")
    page.get_by_role("button", name="Later lines").click()
    expect(texts.last).to_have_text("line 1009")

    page.get_by_label("Rank").fill("5")
    expect(page.get_by_text("No line matches")).to_be_visible()
    page.get_by_label("Rank").fill("16383")
    expect(texts).to_have_text([HOSTILE])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == f"2001-09-09T01:46:50.500Z #1 [rank16383]: {HOSTILE}\n"
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("This run's logs have been deleted")).to_be_visible()


def test_on_call_acknowledges_and_stops_from_a_phone_in_chinese(site, visit):
    run = post(site, "sick", [*curve(range(50)), *({"step": n, "loss": "NaN"} for n in range(50, 60))])
    card = wait_for(lambda: site.bot.about("sick"), 90, "the card")[0]
    phone = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}
    page = visit("/alerts?q=sick", locale="zh-CN", color_scheme="dark", **phone)
    expect(page.locator(".alert")).to_contain_text("已发送")
    page.get_by_role("button", name="确认").tap()
    expect(page.locator(".alert")).to_contain_text("admin 已确认")
    assert site.alerts(run["run_id"])[0]["acknowledged"]
    for path in ("/", "/alerts", run["run_url"], f"{run['run_url']}/logs", "/cluster", "/mlperf", "/settings/rules"):
        page.goto(path)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 375, path
    page.goto(card.buttons["Stop run"])
    page.get_by_role("button", name="停止任务").tap()
    expect(page.locator("#state-text")).to_contain_text("已要求停止")
    assert post(site, "sick", [{"msg_type": "ping"}])["stop"] == {"reason": "Stopped by admin"}


def test_a_viewer_is_refused_on_someone_elses_run_and_stops_their_own(site, visit):
    page = visit("/settings/users")
    page.get_by_label("Username").fill("vera")
    page.get_by_label("Password").fill("battery staple")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("status")).to_have_text("Saved.")
    theirs, own = (post(site, f"of {owner}", curve(range(5)), owner=owner) for owner in ("bo", "vera"))
    page = visit(f"{theirs['run_url']}/stop", "vera", "battery staple", tolerated="status of 403")
    expect(page.locator("main")).to_contain_text("Only the run's owner or an operator may do this.")
    page.goto(own["run_url"])
    page.get_by_role("link", name="Stop").click()
    page.get_by_role("button", name="Stop the run").click()
    expect(page.locator("#state-text")).to_contain_text("Stopped by vera")
    assert site.get(f"runs/{theirs['run_id']}")["stop"] is None


def test_a_page_that_has_lost_the_server_says_so_and_recovers(site, visit):
    post(site, "watched", curve(range(5), start=time.time()))
    page = visit("/?q=watched", tolerated="ERR_INTERNET_DISCONNECTED|htmx:")
    page.get_by_role("link", name="watched").focus()
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_contain_text("Lost the connection")
    expect(page.locator("#offline")).to_be_visible()
    post(site, "watched", [{"step": 777, "loss": 2}])
    page.context.set_offline(False)
    expect(page.locator("#runs")).to_contain_text("777")
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.get_by_role("link", name="watched")).to_be_focused()


def test_an_uploaded_log_gets_its_panel_and_the_theme_and_language_are_remembered(visit):
    page = visit("/mlperf")
    log = {"name": "result_0.txt", "mimeType": "text/plain", "buffer": "\n".join(launch()).encode()}
    page.get_by_label("Log files").set_input_files(log)
    page.get_by_role("button", name="Upload").click()
    expect(page.locator("#time-to-train")).to_have_text("3.667 min")
    expect(page.locator("#mlperf-evals")).to_contain_text("target ≤ 3.3")
    expect(page.locator("#mlperf-timeline .ytick")).to_have_text(["Start-up", "Run", "Blocks", "Eval"])
    page.get_by_role("button", name="Switch between light and dark").click()
    page.get_by_role("button", name="中文").click()
    expect(page.locator("#time-to-train")).to_have_text("3.667 分钟")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_young_run_has_whole_steps_and_its_straggler_is_named_in_full_on_a_phone(site, visit):
    for rank in range(4):
        stages = [{"msg_type": "stage_time", "step": n, "fwd_time": 1 + (rank == 3)} for n in (1, 2)]
        run = post(site, "young", [*stages, *curve((1, 2))], rank=rank, host="node-089", process=f"p{rank}")
    page = visit(run["run_url"], viewport={"width": 375, "height": 1800})
    expect(plot(page).locator(".xtick")).to_have_text(["1", "2"])
    note = page.locator("#chart-ranks figcaption span")
    expect(note).to_have_text("rank 3 on node-089: 2.0× as long")
    # A tall font overhangs its line by a pixel or two; a line that is cut off is 16.
    assert note.evaluate("n => n.scrollWidth <= n.clientWidth && n.scrollHeight < n.clientHeight + 8")


def test_the_api_reference_is_drawn_under_the_content_security_policy(visit):
    page = visit("/login?next=/api/docs")
    expect(page.locator(".opblock", has_text="/api/v1/heartbeats")).to_contain_text("Send heartbeats")


def test_a_lone_spike_in_a_thinned_curve_does_not_lift_the_smoothed_line(site, visit):
    for start in (0, 10_000):
        steps = range(start, start + 10_000)
        run = post(site, "spiked", [{"step": step, "loss": 102 if step == 7777 else 2} for step in steps])["run_id"]
    page = visit(f"/runs/{run}?smooth=0.9")
    drawn(page, "p.data.length > 1")
    band, line = plot(page).evaluate("p => p.data.slice(0, 2).map(t => Math.max(...t.y))")
    assert band == 102 and 2 < line < 2.5


def test_an_admin_reloads_a_new_token_and_renames_and_deletes_a_user(visit):
    page = visit("/settings/tokens")
    page.get_by_label("Name", exact=True).fill("made once")
    page.get_by_role("button", name="Create").click()
    expect(page.locator("#secret")).to_contain_text("tb_")
    page.reload()
    expect(page.get_by_text("made once")).to_have_count(1)
    expect(page.locator("#secret")).to_have_count(0)

    page.goto("/settings/users")
    page.get_by_label("Username").fill("grace")
    page.get_by_label("Password").fill("battery staple")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Edit grace").click()
    page.get_by_label("Username").fill("hopper")
    page.get_by_role("button", name="Save").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete hopper").click()
    expect(page.get_by_text("Deleted hopper.")).to_be_visible()


def test_the_names_of_rules_line_up_whatever_their_badges_say(site, visit):
    site.post("rules", {"name": "target", "params": {"enabled": True}})
    page = visit("/settings/rules")
    expect(page.locator(".rules")).to_contain_text("Incomplete")
    assert len({name.bounding_box()["x"] for name in page.locator(".rules li b").all()}) == 1


def test_on_a_phone_a_filter_keeps_its_place_a_window_is_local_and_enter_silences_nothing(site, visit):
    for number in range(4):
        post(site, f"far-{number}", [{"msg_type": "end", "status": "failed"}], cluster=f"far-{number}")
    page = visit("/", viewport={"width": 390, "height": 600}, timezone_id="Asia/Shanghai")
    state = page.locator("select[name=state]")
    state.evaluate("select => select.scrollIntoView()")
    top = page.evaluate("scrollY")
    state.select_option("expected")
    page.wait_for_url("**state=expected*")
    assert top > 0 and page.evaluate("scrollY") == pytest.approx(top, abs=2)

    page.goto("/settings/silences")
    page.get_by_label("From", exact=True).fill("2099-01-05T22:00")
    page.get_by_label("Or for how long").fill("1h30m")
    page.get_by_label("Host").fill("node-5")
    page.keyboard.press("Enter")
    expect(page.locator("#silences li", has_text="node-5")).to_contain_text(re.compile("Scheduled.*22:00.*23:30", re.S))

    link = wait_for(lambda: site.bot.about("far-0"), 90, "the card")[0].buttons["Silence"]
    page.context.clear_cookies()
    page.goto(link)
    page.locator("[name=name]").fill("Ada")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="4 h", exact=True).click()
    expect(page.locator("h1")).to_have_text("Silenced for 4 h")
