"""What we say about a log or a set of runs, in English and Chinese."""

import msgspec


class Note(msgspec.Struct, frozen=True):
    key: str
    en: str
    zh: str


WORDINGS = {
    # A log's problems.
    "no_run_start": ("There is no run_start, so there is no time to train.", "缺少 run_start，无法得出训练用时。"),
    "no_run_stop": (
        "There is no run_stop: the job died, or the log is cut short.",
        "缺少 run_stop：任务中途退出，或日志不完整。",
    ),
    "extra_run_stop": (
        "run_stop is logged {count} times; the first counts.",
        "run_stop 出现了 {count} 次，以第一次为准。",
    ),
    "no_status": ("run_stop has no status, so the run counts as failed.", "run_stop 没有 status，按失败处理。"),
    "no_times": (
        "run_start or run_stop has no time, so there is no time to train.",
        "run_start 或 run_stop 没有时间戳，无法得出训练用时。",
    ),
    "stop_before_start": ("run_stop is timed before run_start.", "run_stop 的时间早于 run_start。"),
    "unclosed": (
        "{count} {kind}_start without a matching {kind}_stop.",
        "有 {count} 个 {kind}_start 没有对应的 {kind}_stop。",
    ),
    "no_benchmark": ("There is no submission_benchmark.", "缺少 submission_benchmark。"),
    "no_eval": ("run_stop says success, but there is no eval result.", "run_stop 为 success，但没有评估结果。"),
    "below_target": (
        "run_stop says success, but no eval reached the target ({target}).",
        "run_stop 为 success，但没有一次评估达到目标（{target}）。",
    ),
    "no_direction": (
        "Nothing says whether lower or higher is better: set the label mlperf_mode to min or max.",
        "无法确定指标越低还是越高越好：请将标签 mlperf_mode 设为 min 或 max。",
    ),
    "skipped_lines": ("Lines that could not be read, and were skipped: {count}.", "有 {count} 行无法解析，已跳过。"),
    # Why a run does not count towards a score.
    "fastest": ("Dropped as the fastest.", "最快，不计入。"),
    "slowest": ("Dropped as the slowest.", "最慢，不计入。"),
    "not_converged": (
        "Did not converge ({status}), so it counts as the slowest.",
        "未收敛（{status}），按最慢处理。",
    ),
    "missed_target": ("Did not reach the target, so it counts as the slowest.", "未达到目标，按最慢处理。"),
    "unfinished": ("Has no run_stop, so it counts as the slowest.", "缺少 run_stop，按最慢处理。"),
    "running": ("Still running.", "仍在运行。"),
    "untimed": ("Its log gives no time to train.", "日志中没有训练用时。"),
    # Why a set has no score, or only a provisional one.
    "no_runs": ("No run in this set has MLPerf events.", "该组中没有带 MLPerf 事件的运行。"),
    "mixed_benchmarks": ("The runs are of different benchmarks: {names}.", "这些运行属于不同的基准：{names}。"),
    "too_few_runs": (
        "A score takes {needed} runs that have ended, and there are {count} so far.",
        "计分需要 {needed} 次已结束的运行，目前有 {count} 次。",
    ),
    "provisional": (
        "Provisional: the rules take {needed} runs, and {count} have ended.",
        "暂定成绩：规则要求 {needed} 次运行，目前已结束 {count} 次。",
    ),
    "too_many_failures": (
        "{count} runs did not converge, and the rules allow {allowed}.",
        "有 {count} 次运行未收敛，规则最多允许 {allowed} 次。",
    ),
    # Why a file is refused.
    "no_events": (
        "The file holds no MLPerf events: no line has `:::MLLOG`, or the older `:::MLL`.",
        "文件中没有 MLPerf 事件：没有任何一行包含 `:::MLLOG` 或旧格式的 `:::MLL`。",
    ),
    "no_readable_events": (
        "The file holds no MLPerf events that can be read. Line {number} is the first of {count} skipped: {reason}.",
        "文件中没有可解析的 MLPerf 事件。共跳过 {count} 行，第一处在第 {number} 行。",
    ),
}


def note(key: str, **details: object) -> Note:
    en, zh = WORDINGS[key]
    return Note(key, en.format(**details), zh.format(**details))
