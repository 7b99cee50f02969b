"""The small results that a trace reduces to. `Report` is what `--json` prints. Nothing here needs Polars."""

from enum import IntEnum
from typing import Any, Literal

from msgspec import Struct, field

Severity = Literal["error", "warning", "note"]

SCHEMA_VERSION = 1
PARTS = ("compute", "communication", "weight_sync", "offload", "data", "other")
COUNTED = ("kernels", "copies", "memsets", "graphs", "api_calls", "ranges", "ops", "memory", "timers")
DIRECTIONS = ("h2d", "d2h", "d2d", "p2p", "h2h")
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Urgency(IntEnum):
    """What may be behind every other finding is listed before them all, the most urgent first."""

    NONE = 0
    STUCK = 1
    FAILED = 2
    EXHAUSTED = 3
    DAMAGED = 4  # part of the file is lost


class Where(Struct, kw_only=True):
    """A finding's worst instance. `function`, at `file` and `line`, is the user's own around it."""

    name: str | None = None
    file: str | None = None
    line: int | None = None
    rank: int | None = None
    step: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    function: str | None = None


class PlannedFix(Struct):
    """The step and the speed-up once this fix and those before it are made."""

    rule: str
    cause: str | None
    after_ns: int
    speedup: float


class Finding(Struct, kw_only=True):
    """What is wrong, the numbers that show it, and what to change. `message` is `what`, and then the gain."""

    rule: str
    severity: Severity
    cause: str | None = None
    pid: int | None = None
    message: str
    evidence: dict[str, Any] = {}
    fix: str
    at_stake_ns: int = 0
    predicted_speedup: float | None = None
    what: str = ""
    assumption: str | None = None  # completes "2x faster ..."
    where: Where = field(default_factory=Where)
    effort: int = 0  # 1 for a setting, 2 for code, 3 for a redesign, 4 where the cause is still to be found
    gain_only: bool = False  # it is under its rule's thresholds and said only for its gain, so no check fails on it
    saves_per_day: float | None = None  # with the setting `gpu-hour-price`
    speedup_range: tuple[float, float] | None = None  # low and high, for what the profiler's own cost leaves open
    job: int | None = None  # its job's position in `jobs`
    urgency: int = 0  # above 0 if it may be behind every other finding, as a damaged file or a crash is


def by_importance(finding: Finding) -> tuple[int, int]:
    """Sorts urgent findings first, then by severity, then by the time at stake."""
    return -finding.urgency or SEVERITIES.index(finding.severity), -finding.at_stake_ns


class StepSummary(Struct, kw_only=True):
    """`count` includes idle steps; the times cover working steps, or the whole window if there are no steps."""

    pid: int | None = None
    marker: str | None = None
    inferred: bool = False
    count: int = 0
    idle: int = 0
    median_ns: int | None = None
    gpu_idle_ns: int | None = 0
    breakdown_ns: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PARTS, 0))
    unknown: list[str] = []
    steady: int = 0
    warmup: int = 0
    unrecorded: int = 0
    steady_median_ns: int | None = None
    steady_breakdown_ns: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PARTS, 0))
    backlog_ns: int = 0
    backlog_call: str | None = None  # the blocking call from which it is inferred, where no earlier work was recorded
    cycle_steps: int | None = None
    cycle_ns: int | None = None
    unprofiled_ns: int | None = None  # a step with no profiler on, where `record` or `Capture` timed one

    @property
    def working(self) -> int:
        return self.count - self.idle

    @property
    def working_ns(self) -> int:
        return sum(self.breakdown_ns.values())


class ProcessSummary(Struct, kw_only=True):
    pid: int | None
    rank: int | None
    devices: list[int]
    counts: dict[str, int]
    steps: StepSummary


class KernelTotal(Struct):
    name: str
    count: int
    total_ns: int


class Share(Struct):
    """A module, a function or a phase, with its time and its share of the whole."""

    name: str
    total_ns: int
    share: float


class OperatorTotal(Struct):
    name: str
    input_dims: list[list[int]] | None
    total_ns: int
    share: float
    tflops_per_s: float | None
    bound: str | None
    efficiency: float | None


class Holder(Struct):
    """One kind of piece on the critical path, with the names that hold most of it and their own shares of the step."""

    kind: str
    share: float
    names: list[str]
    shares: list[float] = []


class Gap(Struct):
    """A stretch in which the GPU had nothing to do, and what the host spent most of it in."""

    start_ns: int
    duration_ns: int
    host: str | None
    host_ns: int


class ServingPhase(Struct):
    """The steady steps of one phase. `requests` is the median batch."""

    phase: str
    steps: int
    median_ns: int
    requests: int | None
    tokens_per_s: float | None
    total_ns: int = 0


class BetweenTokens(Struct):
    """The time from one decode step's end to the next's. `cause` is what most of the slowest have in common."""

    median_ns: int
    p99_ns: int
    cause: str | None


class TimerTotal(Struct):
    name: str
    count: int
    total_ns: int
    median_ns: int
    p99_ns: int
    median_first_item_ns: int | None


class MemoryHolder(Struct):
    """The bytes that one function's allocations hold at the peak. A null function is not known."""

    function: str | None
    bytes: int


class MemorySummary(Struct, kw_only=True):
    """A snapshot's fullest device, in bytes as they were requested."""

    device: int
    peak_bytes: int
    earlier_bytes: int  # of the peak, allocated before recording began
    allocated_bytes: int  # at the end, as is the next
    reserved_bytes: int
    holders: list[MemoryHolder]


class TraceSummary(Struct, kw_only=True):
    path: str
    format: str
    rank: int | None = None
    world_size: int | None = None
    role: str | None = None
    complete: bool = True
    quick: bool = False
    frameworks: list[str] = []
    gpus: list[str] = []
    duration_ns: int = 0
    counts: dict[str, int] = {}
    untimed: dict[str, int] = {}
    kernel_time_ns: int = 0
    gpu_busy_ns: int = 0
    copy_bytes: dict[str, int] = {}
    top_kernels: list[KernelTotal] = []
    steps: StepSummary = field(default_factory=StepSummary)
    processes: list[ProcessSummary] = []
    findings: list[Finding] = []
    format_title: str = ""
    has_cost: bool = False  # whether it was judged for cost and predictions too
    is_timed: bool = True  # False where its times say nothing about a step
    has_timeline: bool = True
    step_kernel_time_ns: int = 0
    flops: int | None = None
    mfu: float | None = None
    held_by: list[Holder] = []
    longest_gap: Gap | None = None
    top_operators: list[OperatorTotal] = []
    top_modules: list[Share] = []
    top_functions: list[Share] = []
    serving: list[ServingPhase] = []
    phases: list[Share] = []
    timers: list[TimerTotal] = []
    hints: list[str] = []
    plan: list[PlannedFix] = []
    step_candidates: list[str] = []  # where no steps are found, or one holds the loop: patterns to try with --step
    min_gain: float = 0.05
    offloads: bool = False  # whether its `offload` is more than copies of batches and results
    memory: MemorySummary | None = None
    label: str = ""  # what tells it from the other inputs, where its name does not
    commit: str | None = None  # which `traceql record` stores
    on_cpu: bool = False
    between_tokens: BetweenTokens | None = None
    job: int | None = None  # its job's position in `jobs`


class JobSummary(Struct, kw_only=True):
    """Ranks that ran together. Times are means for one rank and one step; a process with no rank is null."""

    ranks: list[int | None]
    step_ns: int | None
    clock_offsets_ns: list[int]
    unmatched: int  # rows of `collective_calls` that are part of no call
    plan: list[PlannedFix] = []
    calls: int = 0
    transfer_ns: int = 0
    wait_ns: int = 0
    has_all_ranks: bool = True  # otherwise `transfer_ns` is an upper bound
    is_replayed: bool = False  # whether enough is matched for gains to be the job's
    paths: list[str] = []
    held_by: list[Holder] = []


class FileError(Struct):
    path: str
    message: str


class Failure(Struct):
    """One reason why `check` did not pass. `path` is null if it concerns a job as a whole."""

    path: str | None
    check: str
    message: str
    fix: str


class Report(Struct, kw_only=True):
    """What `inspect --json` and `check --json` print. `passed` is null for `inspect`."""

    schema_version: int = SCHEMA_VERSION
    traces: list[TraceSummary]
    findings: list[Finding] = []
    errors: list[FileError] = []
    passed: bool | None = None
    failures: list[Failure] = []
    skipped: list[FileError] = []
    advice: list[str] = []
    jobs: list[JobSummary] = []


class Option(Struct):
    """One line of the menu; `change` is as on the command line."""

    change: str
    after_ns: int
    speedup: float | None
    bottleneck: str | None
    rule: str | None = None  # whose remedy it is
    cause: str | None = None
    saves_per_day: float | None = None
    speedup_range: tuple[float, float] | None = None
    fits: bool | None = None  # for another GPU, if memory was recorded


class PhaseGain(Struct):
    """What a change does to a server's steps of one phase or, where `phase` is null, to its mean step."""

    phase: str | None
    before_ns: int
    after_ns: int
    speedup: float | None


class MemoryForecast(Struct, kw_only=True):
    """The fullest device's allocated bytes. What needs a capacity is null where none is known."""

    peak_bytes: int
    recorded_peak_bytes: int
    capacity_bytes: int | None = None
    fits: bool | None = None
    largest_batch: float | None = None  # the largest factor that fits


class WhatIfReport(Struct, kw_only=True):
    """What `whatif --json` prints. `method` is `replay`, `arithmetic` for a log, or `memory` for a snapshot."""

    schema_version: int = SCHEMA_VERSION
    path: str
    method: str
    change: str
    before_ns: int
    after_ns: int
    speedup: float | None
    bottleneck: str | None
    held_by: list[Holder] = []
    steps: int = 0
    ranks: int = 1
    phase: str | None = None
    menu: list[Option] = []
    warnings: list[str] = []
    saves_per_day: float | None = None
    speedup_range: tuple[float, float] | None = None
    phases: list[PhaseGain] = []  # where a server has several
    throughput: float | None = None  # work a second, over today's
    memory: MemoryForecast | None = None
    cost_per_day: float | None = None  # with `gpu-hour-price`: today's cost of a day's work
    same_work_cost: float | None = None  # what that work would cost after the change, at the same hourly price
    break_even_price: float | None = None  # the hourly price at which another GPU would cost as much for it
