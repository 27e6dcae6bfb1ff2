"""Times exagent beside its peers, and prints the tables of docs/performance.md.

Usage: python -m bench [SECTION...]

With no section named it runs them all, and also draws docs/performance.svg.
"""

import sys
from pathlib import Path

from bench.chart import draw
from bench.sampling import table
from bench.sections import SECTIONS

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"There is no section {unknown.pop()}. They are: {', '.join(SECTIONS)}.")
    ratios = [ratio for name in sys.argv[1:] or SECTIONS for ratio in SECTIONS[name]()]
    table(["Work", "Against", "Times better"], map(list, ratios))
    if not sys.argv[1:]:
        draw(ratios, Path(__file__).parents[1] / "docs/performance.svg")
