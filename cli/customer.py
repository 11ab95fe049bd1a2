"""`tokenpace customer`: plans, limits, caps, grants and usage."""

import json
import sys
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tokenpace.limiter import Balance, Erasure, Limiter
    from tokenpace.limiter.ledger import Spend

app = typer.Typer(help="Show and change customers' budgets, and export their usage.", no_args_is_help=True)

Customer = Annotated[str, typer.Argument(help="The customer's id.")]
Entitlement = Annotated[str | None, typer.Option("--entitlement", "-e", help="Needed if the plan has several.")]
ExpiresIn = Annotated[str | None, typer.Option(help='A duration such as "12h" or "30d". Without it, never.')]
Member = Annotated[str | None, typer.Option(help="One user inside the customer.")]
WarnAt = Annotated[
    list[float] | None, typer.Option(help="A share of the cap, such as 0.8, that gives a warning event.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Day = Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A day, itself included.")]


class Format(StrEnum):
    csv = "csv"
    json = "json"


class Period(StrEnum):
    day = "day"
    month = "month"
    total = "total"


@app.command()
def show(customer: Customer, member: Member = None, as_json: AsJson = False) -> None:
    """Show a customer's plan, use, holds, grants and spend, and the members who have used the most."""
    limiter = _limiter()
    balances, spend = limiter.ledger.balances(customer), limiter.spend(customer)
    known = limiter.ledger.exists(customer)
    members = limiter.members(customer) if member is None else limiter.ledger.balances(customer, member=member)
    if as_json:
        lists = {"entitlements": [each._asdict() for each in balances], "members": [each._asdict() for each in members]}
        _print_json({"customer": customer, "known": known, **lists, "spend": spend._asdict()})
        return
    _print_balances([*balances, *members])
    _print_spend(spend)
    if not known:
        typer.echo(f"{customer!r} has not been seen yet; this is what a new customer gets.")


@app.command("list")
def list_customers(
    search: Annotated[str, typer.Option(help="Only ids that contain this.")] = "",
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the customers who have used the most in their current period."""
    balances = _limiter().ledger.top_customers(top, search)
    if as_json:
        _print_json([each._asdict() for each in balances])
    else:
        _print_balances(balances)


@app.command()
def plan(customer: Customer, plan: Annotated[str, typer.Argument(help="A plan in the configuration.")]) -> None:
    """Move a customer to a plan. What they have used goes with them."""
    limiter = _limiter()
    limiter.set_plan(customer, plan)
    _print_balances(limiter.ledger.balances(customer))


@app.command()
def limit(
    customer: Customer,
    value: Annotated[int | None, typer.Argument(help="The limit, in the entitlement's units.")] = None,
    entitlement: Entitlement = None,
    member: Member = None,
    expires_in: ExpiresIn = None,
    clear: Annotated[bool, typer.Option("--clear", help="Go back to the plan's limit.")] = False,
) -> None:
    """Give one customer, or one of their members, a limit in place of the plan's."""
    if clear == (value is not None):
        raise typer.BadParameter("give either a value or --clear")
    limiter = _limiter()
    limiter.set_limit(customer, entitlement, value, expires_in=expires_in, member=member)
    _print_balances([limiter.balance(customer, entitlement, member=member)])


@app.command()
def grant(
    customer: Customer,
    amount: Annotated[int, typer.Argument(help="The credit, in the entitlement's units.")],
    entitlement: Entitlement = None,
    expires_in: ExpiresIn = None,
    key: Annotated[str | None, typer.Option(help="Such as a payment's id. Each key grants once.")] = None,
) -> None:
    """Add credit that is used after the plan's room."""
    limiter = _limiter()
    if not limiter.grant(customer, entitlement, amount, expires_in=expires_in, key=key):
        typer.echo(f"Key {key!r} has already been granted; nothing was added.")
    _print_balances([limiter.balance(customer, entitlement)])


@app.command()
def cap(
    customer: Customer,
    usd: Annotated[float | None, typer.Argument(help="The most that their calls may cost in a period.")] = None,
    reset: Annotated[str, typer.Option(help="daily, weekly, monthly:N or never.")] = "monthly:1",
    warn_at: WarnAt = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the cap.")] = False,
) -> None:
    """Cap what one customer's calls may cost."""
    if clear == (usd is not None):
        raise typer.BadParameter("give either an amount of USD or --clear")
    limiter = _limiter()
    limiter.set_cap(customer, usd, reset=reset, warn_at=warn_at or ())
    _print_spend(limiter.spend(customer))


@app.command()
def cap_all(
    usd: Annotated[float | None, typer.Argument(help="The most that all calls may cost in a period.")] = None,
    reset: Annotated[str | None, typer.Option(help="daily, weekly, monthly:N (default monthly:1) or never.")] = None,
    warn_at: WarnAt = None,
    clear: Annotated[bool, typer.Option("--clear", help="Go back to the configuration's cap.")] = False,
) -> None:
    """Show or set the cap on the whole deployment."""
    if clear and usd is not None:
        raise typer.BadParameter("give either an amount of USD or --clear")
    if (reset is not None or warn_at) and usd is None:
        raise typer.BadParameter(f"{'--warn-at' if warn_at else '--reset'} needs an amount of USD")
    limiter = _limiter()
    if clear or usd is not None:
        limiter.set_deployment_cap(usd, reset=reset or "monthly:1", warn_at=warn_at or ())
    _print_spend(limiter.spend())


@app.command()
def export(
    customer: Annotated[str | None, typer.Argument(help="Without it, every customer.")] = None,
    since: Day = None,
    until: Day = None,
    by: Annotated[Period, typer.Option(help="The period of a row.")] = Period.month,
    group_by: Annotated[
        list[str] | None, typer.Option(help="member, or a key in export_tags. Repeat for more.")
    ] = None,
    format: Annotated[Format | None, typer.Option(help="CSV, unless the output's name ends in .json.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", dir_okay=False, help="A file to write.")] = None,
) -> None:
    """Export usage, cost, revenue and margin by customer, model and period."""
    from tokenpace.limiter.ledger.export import write_csv, write_json

    groups = list(dict.fromkeys(group_by or ()))
    rows = _limiter().export(
        customer,
        since=since.date() if since else None,
        until=until.date() if until else None,
        by=by.value,
        group_by=groups,
    )
    as_json = format is Format.json if format else output is not None and output.suffix == ".json"
    write = write_json if as_json else write_csv
    if output is None:
        write(rows, sys.stdout, groups)
        return
    if output.exists() and not output.is_file():
        raise typer.BadParameter(f"{output} is not a regular file; leave out --output to write to standard output")
    # Written beside its place and then moved, so that an export that fails half-way cannot pass for a whole one.
    partial = output.with_name(f"{output.name}.partial")
    try:
        # Excel needs the byte-order mark to read a CSV file as UTF-8.
        with partial.open("w", encoding="utf-8" if as_json else "utf-8-sig", newline="") as file:
            write(rows, file, groups)
        partial.replace(output)
    except OSError as error:
        raise typer.BadParameter(f"cannot write {output}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@app.command()
def erase(
    customer: Customer,
    keep_usage: Annotated[bool, typer.Option("--keep-usage", help="Keep the export's rows, for invoices.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Remove a customer's tasks, prompts, results, estimates, members and books. It cannot be undone."""
    limiter = _limiter()
    if not yes:
        _print_erasure(
            f"Erasing {customer!r} will remove", limiter.erase(customer, keep_usage=keep_usage, dry_run=True)
        )
        typer.confirm("This cannot be undone. Erase them?", abort=True)
    _print_erasure(f"Erased {customer!r}, and removed", limiter.erase(customer, keep_usage=keep_usage))


@app.command()
def consumers(remove: Annotated[str | None, typer.Option(help="Stop keeping events for this one.")] = None) -> None:
    """Show how far behind each consumer of billing events is."""
    events = _limiter().events
    if remove is not None and not events.remove(remove):
        raise typer.BadParameter(f"no consumer is named {remove!r}")
    lines = [f"{name}: {unread:,} unread" for name, unread in events.unread().items()]
    typer.echo("\n".join(lines) or "No consumer is registered.")


def _limiter() -> "Limiter":
    from tokenpace.limiter import Limiter

    return Limiter.from_config()


def _print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2, ensure_ascii=False))


def _print_erasure(opening: str, found: "Erasure") -> None:
    counts = {
        "tasks that have not ended, with their prompts": found.tasks,
        "results": found.results,
        "meters, with their limits, grants and cap": found.meters,
        "members": found.members,
        "learned estimates": found.estimates,
        "usage rows, whose figures stay in the totals under (erased)": found.usage_rows,
        "events that no consumer waits for": found.events,
    }
    typer.echo("\n".join([f"{opening}:", *(f"{count:>9,}  {what}" for what, count in counts.items())]))
    if found.open_holds:
        typer.echo(f"{found.open_holds:,} open calls are charged to (erased).")
    if found.unread_events:
        typer.echo(
            f"{found.unread_events:,} events stay, since a consumer has yet to read them. Erase again once it has."
        )


def _print_spend(spend: "Spend") -> None:
    cap = "No cap" if spend.cap_usd is None else f"Cap ${spend.cap_usd:,.4f}"
    typer.echo(f"{cap}: ${spend.used_usd:,.4f} used, ${spend.held_usd:,.4f} held; resets {_when(spend.resets_at)}")


def _print_balances(balances: "list[Balance]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    names = [Column(name, overflow="fold") for name in ("Customer", "Plan", "Entitlement")]
    figures = [Column(name, justify="right", overflow="fold") for name in ("Used", "Held", "Limit", "Grants")]
    table = Table(*names, *figures, "Resets", box=None, pad_edge=False)
    for each in balances:
        limit = "none" if each.limit is None else f"{each.limit:,}" + ("" if each.mode == "hard" else f" {each.mode}")
        amounts = f"{each.used:,}", f"{each.held:,}", limit, f"{each.granted:,}"
        who = each.customer if each.member is None else f"  member {each.member}"
        table.add_row(who, each.plan or "-", each.entitlement, *amounts, _when(each.resets_at))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


def _when(epoch_s: float | None) -> str:
    return "never" if epoch_s is None else f"{datetime.fromtimestamp(epoch_s, UTC):%Y-%m-%d %H:%M} UTC"
