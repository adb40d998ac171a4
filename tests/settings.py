"""TRAINBEAT_TEST_STACK chooses the database: `embedded` (the default) or `postgres`."""

import atexit
import os
import shutil
import tempfile

STACK = os.environ.get("TRAINBEAT_TEST_STACK", "embedded")

# Nothing in the developer's own environment may lead a test to a real server, database or chat.
for name in list(os.environ):
    ours = name.startswith("TRAINBEAT_") and not name.startswith("TRAINBEAT_TEST_")
    if ours or name in ("DATABASE_URL", "REDIS_URL", "MONITOR_SERVER", "CLUSTER_NAME"):
        del os.environ[name]

_folder = tempfile.mkdtemp(prefix="trainbeat-tests-")
atexit.register(shutil.rmtree, _folder, ignore_errors=True)
os.environ["TRAINBEAT_DATA_DIR"] = _folder
if STACK == "postgres":
    os.environ["DATABASE_URL"] = "postgres://postgres@127.0.0.1:1/postgres"  # conftest.py puts the real port in

from server.settings import *  # noqa: E402, F403
from server.settings import DATABASES  # noqa: E402

del os.environ["TRAINBEAT_DATA_DIR"]
os.environ.pop("DATABASE_URL", None)
if STACK == "embedded":
    DATABASES["default"]["TEST"] = {"NAME": f"{_folder}/test.sqlite3"}  # a file, so that threads can share it
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True
