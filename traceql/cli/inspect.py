from traceql.cli import shared


def inspect(
    paths: shared.Paths,
    json: shared.Json = False,
    markdown: shared.Markdown = False,
    step: shared.Step = None,
    engine: shared.Engine = "local",
    address: shared.Address = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Say what is wrong with a capture, and where its step goes.

    Exits 0 with or without findings, and 2 if anything is unreadable.
    """
    from traceql.running.engines import Reading
    from traceql.api.inspection import inspect_paths
    from traceql.model.settings import load_settings

    shared.at_most_one(json=json, markdown=markdown)
    with shared.progress_bar() as progress:
        reading = Reading(cache=not no_cache, engine=engine, address=address, progress=progress)
        result = inspect_paths(paths, load_settings(step=step), reading)
    if json:
        shared.print_json(result._report)
    elif markdown:
        print(result.to_markdown(), end="")
    else:
        from traceql.reports.terminal import Screen
        from traceql.reports.text import inspection_text

        inspection_text(Screen(), result._report)
    if step and result.traces and not any(trace.steps.count for trace in result.traces):
        shared.complain(
            f"No range matches --step {step!r}; list them with: traceql query PATH 'select distinct name from ranges'"
        )
    shared.exit_if_unreadable(result._report)
