"""Which of a run's metrics get a chart without being asked for."""

import re
from dataclasses import dataclass

from heartbeat.losses import loss_name

THROUGHPUT = re.compile(
    r"(^|[/_ .])(tgs|throughput|tflops|mfu|(tokens|samples|images|steps|examples)[_/ ](per[_ ])?(s|sec|second))$", re.I
)
# In the order in which their charts come.
NOTABLE = [
    re.compile(pattern, re.I)
    for pattern in (r"(eval|val)\w*[/_ ]acc(uracy)?$", r"grad[/_ ]norm", r"(^|[/_ ])(lr|learning[_ ]rate)$", r"^acc")
]
FEW = 8


@dataclass
class KeyNames:
    losses: list[str]
    throughput: list[str]
    others: list[str]
    held_out: str  # the eval loss, which is among `losses`

    @property
    def all(self) -> list[str]:
        return [*self.losses, *self.throughput, *self.others]


def key_names(names: list[str]) -> KeyNames:
    held_out = loss_name(names, held_out=True)
    losses = [name for name in (loss_name(names), held_out) if name]
    rates = [name for name in names if THROUGHPUT.search(name) and not name.startswith(("eval", "val", "test"))]
    throughput = sorted(rates, key=lambda name: bool(re.search("tflops|mfu", name, re.I)))[:1]
    rest = [name for name in names if name not in losses and name not in throughput]
    notable = [found for pattern in NOTABLE if (found := next(filter(pattern.search, rest), None))]
    if len(rest) <= FEW or not (losses or notable):
        notable += rest[:FEW]
    return KeyNames(losses, throughput, list(dict.fromkeys(notable)), held_out)
