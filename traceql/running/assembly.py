"""Put the digests of many files together into one report."""

import msgspec

from traceql.model.settings import Settings
from traceql.model.summary import Digest, FileError, Finding, Report, by_importance


def assemble(results: list[Digest | FileError], settings: Settings) -> tuple[Report, list[Digest]]:
    digests = [result for result in results if isinstance(result, Digest)]
    if any(digest.summary.counts.get("kernels") for digest in digests):
        digests = [_excused(digest) if digest.summary.role == "frontend" else digest for digest in digests]
    report = Report(
        traces=[digest.summary for digest in digests],
        findings=_job_findings([digest for digest in digests if not digest.summary.quick], settings),
        errors=[result for result in results if isinstance(result, FileError)],
    )
    return report, digests


def _excused(digest: Digest) -> Digest:
    """A frontend has no kernels by design, which is no fault while its workers have some."""
    findings = [
        msgspec.structs.replace(finding, severity="note", fix="Nothing: the workers' traces have the kernels.")
        if finding.rule == "empty-capture" and finding.cause != "kernels-not-recorded"
        else finding
        for finding in digest.summary.findings
    ]
    return msgspec.structs.replace(digest, summary=msgspec.structs.replace(digest.summary, findings=findings))


def _job_findings(digests: list[Digest], settings: Settings) -> list[Finding]:
    if sum(len(digest.details) for digest in digests) < 2:
        return []
    from traceql.analysis.jobs.grouping import group_jobs
    from traceql.detectors import job_findings

    findings = [finding for job in group_jobs(digests, settings.thresholds) for finding in job_findings(job)]
    return sorted({finding.message: finding for finding in findings}.values(), key=by_importance)
