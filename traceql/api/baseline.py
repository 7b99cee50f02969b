"""A small summary of a good run, made to be committed."""

from pathlib import Path

import msgspec

from traceql.system.atomic import write_output
from traceql.model.errors import UsageError
from traceql.model.summary import Digest, TraceSummary
from traceql.model.wording import printable

FORMAT_VERSION = 1


class Reference(msgspec.Struct):
    rank: int | None
    role: str | None
    gpus: list[str]
    median_ns: int | None
    warnings: list[str]


class _Version(msgspec.Struct):
    format_version: int


class Baseline(_Version):
    traces: list[Reference]

    def reference_for(self, trace: TraceSummary) -> Reference:
        """The entry of the same role and rank; failing that, the nearest."""
        return max(self.traces, key=lambda one: (one.role == trace.role, one.rank == trace.rank, one.median_ns or 0))


def save_baseline(path: Path, digests: list[Digest]) -> None:
    references = [
        Reference(
            digest.summary.rank,
            digest.summary.role,
            digest.summary.gpus,
            digest.steady_median_ns,
            sorted({finding.rule for finding in digest.summary.findings if finding.severity == "warning"}),
        )
        for digest in digests
    ]
    write_output(path, msgspec.json.format(msgspec.json.encode(Baseline(FORMAT_VERSION, references))).decode() + "\n")


def read_baseline(path: str) -> Baseline:
    name = f"The baseline {printable(path)}"
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if msgspec.json.decode(text, type=_Version).format_version > FORMAT_VERSION:
            raise UsageError(f"{name} is in a newer format than this traceql reads; upgrade traceql.")
        if (baseline := msgspec.json.decode(text, type=Baseline)).traces:
            return baseline
    except OSError as error:
        raise UsageError(f"{name} cannot be read ({error.strerror}); write one with --save-baseline.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise UsageError(f"{name} is not one that traceql wrote; write it again with --save-baseline.")
