import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import transaction

from alerts.apply import apply, parse
from heartbeat import database


class Command(BaseCommand):
    help = "Load rules, channels and routes from YAML. A file with a mistake changes nothing."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", help="a YAML file, or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="check the file, and change nothing")

    def handle(self, *args: Any, file: str, dry_run: bool, **options: Any) -> None:
        try:
            source = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        except OSError as error:
            raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
        try:
            document = parse(source)
            database.migrate()
            with transaction.atomic():
                done = apply(document)
                transaction.set_rollback(dry_run)
        except ValueError as error:
            mistakes = "".join(f"\n  {mistake}" for mistake in str(error).splitlines())
            raise CommandError(f"Nothing was changed. {file}:{mistakes}") from None
        self.stdout.write("\n".join([*done, *(["Nothing was changed: this was a dry run."] if dry_run else [])]))
