"""Empty databases with today's schema. Migrating takes seconds, so the result is kept until a migration changes."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from tests.support.services import TOOLS, find_program

ROOT = Path(__file__).parents[2]


def _kept(kind, make):
    """The file that `make(path)` has written for these migrations, in this test run or an earlier one."""
    sources = [ROOT / "requirements.txt", *sorted(ROOT.glob("*/migrations/*.py"))]
    digest = hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in sources)).hexdigest()[:16]
    path = TOOLS / "databases" / f"{digest}.{kind}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make(f"{path}.new")
            os.rename(f"{path}.new", path)
    return path


def _migrate(folder, **env):
    env |= {"TRAINBEAT_DATA_DIR": folder}
    subprocess.run([sys.executable, "-m", "server", "migrate", "-v0"], env=os.environ | env, cwd=ROOT, check=True)


def make_sqlite(path):
    def make(new):
        with tempfile.TemporaryDirectory() as folder:
            _migrate(folder, DATABASE_URL="")
            shutil.copy(f"{folder}/trainbeat.sqlite3", new)

    shutil.copy(_kept("sqlite3", make), path)


def make_postgres(cluster, name):
    """Make a database of this name. `cluster` is a URL without one."""

    def create(name):
        with psycopg.connect(f"{cluster}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{cluster}/{name}"

    def make(new):
        with tempfile.TemporaryDirectory() as folder:
            _migrate(folder, DATABASE_URL=(url := create("migrated")))
        subprocess.run([find_program("pg_dump"), "--file", new, url], check=True)

    load = [find_program("psql"), "--no-psqlrc", "--set", "ON_ERROR_STOP=1", "--file", _kept("sql", make), create(name)]
    subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
