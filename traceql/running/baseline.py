"""A small summary of a good run, made to be committed."""

from pathlib import Path

import msgspec

from traceql.analysis.jobs.pairing import Identity, identities
from traceql.detectors import rule_names
from traceql.model.digest import Digest, Timing
from traceql.model.errors import UsageError
from traceql.model.wording import printable

FORMAT_VERSION = 2
# Format 1 does not list its rules; these are what the release that wrote it had.
_RULES_OF_FORMAT_1 = (
    "data-loader empty-capture exposed-communication graphs-hide-kernels host-bound idle-spin incomplete-capture "
    "missing-rank offload-dominated straggler weight-sync"
)


class Reference(Timing, kw_only=True):
    """One process with GPU work. Format 1 has one for each trace, with no name and only the median."""

    name: str | None = None
    rank: int | None
    role: str | None
    process: int = 0
    gpus: list[str]
    warnings: list[str]

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.rank, self.role, self.process)


class _Version(msgspec.Struct):
    format_version: int


class Baseline(_Version):
    traces: list[Reference]
    rules: list[str] = msgspec.field(default_factory=_RULES_OF_FORMAT_1.split)


def baseline_text(digests: list[Digest], names: dict[str, str]) -> str:
    references = [
        Reference(
            **identity._asdict(),
            **msgspec.structs.asdict(digest.details[position].timing),
            gpus=digest.summary.gpus,
            warnings=sorted({finding.rule for finding in digest.summary.findings if finding.severity == "warning"}),
        )
        for identity, digest, position in identities(digests, names)
    ]
    return msgspec.json.format(msgspec.json.encode(Baseline(FORMAT_VERSION, references, rule_names()))).decode() + "\n"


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
