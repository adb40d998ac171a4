"""Which metric is the loss. The rules take only the usual names; pages fall back on any name with `loss` in it."""

import re
from collections.abc import Iterable
from functools import lru_cache

# After lower-casing, with `_` for every separator. The first that a heartbeat holds is the loss.
TRAIN_LOSSES = (
    "loss",
    "train_loss",
    "lm_loss",
    "reduced_train_loss",
    "train_loss_step",
    "loss_step",
    "loss_train",
    "training_loss",
    "train_lm_loss",
    "train_total_loss",
    "total_loss",
    "train_loss_update",
    "train_loss_epoch",
)
EVAL = "(eval|evaluation|val|valid|validation|dev|test)"
EVAL_LOSS = re.compile(f"{EVAL}_(lm_)?loss(_epoch)?|(lm_)?loss_{EVAL}")
NOT_A_LOSS = len(TRAIN_LOSSES)
UNRELATED = NOT_A_LOSS + 1


def plain(name: str) -> str:
    return re.sub(r"[\s/._-]+", "_", name.strip().lower())


@lru_cache(maxsize=16_384)
def loss_order(name: str) -> int:
    name = plain(name)
    return TRAIN_LOSSES.index(name) if name in TRAIN_LOSSES else NOT_A_LOSS


def is_eval_loss(name: str) -> bool:
    return bool(EVAL_LOSS.fullmatch(plain(name)))


def is_loss(name: str) -> bool:
    return loss_order(name) != NOT_A_LOSS or is_eval_loss(name)


@lru_cache(maxsize=50_000)
def _likeness(name: str) -> tuple[int, int]:
    """How far a name is from that of the training loss, and of the eval loss."""
    words = re.findall("[a-z0-9]+", name.lower())
    if "loss" not in words or "scale" in words:
        return UNRELATED, UNRELATED
    if not any(re.fullmatch(EVAL, word) for word in words):
        return loss_order(name), UNRELATED
    return UNRELATED, ("test" in words) + 2 * (not is_eval_loss(name))


def loss_name(names: Iterable[str], held_out: bool = False) -> str:
    """The likeliest name of the training loss, or of the eval loss; the first of equals, and "" if there is none."""
    best, nearest = "", UNRELATED
    for name in names:
        if (distance := _likeness(name)[held_out]) < nearest:
            best, nearest = name, distance
    return best
