"""Renders a run's report, or a comparison, as one self-contained HTML file."""

import functools
import html
import importlib.util
import time
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cohort.comparing import wording
from cohort.comparing.bands import AXES, COLOURS, band_of
from cohort.comparing.comparison import Comparison
from cohort.comparing.groups import Group, settings_of, text_of
from cohort.comparing.panels import (
    HEALTH,
    TOTAL,
    WARMUP,
    Panel,
    pass_panels,
    score_panels,
    source_panels,
    title_of,
)
from cohort.comparing.run import Floats
from cohort.comparing.samples import examples_of, held_out_pairs
from cohort.comparing.status import status_of
from cohort.errors import InputError

MAX_SCORE_PANELS = 24  # further ones are folded away
MAX_BROWSED_STEPS = 50


@functools.cache
def _plotly() -> str:
    """Returns Plotly's JavaScript, without importing the package, which would slow every run's
    end."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise InputError("The page needs the package plotly, which is not installed.")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _numbers(values: Floats) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values.tolist()]


def _chart(groups: list[Group], panel: Panel) -> dict[str, Any]:
    bands = []
    for index, group in enumerate(groups):
        for line, (label, metric) in enumerate(panel.lines.items()):
            if band := band_of(group, metric, has_trunk=panel is WARMUP):
                x = {axis: _numbers(values) for axis, values in band.x.items()}
                if panel is WARMUP:  # which has no place on the other axes
                    x = dict.fromkeys(x, x["step"])
                values = {name: _numbers(getattr(band, name)) for name in ("mean", "low", "high")}
                bands.append({"group": index, "line": line, "label": label, "x": x, **values})
    own_axis = "Warm-up step" if panel is WARMUP else None
    return {"title": panel.title, "hint": panel.hint, "axis": own_axis, "bands": bands}


def _sections(groups: list[Group], metric: str) -> dict[str, list[dict[str, Any]]]:
    """The charts, under `scores`, `health` and `folded`."""
    scores = [*score_panels(groups), *pass_panels(groups), *source_panels(groups), WARMUP]
    if metric not in TOTAL.lines.values():  # the metric that is compared comes first
        scores.insert(0, Panel(title_of(metric), {"": metric}))
    quiet = [panel for panel in HEALTH if panel.is_quiet(groups)]
    sections = {
        "scores": scores[:MAX_SCORE_PANELS],
        "health": [panel for panel in HEALTH if panel not in quiet],
        "folded": quiet + scores[MAX_SCORE_PANELS:],
    }
    return {
        name: [chart for panel in panels if (chart := _chart(groups, panel))["bands"]]
        for name, panels in sections.items()
    }


def _settings_table(groups: list[Group]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return {
        key: [text_of(group.settings[key]) if group.settings else "" for group in groups]
        for key in keys
    }


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))


def render(groups: list[Group], comparison: Comparison | None, is_live: bool = False) -> bytes:
    """Without a `comparison`, this is a single run's own report. A live page reloads itself."""
    run = groups[0].runs[0]
    steps_each = max(2, MAX_BROWSED_STEPS // len(groups))
    browsers = {
        group: (examples_of(group.runs[0], steps_each), held_out_pairs(group.runs[0]))
        for group in groups
    }
    differing = _settings_table(groups)
    configs = (settings for group in groups if (settings := settings_of(group.runs[0])))
    page = _template().render(
        title=groups[0].name if len(groups) == 1 else f"{len(groups)} groups of runs",
        groups=groups,
        comparison=comparison,
        wording=wording,
        notes=comparison.notes if comparison else run.notes,
        status=None if comparison else status_of(run),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z") if is_live else None,
        axes=AXES,
        colours=COLOURS,
        sections=_sections(groups, comparison.metric if comparison else "reward"),
        labels=[html.escape(group.name, quote=False) for group in groups],  # Plotly reads tags
        differing=differing,
        shared={k: text_of(v) for k, v in next(configs, {}).items() if k not in differing},
        browsers={group: found for group, found in browsers.items() if any(found)},
        plotly=_plotly(),
    )
    return page.encode("utf-8", "replace")
