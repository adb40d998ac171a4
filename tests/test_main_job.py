import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.support.feishu import Feishu
from tests.support.main_job import do_the_main_job

ROOT = Path(__file__).parents[1]


@pytest.fixture
def bot():
    with Feishu() as feishu:
        yield feishu.bot()


def test_a_real_job_stalls_recovers_is_stopped_and_has_its_curves_in_a_browser(new_server, bot, browser):
    server = new_server(**bot.env).up()
    run, delay = do_the_main_job(server, bot)
    assert 0 <= delay < 10

    page = browser.new_page()
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(run["url"])
    page.fill("#username", "admin")
    page.fill("#password", server.password)
    page.press("#password", "Enter")
    for chart in ("loss", "stages", "cpu"):
        page.locator(f"#chart-{chart}").scroll_into_view_if_needed()
        page.wait_for_selector(f"#chart-{chart} .scatterlayer .js-line", state="attached")
    assert all(url.startswith((server.url, "data:", "blob:")) for url in asked)


def call(*command):
    subprocess.run(command, check=True)


@pytest.mark.once
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_server_and_client_each_install_alone_and_do_the_main_job(new_server, bot, tmp_path, source):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, checkout, checkout / "client")
        packages = [*tmp_path.glob("trainbeat_server-*.whl"), *tmp_path.glob("trainbeat-*.whl")]
    else:
        git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Everything"]):
            call(*git, *arguments)
        packages = [f"git+{checkout.as_uri()}", f"git+{checkout.as_uri()}#subdirectory=client"]
    for name, wanted in [("server", [packages[0]]), ("client", [packages[1], "numpy"])]:
        call(sys.executable, "-m", "venv", "--without-pip", tmp_path / name)
        pip = [sys.executable, "-m", "pip", "--python", tmp_path / name / "bin" / "python"]
        call(*pip, "install", "-q", "--no-compile", "--constraint", ROOT / "requirements.txt", *wanted)
    shutil.rmtree(checkout)

    assert not list((tmp_path / "client").glob("lib/*/site-packages/django"))
    assert not (tmp_path / "server" / "bin" / "trainbeat").exists()
    server = new_server(**bot.env)
    server.command = [tmp_path / "server" / "bin" / "trainbeat-server"]
    do_the_main_job(server.up(), bot, tmp_path / "client" / "bin" / "python")
    assert "登录" in requests.get(f"{server.url}/login", headers={"Accept-Language": "zh-CN"}).text
    assert requests.get(f"{server.url}/static/plotly/plotly.min.js").ok
