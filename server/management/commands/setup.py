import time
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand

from server import boot


class Command(BaseCommand):
    help = "Migrate and make the first user, for web, worker and beat that are run on their own."

    def handle(self, *args: Any, **options: Any) -> None:
        self.stdout.write(boot.welcome(settings.PUBLIC_URL, boot.prepare(time.time())))
