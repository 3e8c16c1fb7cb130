"""Curves as a PNG or an SVG."""

import io
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cohort.comparing.bands import AXES, COLOURS, band_of
from cohort.comparing.comparison import Comparison
from cohort.comparing.groups import Group
from cohort.comparing.panels import score_panels, title_of
from cohort.comparing.run import Run
from cohort.comparing.terminal import printable

MAX_SCORE_PANELS = 4
STYLES = ["solid", "dashed", "dotted", "dashdot"]  # so that a curve shows where two coincide
# A name with dollars in it is no formula, and the same runs give the same file.
SETTINGS = {"text.parse_math": False, "svg.hashsalt": "cohort", "svg.fonttype": "none"}


def render(groups: list[Group], comparison: Comparison, axes: Sequence[str], kind: str) -> bytes:
    """Plots the metric with one panel for each x axis in `axes`. `kind` is png or svg."""
    metric, last = comparison.metric, comparison.steps.last
    with rc_context(SETTINGS):
        figure = Figure(figsize=(3 + 4 * len(axes), 4), layout="constrained")
        panels = figure.subplots(1, len(axes), sharey=True, squeeze=False)[0]
        legend: dict[Artist, str] = {}
        for index, group in enumerate(groups):
            if (band := band_of(group, metric)) is None:
                continue
            colour, style = COLOURS[index % len(COLOURS)], STYLES[index % len(STYLES)]
            for panel, axis in zip(panels, axes, strict=True):
                x = band.x[axis]
                panel.fill_between(x, band.low, band.high, color=colour, alpha=0.15, linewidth=0)
                [line] = panel.plot(x, band.mean, color=colour, ls=style, marker="o" * (x.size < 3))
            legend[line] = printable(group.name)
        for panel, axis in zip(panels, axes, strict=True):
            if axis == "step" and (end := panel.dataLim.xmax) > last:
                legend[panel.axvspan(last, end, color="black", alpha=0.06)] = "not compared"
            panel.set_xlabel(AXES[axis])
            panel.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
            panel.grid(alpha=0.3)
            panel.spines[["top", "right"]].set_visible(False)
        bands = ": mean and range over seeds" * any(len(group.runs) > 1 for group in groups)
        panels[0].set_ylabel(printable(title_of(metric)) + bands)
        figure.set_figheight(4 + 0.22 * len(legend))
        figure.legend(legend, legend.values(), loc="outside upper left", frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=130, metadata={"Date": None})
    return picture.getvalue()


def render_scores(run: Run, step: int) -> bytes:
    """Plots a run's rewards as a PNG, with a mark at `step`."""
    group = Group([run])
    shown = score_panels([group])[:MAX_SCORE_PANELS]
    with rc_context(SETTINGS):
        figure = Figure(figsize=(1 + 3.5 * len(shown), 3), layout="constrained")
        for index, panel in enumerate(shown, 1):
            axes = figure.add_subplot(1, len(shown), index, xlabel="Step")
            axes.set_title(printable(panel.title))
            for (label, metric), colour in zip(panel.lines.items(), COLOURS, strict=False):
                if band := band_of(group, metric, has_trunk=True):
                    marker = "o" * (band.mean.size < 10)
                    axes.plot(band.x["step"], band.mean, color=colour, label=label, marker=marker)
            axes.axvline(step, color="grey", ls="dotted", label="this model")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
            axes.legend(frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=130)
    return picture.getvalue()
