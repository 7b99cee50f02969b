from typing import Annotated

import typer


def _complete(prefix: str) -> list[str]:
    from traceql.detectors import rule_names

    return [rule for rule in rule_names() if rule.startswith(prefix)]


def explain(rule: Annotated[str | None, typer.Argument(metavar="[RULE]", autocompletion=_complete)] = None) -> None:
    """Explain a rule, or list them all."""
    from rich.markdown import Markdown

    from traceql.detectors import explanation, rule_names
    from traceql.reports.terminal import Screen

    screen = Screen()
    if rule is None:
        for name in rule_names():
            screen.paragraph(explanation(name).partition("\n")[0], name.ljust(23), "bold")
    elif screen.console.is_terminal:
        screen.console.print(Markdown(f"**{rule}**: {explanation(rule)}"), width=screen.width)
    else:
        print(f"# {rule}\n\n{explanation(rule)}")
