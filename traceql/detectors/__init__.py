"""The rules. Each module here is one: named after it, and documented by its docstring.

A rule defines any of `check_trace(analysis)`, `check_process(analysis, process)` and `check_job(job)`, each yielding
findings. Modules whose names start with an underscore are shared parts.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from traceql.model.errors import UsageError
from traceql.model.summary import Finding, by_importance

if TYPE_CHECKING:
    from traceql.analysis.jobs.grouping import Job
    from traceql.analysis.trace import Analysis


@cache
def rule_names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")


def require_rule(rule: str) -> None:
    if rule not in rule_names():
        raise UsageError(f"There is no rule {rule!r}; choose from {', '.join(rule_names())}.")


def _module(rule: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{rule.replace('-', '_')}")


def explanation(rule: str) -> str:
    """In Markdown; the first line is a summary."""
    require_rule(rule)
    return (_module(rule).__doc__ or "").strip()


def _run(check: str, *subjects: object) -> list[Finding]:
    checks = (getattr(_module(rule), check, None) for rule in rule_names())
    return [finding for function in checks if function for finding in function(*subjects)]


def trace_findings(analysis: "Analysis") -> list[Finding]:
    findings = _run("check_trace", analysis)
    for process in analysis.processes:
        findings += _run("check_process", analysis, process)
    return sorted(findings, key=by_importance)


def job_findings(job: "Job") -> list[Finding]:
    return sorted(_run("check_job", job), key=by_importance)
