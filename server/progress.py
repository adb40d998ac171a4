import sys


class Percent:
    """Shows how far long work has come: in place on a terminal, else a line for each tenth."""

    def __init__(self, doing: str) -> None:
        self.doing, self.shown = doing, 0

    def __call__(self, done: int, total: int) -> None:
        in_place = sys.stderr.isatty()
        percent = 100 * done // total
        if percent >= self.shown + (1 if in_place else 10) or done == total:
            self.shown = percent
            end = "\r" if in_place and done < total else "\n"
            print(f"{self.doing}: {percent}% of {total:,} rows", end=end, file=sys.stderr, flush=True)
