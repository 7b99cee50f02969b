"""The small results that a trace reduces to. `Report` is what `--json` prints. Nothing here needs Polars."""

from typing import Any, Literal

from msgspec import Struct, field

Format = Literal["chrome", "nsys", "log"]
Severity = Literal["error", "warning", "note"]
Verdict = Literal["faster", "slower", "same", "unsure"]

SCHEMA_VERSION = 1
PARTS = ("compute", "communication", "weight_sync", "offload", "data", "other")
COUNTED = ("kernels", "copies", "memsets", "graphs", "api_calls", "ranges", "ops", "memory", "timers")
DIRECTIONS = ("h2d", "d2h", "d2d", "p2p", "h2h")
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Finding(Struct, kw_only=True):
    """What is wrong, the numbers that show it, and what to change."""

    rule: str
    severity: Severity
    cause: str | None = None
    pid: int | None = None
    message: str
    evidence: dict[str, Any] = {}
    fix: str
    at_stake_ns: int = 0


def by_importance(finding: Finding) -> tuple[int, int]:
    """Damage to the file goes first of all, since it may be behind every other finding."""
    return -1 if finding.cause == "damaged-file" else SEVERITIES.index(finding.severity), -finding.at_stake_ns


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


class TraceSummary(Struct, kw_only=True):
    path: str
    format: Format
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

    @property
    def paths(self) -> list[str]:
        return [trace.path for trace in self.traces] + [error.path for error in self.errors]


class CollectiveRun(Struct, array_like=True):
    """One process's collectives of one kind and group within one step."""

    group: str | None
    kind: str
    step: str | None
    bytes: int | None
    durations_ns: list[int]


class ProcessDetail(Struct):
    """What job analysis needs of a process beyond its summary. Each field has a size limit."""

    step_ns: list[int | None]  # null for an idle step
    own_ns: list[int | None]  # the same without communication, which evens out the ranks
    collectives: bytes  # MessagePack of list[CollectiveRun], to stay small in a parent that holds every rank
    collective_span_ns: int


class Digest(Struct):
    """All that is kept of one file."""

    summary: TraceSummary
    details: list[ProcessDetail] = []  # in the order of `summary.processes`
    steady_median_ns: int | None = None  # as `compare` takes it
    period_ns: tuple[int, int] | None = None  # Unix time
    kernel_matches: dict[str, str | None] = {}  # for each pattern asked about, a kernel that it matches


class KernelChange(Struct):
    """A kernel's time per step in two runs."""

    name: str
    change: Literal["grew", "shrank", "came", "went"]
    before_ns: int
    after_ns: int


class RunSummary(Struct, kw_only=True):
    """One side of a comparison: its steady working steps."""

    path: str
    format: Format
    gpus: list[str]
    steps: int
    warmup_steps: int
    median_ns: int | None
    breakdown_ns: dict[str, int]
    unknown: list[str]


class ComparisonReport(Struct, kw_only=True):
    """What `compare --json` prints. Times are per step."""

    schema_version: int = SCHEMA_VERSION
    before: RunSummary
    after: RunSummary
    speedup: float | None
    interval: tuple[float, float] | None
    verdict: Verdict
    reason: str
    breakdown_delta_ns: dict[str, int]
    kernels: list[KernelChange]
    findings_fixed: list[Finding]
    findings_new: list[Finding]
    warnings: list[str]
