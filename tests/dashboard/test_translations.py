import gettext
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from django.utils import translation

import dashboard
from alerts.rules.registry import PARAMS
from dashboard import rule_words
from tests.conftest import program

pytestmark = pytest.mark.once
APP, MESSAGES = Path(dashboard.__file__).parent, "locale/zh_Hans/LC_MESSAGES"


def catalogue(folder):
    with open(folder / MESSAGES / "django.mo", "rb") as file:
        return {key: text for key, text in gettext.GNUTranslations(file)._catalog.items() if key}


def test_the_compiled_catalogue_is_in_step_with_the_code_and_complete(tmp_path):
    msgfmt, copy = program("msgfmt"), shutil.copytree(APP, tmp_path / "app")
    extract = [sys.executable, "-m", "django", "makemessages", "-l", "zh_Hans", "--no-obsolete"]
    subprocess.run(extract, cwd=copy, check=True, env={"PATH": str(Path(msgfmt).parent), "PYTHONUTF8": "1"})
    compile_it = [msgfmt, "--check-format", "--statistics", "django.po", "-o", "django.mo"]
    report = subprocess.run(compile_it, cwd=copy / MESSAGES, capture_output=True, text=True, env={"LC_ALL": "C"})
    assert re.fullmatch(r"\d+ translated messages\.\n", report.stderr), report.stderr
    assert catalogue(copy) == catalogue(APP)


def test_every_rule_and_parameter_is_described_in_chinese():
    with translation.override("zh-hans"):
        for kind, params in PARAMS.items():
            for text in (rule_words.about(kind), *(rule_words.about_param(kind, param) for param in params.values())):
                assert re.search("[\u4e00-\u9fff]", text), (kind, text)
