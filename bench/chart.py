"""Draws each ratio as a bar that starts at parity."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.sampling import Ratio

WINS, LOSES = "#2b6cb0", "#c05621"


def draw(ratios: list[Ratio], path: Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for row, (_, _, times) in enumerate(ratios):
        axes.barh(row, times - 1, left=1, height=0.6, color=WINS if times >= 1 else LOSES)
        axes.text(max(times, 1) * 1.06, row, f"{times:.2f}", va="center", size=9)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set(xscale="log", xlim=(0.25, 32), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(ratios)), [ratio.work for ratio in ratios], size=9)
    axes.set_xlabel("Times better than the peer. Below 1, exagent is slower.")
    axes.minorticks_off()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "exagent"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
