"""MLPerf's benchmarks: the quality that each must reach, and how many runs make a result."""

from datetime import UTC, datetime
from typing import NamedTuple

MIN, MAX = "min", "max"
EVAL = "eval_accuracy"


class Goal(NamedTuple):
    mode: str
    value: float
    metric: str = EVAL
    strict: bool = False  # the value itself is not enough


class Benchmark(NamedTuple):
    runs: int
    goals: tuple[Goal, ...]
    dropped: int = 1  # at each end


def _one(runs: int, mode: str, value: float, metric: str = EVAL) -> Benchmark:
    return Benchmark(runs, (Goal(mode, value, metric),))


BENCHMARKS = {
    "bert": _one(10, MAX, 0.72),
    "cosmoflow": _one(10, MIN, 0.124, "eval_error"),
    "deepcam": _one(5, MAX, 0.82),
    "deepseekv3_671b": _one(3, MIN, 3.6),
    "dlrm": _one(5, MAX, 0.8025),
    "dlrm_dcnv2": _one(10, MAX, 0.80275),
    "dlrmv4": _one(10, MAX, 0.75),
    "flux1": _one(10, MIN, 0.586),
    "gnmt": _one(10, MAX, 0.24),
    "gnn": _one(10, MAX, 0.72),
    "gpt3": _one(3, MIN, 2.69),
    "gpt_oss_20b": _one(10, MIN, 3.34),
    "llama2_70b_lora": _one(10, MIN, 0.925),
    "llama31_405b": _one(3, MIN, 5.6),
    "llama31_8b": _one(10, MIN, 3.3),
    "maskrcnn": Benchmark(5, (Goal(MAX, 0.377, f"{EVAL}_BBOX"), Goal(MAX, 0.339, f"{EVAL}_SEGM"))),
    "minigo": _one(10, MAX, 0.5),
    "ncf": Benchmark(10, ()),
    "oc20": _one(5, MIN, 0.036, "eval_error"),
    "openfold": _one(10, MAX, 0.8),
    "qwen35_397b_grpo": Benchmark(3, (Goal(MAX, 0.69, strict=True),)),
    "resnet": _one(5, MAX, 0.759),
    "retinanet": _one(5, MAX, 0.34),
    "rgat": _one(10, MAX, 0.72),
    "rnnt": _one(10, MIN, 0.058),
    "ssd": _one(5, MAX, 0.34),
    "stable_diffusion": Benchmark(10, (Goal(MIN, 90, f"{EVAL}_FID"), Goal(MAX, 0.15, f"{EVAL}_CLIP"))),
    "transformer": _one(10, MAX, 0.25),
    "unet3d": Benchmark(40, (Goal(MAX, 0.908),), dropped=4),
}
BENCHMARKS["mask"] = BENCHMARKS["maskrcnn"]  # its name in some logs of round 0.6
UNKNOWN = Benchmark(3, ())

# A log does not name its round, so its date stands in: the year before which a lower target held, and that target.
# BERT's was 0.712, or 0.706 with a large batch.
EARLIER = {"ssd": (2022, 0.23), "bert": (2021, 0.706)}
FIRST_YEAR, FIRST_YEAR_OF_THESE_TARGETS = 2018, 2019


def find(name: str | None, ms: float | None = None) -> Benchmark:
    name = (name or "").strip().lower()
    benchmark = BENCHMARKS.get(name, UNKNOWN)
    year = datetime.fromtimestamp((ms or 0) / 1000, UTC).year
    if FIRST_YEAR <= year < FIRST_YEAR_OF_THESE_TARGETS:
        return benchmark._replace(goals=())
    if name in EARLIER and FIRST_YEAR <= year < EARLIER[name][0]:
        return benchmark._replace(goals=(Goal(MAX, EARLIER[name][1]),))
    return benchmark
