from traceql.cli import shared


def steps(
    path: shared.OnePath, json: shared.Json = False, step: shared.Step = None, no_cache: shared.NoCache = False
) -> None:
    """List the steps, with idle, warm-up and outlier ones marked."""
    from traceql.analysis.digest import digest
    from traceql.reports import phrases
    from traceql.reports.terminal import Screen
    from traceql.reports.text_tables import steps_text

    analysis = shared.analyse(path, step, no_cache, launch_shapes=False)
    if json:
        shared.print_json(analysis.steps.to_dicts())
        return
    screen = Screen()
    screen.paragraph(phrases.steps(digest(analysis, findings=[]).summary))
    if analysis.steps.height:
        steps_text(screen, analysis.steps)
