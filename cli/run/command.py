"""`tokenpace run`: a resumable bulk run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

_PROMPT, _MODEL, _RESUME = "Prompt", "Model and money", "Resuming"


class Changed(StrEnum):
    stop = "stop"
    redo = "redo"
    keep = "keep"


def run(
    source: Annotated[Path, Argument(metavar="IN", help="A JSONL, Gemini Batch or CSV file, or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The results file, with one JSON line for each key.")],
    template: Annotated[
        str | None, Option(help="The prompt, with fields such as {text}.", rich_help_panel=_PROMPT)
    ] = None,
    template_file: Annotated[Path | None, Option(help="The template, in a file.", rich_help_panel=_PROMPT)] = None,
    key: Annotated[
        str | None, Option(help="The field that names a row; else key, else id.", rich_help_panel=_PROMPT)
    ] = None,
    system: Annotated[str | None, Option(help="The system instruction.", rich_help_panel=_PROMPT)] = None,
    system_file: Annotated[Path | None, Option(help="The same, in a file.", rich_help_panel=_PROMPT)] = None,
    schema: Annotated[Path | None, Option(help="A JSON Schema file for the answers.", rich_help_panel=_PROMPT)] = None,
    max_output_tokens: Annotated[
        int | None, Option(min=1, help="The most that one answer may use.", rich_help_panel=_PROMPT)
    ] = None,
    generation: Annotated[
        str | None, Option(help='More settings as JSON: {"temperature": 0}.', rich_help_panel=_PROMPT)
    ] = None,
    model: Annotated[str | None, Option(help="Else the configuration's default.", rich_help_panel=_MODEL)] = None,
    tpm: Annotated[
        int | None, Option(min=1, help="The model's quota, in place of a configuration file.", rich_help_panel=_MODEL)
    ] = None,
    customer: Annotated[str | None, Option(help="Whose budget pays.", rich_help_panel=_MODEL)] = None,
    entitlement: Annotated[
        str | None, Option(help="Needed if the customer's plan has several.", rich_help_panel=_MODEL)
    ] = None,
    max_cost: Annotated[
        float | None, Option(metavar="USD", help="Stop at this sum, with earlier runs'.", rich_help_panel=_MODEL)
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Forecast tokens, time and cost; send nothing.", rich_help_panel=_MODEL)
    ] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Also send the rows that failed before.", rich_help_panel=_RESUME)
    ] = False,
    changed: Annotated[
        Changed, Option(help="What to do if an answered row's request has changed.", rich_help_panel=_RESUME)
    ] = Changed.stop,
) -> None:
    """Send every row of IN, and write one result for each. Run it again to resume.

    Exit code: 0 all rows succeeded, 1 some did not, 2 an error, 3 stopped by cost or budget, 130 interrupted.
    """
    from tokenpace.cli.run import options, session
    from tokenpace.tasks.bulk import Job

    instruction = options.text_or_file("--system", system, system_file)
    job = Job(
        source,
        output,
        template=options.text_or_file("--template", template, template_file),
        key=key,
        model=model,
        config=options.generation_config(generation, instruction, schema, max_output_tokens),
        customer=customer,
        entitlement=entitlement,
        max_cost=max_cost,
        retry_failed=retry_failed,
        changed=changed.value,
    )
    settings = options.settings_for(model, tpm)
    raise typer.Exit((session.forecast if dry_run else session.execute)(job, settings))
