"""A comparison as plain text."""

import numpy as np

from cohort.comparing import wording
from cohort.comparing.bands import band_of, bin_means
from cohort.comparing.comparison import Comparison
from cohort.comparing.groups import Group
from cohort.comparing.run import Curve

BARS = "▁▂▃▄▅▆▇█"
CURVE_WIDTH = 20


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def _sparklines(groups: list[Group], comparison: Comparison) -> list[str]:
    """Returns a sparkline for each group, all on one scale and over the compared steps."""
    first, last = comparison.steps.first, comparison.steps.last
    by_name = {group.name: group for group in groups}
    bands = [
        band_of(by_name[group.name], comparison.metric, has_trunk=True)
        for group in comparison.groups
    ]
    edges = np.linspace(first, last + 1, min(CURVE_WIDTH, last + 1 - first) + 1)
    rows = []
    for band in filter(None, bands):
        curve = Curve(band.x["step"], band.mean)
        means = bin_means(curve, edges)[:-1]
        rows.append(np.where(np.isnan(means), np.interp(edges[:-1], curve.steps, band.mean), means))
    heights = np.array(rows) - np.min(rows)
    levels = np.nan_to_num(heights / (heights.max() or 1) * (len(BARS) - 1)).round().astype(int)
    return ["".join(BARS[level] for level in row) for row in levels]


def render(groups: list[Group], comparison: Comparison) -> str:
    curves = ["Curve", *_sparklines(groups, comparison)]
    table = wording.table(comparison)
    rows = [[*map(printable, row), curve] for row, curve in zip(table, curves, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [wording.caption(comparison), ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if verdicts := wording.verdicts(comparison):
        lines += ["", f"{wording.heading(comparison)}:"]
    for name, verdict, evidence in verdicts:
        lines += [f"  {name}: {verdict}", f"    {evidence}"]
    if comparison.notes:
        lines += ["", *(f"Note: {note}" for note in comparison.notes)]
    return "\n".join(map(printable, lines))
