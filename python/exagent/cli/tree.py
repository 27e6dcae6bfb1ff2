"""Draws the nodes of a run as a tree, once or while it is running."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from exagent.cli.render import TREE_HEADERS, Rows, as_table, status_text
from exagent.values.errors import ExAgentError
from exagent.values.runs import NodeInfo, Run
from exagent.values.text import clip, safe


def tree_rows(run: Run[Any], most: int | None = 12) -> Rows:
    """Return a table row for each node of the run.

    At most `most` children of a node are drawn, and those that have not succeeded get priority.
    """
    children: dict[int | None, list[NodeInfo]] = defaultdict(list)
    for node in run.nodes:
        children[node.parent].append(node)

    def rows(node: NodeInfo, lead: str, indent: str) -> Iterator[list[str | Text]]:
        usage, below = node.usage, children[node.id]
        error = clip(node.error, 100) if node.error and not below else ""
        cost = "?" if usage.usd is None else f"${usage.usd}"
        figures = [f"{usage.seconds:.1f} s", f"{usage.tokens:,}", cost]
        yield [lead + node.label, status_text(node.status), *figures, error]
        ranked = sorted(below, key=lambda child: child.status == "succeeded")
        shown = sorted(ranked[:most], key=lambda child: child.id)
        rest = ranked[len(shown) :]
        for child in shown:
            last = child is shown[-1] and not rest
            yield from rows(
                child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  ")
            )
        if rest:
            counts = Counter(child.status for child in rest)
            summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
            yield [f"{indent}└─ {len(rest):,} more", "", "", "", "", summary]

    return list(rows(children[None][0], "", ""))


@contextmanager
def live_progress(read: Callable[[], Run[Any]]) -> Iterator[None]:
    """On a terminal, keep redrawing the run that `read` returns. The drawing is erased on exit."""
    console = Console(stderr=True, emoji=False, highlight=False, markup=False)
    if not console.is_terminal:
        yield
        return
    stopped = threading.Event()

    def keep_drawing() -> None:
        pause = 0.1
        while not stopped.wait(pause):
            started = time.monotonic()
            with suppress(ExAgentError):  # The run may not be stored yet.
                run = read()
                usage = run.usage
                table = as_table(TREE_HEADERS, tree_rows(run))
                table.caption = safe(
                    f"{run.id}: {run.status}, {usage.steps} steps, {usage.tool_calls} tool calls"
                )
                live.update(table, refresh=True)
            # Pause 20 times as long as drawing took, to leave the CPU to the run.
            pause = max(0.2, 20 * (time.monotonic() - started))

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        drawer = threading.Thread(target=keep_drawing, daemon=True)
        drawer.start()
        try:
            yield
        finally:
            stopped.set()
            drawer.join()
