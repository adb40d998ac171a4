"""Trainbeat under /trainbeat of a real nginx that has the docs' config, with a real sign-on provider."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests
from django.core.exceptions import ImproperlyConfigured
from playwright.sync_api import expect

from server import environment
from tests.conftest import program
from tests.support import reports
from tests.support.feishu import Feishu
from tests.support.server import Server
from tests.support.services import free_port, wait_for
from tests.support.sign_on import Nginx, Provider

pytestmark = [pytest.mark.once, pytest.mark.processes]
TIMEOUT_MS = 90_000
JOB = """
import trainbeat
run = trainbeat.init("llama", cluster="a100", experiment="sweep", config={"lr": 0.1})
print("through the proxy")
for step in range(1, 50):
    run.log({"loss": 9 / step}, step=step)
raise OSError("disk")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`site.url` is the public address, and `site.direct` goes around the proxy."""
    program("nginx")
    with ExitStack() as cleanup:
        provider, bot, nginx = cleanup.enter_context(Provider()), cleanup.enter_context(Feishu()).bot(), Nginx()
        public = f"http://localhost:{nginx.port}/trainbeat"  # so that the provider is another site to the browser
        settings = provider.register(public) | {"OIDC_GROUPS": "nlp=operator:a100", "PUBLIC_URL": f"{public}/"}
        env = {f"TRAINBEAT_{name}": value for name, value in settings.items()}
        server = cleanup.enter_context(Server(tmp_path_factory.mktemp("site"), **env, **bot.env)).start()
        server.direct, nginx.upstream, server.url = server.url, server.url, public
        server.provider, server.bot, server.nginx = provider, bot, cleanup.enter_context(nginx)
        job = subprocess.run([sys.executable, "-c", JOB], env=os.environ | server.client_env, capture_output=True)
        assert b"OSError: disk" in job.stderr
        server.post("heartbeats", {"run": "resnet", "cluster": "v100", "loss": 1})
        server.post("agent", reports.report("n1", time.time()) | {"cluster": "a100"})
        wait_for(lambda: bot.about("OSError: disk"))
        yield server
        assert nginx.requests_outside == []


def test_the_apis_and_the_cards_links_lead_through_the_proxy(site):
    run = site.find_run("llama")
    assert run["url"] == f"{site.url}/runs/{run['id']}"
    assert wait_for(lambda: site.get(f"runs/{run['id']}/logs", q="through the proxy")["results"])
    for link in (site.get("runs", limit=1)["next"], site.get(f"runs/{run['id']}/logs", limit=1)["next"]):
        assert link.startswith(f"{site.url}/api/v1/runs") and site.session.get(link).json()["results"]
    buttons = site.bot.about("OSError: disk")[0].buttons
    assert all(link.startswith(f"{site.url}/") for link in buttons.values())
    assert 'href="/trainbeat/"' in requests.post(buttons["Acknowledge"], timeout=60).text
    schema = requests.get(f"{site.url}/api/schema?format=json", timeout=60).json()
    assert schema["servers"] == [{"url": "/trainbeat"}] and "/api/v1/runs" in schema["paths"]
    past_nginxs_default = '{"run": "large", "cluster": "v100", "loss": 1}'.ljust(2**21)
    assert site.session.post(f"{site.url}/api/v1/heartbeats", past_nginxs_default).ok
    assert requests.get(site.url, timeout=60).url == f"{site.url}/login?next=/trainbeat/"


def test_jobs_and_probes_may_go_around_the_proxy_with_or_without_the_path(site):
    for base in (site.direct, f"{site.direct}/trainbeat"):
        assert all(site.session.get(f"{base}/{route}").ok for route in ("healthz", "readyz", "metrics"))
        assert site.session.post(f"{base}/api/v1/heartbeats", json={"run": "r", "cluster": "v100", "loss": 1}).ok
        assert site.session.get(site.session.get(f"{base}/api/v1/runs?limit=1").json()["next"]).ok
    assert site.session.get(f"{site.direct}/trainbeathealthz").status_code == 404


def test_a_browser_signs_on_and_walks_the_pages_without_leaving_the_path(site, browser):
    run, problems = site.find_run("llama"), []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(run["url"])
        page.click("#sign-on")
        page.fill("[name=claims]", '{"sub": "id-1", "preferred_username": "ada", "groups": ["nlp"]}')
        page.press("[name=claims]", "Enter")
        page.wait_for_selector("#charts[aria-busy=false] .plot", state="attached")
        assert page.url.partition("?")[0] == run["url"]

        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: request.url.startswith(f"{site.url}/") or problems.append(request.url))
        page.goto(f"{run['url']}/logs")
        expect(page.get_by_text("through the proxy")).to_be_visible(timeout=TIMEOUT_MS)
        pages = ["", "recap", "alerts", f"alerts/{site.alerts(run['id'])[0]['id']}", "cluster", "hosts/1", "mlperf"]
        pages += ["experiment?name=sweep", f"runs/{run['id']}/attempts", "settings/rules", "settings/tokens"]
        for address in pages:
            assert page.goto(f"{site.url}/{address}").ok and "resnet" not in page.content()
            targets = "all => all.map(one => one.getAttribute('href') ?? one.getAttribute('action'))"
            links = page.eval_on_selector_all("a[href], form[action]", targets)
            assert [link for link in links if not re.match(rf"[?#]|/trainbeat/|{site.url}/", link)] == [], address
        page.fill("[name=name]", "notebook")
        page.click("button:has-text('Create')")
        assert f"TRAINBEAT_URL={site.url} TRAINBEAT_TOKEN=tb_" in page.inner_text("pre")
        page.click("#theme")
        page.click("button[name=language]")
        page.wait_for_selector("html[lang=zh-hans][data-theme]")
        assert page.url == f"{site.url}/settings/tokens"
        assert {cookie["path"].rstrip("/") for cookie in context.cookies(page.url)} == {"/trainbeat"}
        page.click("form[action$=logout] button")
        page.wait_for_url(f"{site.url}/login")
        page.goto(f"{site.url}/api/docs")
        page.wait_for_selector(".opblock")
    assert problems == []


def test_the_admins_password_works_while_the_provider_hangs(site):
    site.provider.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(requests.get, f"{site.url}/sign-on", timeout=120) for _ in range(2)]
        assert "v100" in site.log_in().get(f"{site.url}/").text
        assert all("does not answer" in one.result().text for one in waiting)
    site.provider.process.send_signal(signal.SIGCONT)


def test_behind_tls_pages_redirect_under_the_path_and_the_server_starts_with_no_provider(new_server):
    oidc = {
        "TRAINBEAT_OIDC_URL": f"http://127.0.0.1:{free_port()}",
        "TRAINBEAT_OIDC_CLIENT_ID": "a",
        "TRAINBEAT_OIDC_SECRET": "b",
    }
    server = new_server(TRAINBEAT_PUBLIC_URL="https://example.com:8443/ml/beat", **oidc).web()
    for base in (server.url, f"{server.url}/ml/beat"):
        assert server.session.get(f"{base}/api/v1/runs", allow_redirects=False).status_code == 200
        moved = requests.get(f"{base}/alerts?q=1", allow_redirects=False, timeout=60)
        assert moved.headers["Location"] == "https://example.com:8443/ml/beat/alerts?q=1"
    login = requests.get(f"{base}/login", headers={"X-Forwarded-Proto": "https"}, allow_redirects=False, timeout=60)
    assert [(cookie.path, cookie.secure) for cookie in login.cookies] == [("/ml/beat", True)]


@pytest.mark.parametrize("path", ["/a b", "/a/../b", "//a", "/训练", "/a?", "/a#b", "/api", "/metrics/"])
def test_a_path_that_would_not_work_is_refused(monkeypatch, path):
    monkeypatch.setenv("TRAINBEAT_PUBLIC_URL", f"https://example.com{path}")
    with pytest.raises(ImproperlyConfigured, match="TRAINBEAT_PUBLIC_URL"):
        environment.public_url()
