"""Everything under `[tool.traceql]`. The settings page in docs/ is generated from this."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from traceql.model.errors import UsageError

Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Patterns = tuple[str, ...]


def _doc(text: str) -> Meta:
    return Meta(description=text)


class _Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="kebab"):
    pass


class Thresholds(_Section, frozen=True):
    idle_gpu_share: Annotated[Share, _doc("An idle step keeps the GPU busy for less than this share")] = 0.05
    idle_gap_steps: Annotated[Amount, _doc("A pause between work markers is an idle step if this many steps long")] = 5
    idle_gap_ms: Annotated[Amount, _doc("The least length of such a pause")] = 10
    idle_steps: Annotated[Count, _doc("`idle-spin`, `idle-window`: idle steps needed")] = 3
    idle_step_share: Annotated[Share, _doc("`idle-spin`: scattered idle steps as a share of all steps")] = 0.2
    idle_time_share: Annotated[Share, _doc("`idle-spin`: share of the time that makes it a warning")] = 0.5
    offload_share: Annotated[Share, _doc("`offload-dominated`: share that dominates a step or a run")] = 0.5
    offload_partial_share: Annotated[Share, _doc("The share of a run that suffices with dominated steps")] = 0.2
    offload_steps: Annotated[Count, _doc("How many dominated steps that takes")] = 2
    offload_turns: Annotated[Count, _doc("With no steps: turns of copies and kernels for a warning")] = 10
    offload_cause_share: Annotated[Share, _doc("Share of the offload that a mechanism needs to be its cause")] = 0.1
    round_trip_share: Annotated[Share, _doc("`round-trip`: the lesser direction's bytes over the greater's")] = 0.25
    lost_tail_share: Annotated[Share, _doc("`incomplete-capture`: tail of launches without GPU records")] = 0.1
    unfinished_share: Annotated[Share, _doc("`incomplete-capture`: unfinished records allowed, over kernels")] = 0.01
    graph_share: Annotated[Share, _doc("`graphs-hide-kernels`: share of GPU time")] = 0.1
    weight_sync_share: Annotated[Share, _doc("`weight-sync`: share of working time")] = 0.1
    data_share: Annotated[Share, _doc("`data-loader`: share of working time")] = 0.15
    communication_share: Annotated[Share, _doc("`exposed-communication`: share of working time")] = 0.2
    gpu_idle_share: Annotated[Share, _doc("`host-bound`: share of working time with the GPU idle")] = 0.5
    gpu_idle_ms: Annotated[Amount, _doc("`host-bound`: the least idle time worth a finding")] = 1
    launch_gap_us: Annotated[Amount, _doc("`launch-bound`: gaps shorter than this are launch overhead")] = 200
    straggler_collectives: Annotated[Count, _doc("`straggler`: matched collectives needed")] = 10
    straggler_share: Annotated[Share, _doc("`straggler`: share of them in which one rank is last")] = 0.8
    straggler_cost_share: Annotated[Share, _doc("`straggler`: share of the others' time that it costs")] = 0.1
    outlier_ratio: Annotated[Amount, _doc("A warm-up or outlier step is this many times off the median")] = 1.25
    compare_steps: Annotated[Count, _doc("`compare`: steady steps needed on each side for a verdict")] = 3
    compare_change: Annotated[Share, _doc("`compare`: the least change called faster or slower")] = 0.02
    compare_same: Annotated[Share, _doc("`compare`: `same` needs the interval this close to 1")] = 0.05


class Names(_Section, frozen=True):
    pass_marker: Annotated[Patterns, _doc("Opens every trip round the loop, working or not")] = ()
    work_marker: Annotated[Patterns, _doc("Marks a forward step")] = ()
    sleep: Annotated[Patterns, _doc("Moves state off the GPU")] = ()
    wake: Annotated[Patterns, _doc("Brings it back")] = ()
    offload: Annotated[Patterns, _doc("Any other offload")] = ()
    weight_sync: Annotated[Patterns, _doc("Pushes weights to an inference engine")] = ()
    data: Annotated[Patterns, _doc("Waits for a batch")] = ()
    collective: Annotated[Patterns, _doc("A kernel that communicates")] = ()


class Settings(_Section, frozen=True):
    step: Annotated[str | None, _doc("Regular expression for the range that opens each step")] = None
    exclude: Annotated[Patterns, _doc("`check`: globs of files to leave out")] = ()
    min_kernels: Annotated[Count, _doc("`check`: kernels that each trace must hold")] = 1
    require_kernel: Annotated[Patterns, _doc("`check`: each must match a kernel's name")] = ()
    forbid_kernel: Annotated[Patterns, _doc("`check`: none may match a kernel's name")] = ()
    fail_on: Annotated[Patterns, _doc("`check`: rules that fail it whatever their severity")] = ()
    max_step_ms: Annotated[Amount | None, _doc("`check`: limit on the median working step")] = None
    baseline: Annotated[str | None, _doc("`check`: a file written by `--save-baseline`")] = None
    max_slowdown: Annotated[Amount, _doc("`check`: percent by which steps may exceed the baseline")] = 10
    thresholds: Thresholds = Thresholds()
    names: Names = Names()


_LISTS = {"exclude", "require-kernel", "forbid-kernel", "fail-on"}


def load_settings(**overrides: object) -> Settings:
    """The nearest `[tool.traceql]` from the working directory upwards, with the options that were given on top."""
    table = _project_table()
    table |= {key.replace("_", "-"): value for key, value in overrides.items() if value not in (None, [], ())}
    table |= {key: [table[key]] for key in _LISTS if isinstance(table.get(key), str)}
    if isinstance(table.get("names"), dict):
        table["names"] = {key: [value] if isinstance(value, str) else value for key, value in table["names"].items()}
    try:
        settings = msgspec.convert(_dashed(table), Settings)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        raise UsageError(f"Bad setting ({problem}); correct the option, or [tool.traceql] in pyproject.toml.") from None
    names = [pattern for patterns in msgspec.structs.astuple(settings.names) for pattern in patterns]
    for pattern in (settings.step or "", *settings.require_kernel, *settings.forbid_kernel, *names):
        check_pattern(pattern)
    return settings


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression ({error}); escape special characters.") from None


def _dashed(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): _dashed(value) if isinstance(value, dict) else value for key, value in table.items()}


def _project_table() -> dict[str, Any]:
    for directory in (Path.cwd(), *Path.cwd().parents):
        path = directory / "pyproject.toml"
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
        try:
            table = tomllib.loads(text).get("tool", {}).get("traceql") if "traceql" in text else None
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path} is not valid TOML ({error}); correct it.") from None
        if isinstance(table, dict):
            table = _dashed(table)
            if isinstance(table.get("baseline"), str):
                table["baseline"] = str(directory / table["baseline"])
            return table
    return {}
