"""Commands about accounts, and about what runs have used."""

from typing import Any, get_args

import attrs
import click

from exagent.blocking import Runtime
from exagent.cli import render
from exagent.cli.common import by_option, command, label_option, runtime, setting, store
from exagent.core.types.ledger import SHARED
from exagent.values.accounts import Account, Period, UsageRow
from exagent.values.budget import Budget
from exagent.values.errors import NotFound
from exagent.values.text import safe
from exagent.values.typed_text import count, moment_or_age


@command
@click.argument("name", required=False)
@click.option("--usd", metavar="DOLLARS")
@click.option("--tokens", type=count, metavar="N")
@click.option("--steps", type=count, metavar="N")
@click.option("--tool-calls", type=count, metavar="N")
@click.option("--effects", type=count, metavar="N")
@click.option("--per", type=click.Choice([*get_args(Period), "none"], case_sensitive=False))
@click.option("--replace", is_flag=True, help="Drop the limits that are not given.")
@by_option
def account(name: str | None, per: str | None, replace: bool, by: str, **limits: Any) -> None:
    """Show the accounts, or one of them. With limits or --per, create or change that one."""
    given = {field: limit for field, limit in limits.items() if limit is not None}
    is_change = bool(given or per or replace)
    if is_change and name is None:
        raise click.UsageError("Name the account to change.")
    if replace and not given:
        raise click.UsageError("--replace needs the limits that the account is to have.")
    with runtime(create=is_change) as rt:
        if name is None:
            found = rt.accounts()
        elif is_change:
            period: Any = {"per": None if per == "none" else per} if per else {}
            old = _limit_of(rt, name)
            limit = attrs.evolve(Budget() if replace else old or Budget(), **given)
            found = [rt.set_account(name, limit, by=by, **period)]
            if old is None:
                click.echo(safe(f"Created a new account, {name!r}."), err=True)
        else:
            found = [rt.account(name)]
    if setting("json"):
        render.print_json(found if name is None else found[0])
    elif found:
        headers = ["account", "of", "limit", "spent", "reserved", "per", "resets"]
        render.print_table(headers, [row for each in found for row in _rows_of(each)])
    else:
        click.echo("There are no accounts.")


@command
@click.option(
    "--by",
    "groups",
    multiple=True,
    metavar="GROUP",
    help="namespace, agent, day, model or label:NAME. Give several with commas.",
)
@click.option("--since", type=moment_or_age, metavar="DATE|AGE", help="Such as 2027-01-01 or 30d.")
@click.option("--until", type=moment_or_age, metavar="DATE|AGE", help="The first day to leave out.")
@label_option
def usage(groups: list[str], **filters: Any) -> None:
    """Add up what runs have used. It covers every namespace, unless one is named."""
    by = [each.strip() for given in groups for each in given.split(",") if each.strip()]
    by = list(dict.fromkeys(by or ["namespace", "agent"]))
    with store() as opened, Runtime(opened) as whole:
        rt = whole.scoped(setting("namespace")) if setting("namespace") else whole
        rows = rt.usage(by=by, **filters)
        is_elsewhere = not rows and rt is not whole and whole.usage(**filters)
    if setting("json"):
        render.print_json(rows)
    elif rows:
        headers = [*by, "runs", "steps", "tool calls", "tokens", "cost"]
        render.print_table(headers, [_usage_row(row, by) for row in rows])
    else:
        click.echo("Nothing was used.")
    if is_elsewhere:
        click.echo("Other namespaces have usage: leave out --namespace to see it.", err=True)


def _limit_of(rt: Runtime, name: str) -> Budget | None:
    try:
        return rt.account(name).limit
    except NotFound:
        return None


def _rows_of(it: Account) -> list[list[str]]:
    fields = [field for field in SHARED if getattr(it.limit, field) is not None] or ["usd"]
    resets = f"{it.resets_at:%Y-%m-%d %H:%M}Z" if it.resets_at else ""
    return [
        [
            it.name,
            field,
            *(_amount(getattr(part, field)) for part in (it.limit, it.spent, it.reserved)),
            it.per or "",
            resets,
        ]
        for field in fields
    ]


def _amount(value: object) -> str:
    return "none" if value is None else f"{value:,}" if type(value) is int else f"${value:f}"


def _usage_row(row: UsageRow, by: list[str]) -> list[str]:
    used, fields = row.usage, (each.lower().partition(":")[0] for each in by)
    counts = (row.runs, used.steps, used.tool_calls, used.tokens)
    groups = (str(getattr(row, it) or ("(tools)" if it == "model" else "(none)")) for it in fields)
    return [*groups, *map(_amount, counts), render.cost_text(used)]


COMMANDS = [account, usage]
