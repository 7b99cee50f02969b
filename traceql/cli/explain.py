from typing import Annotated

import typer

import traceql


def _complete(prefix: str) -> list[str]:
    return [rule for rule in traceql.explain() if rule.startswith(prefix)]


def explain(rule: Annotated[str | None, typer.Argument(metavar="[RULE]", autocompletion=_complete)] = None) -> None:
    """Explain a rule, or list them all."""
    from rich.markdown import Markdown  # these take 0.1 s, which `--help` does without

    from traceql.reports.terminal import Screen

    screen, texts = Screen(), traceql.explain(rule)
    if rule is None:
        for name, text in texts.items():
            screen.paragraph(text.partition("\n")[0], name.ljust(23), "bold")
    elif screen.console.is_terminal:
        screen.console.print(Markdown(f"**{rule}**: {texts[rule]}"), width=screen.width)
    else:
        print(f"# {rule}\n\n{texts[rule]}")
