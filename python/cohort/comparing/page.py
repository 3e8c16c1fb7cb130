"""Renders a comparison as one self-contained HTML file."""

import html
import importlib.util
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cohort.comparing import wording
from cohort.comparing.bands import AXES, COLOURS, PLOTTED, band_of
from cohort.comparing.comparison import Comparison
from cohort.comparing.groups import Group, settings_of, text_of
from cohort.comparing.run import Floats
from cohort.comparing.samples import examples_of
from cohort.errors import InputError


def _plotly() -> str:
    """Returns Plotly's JavaScript, without importing the package, which would slow every run's
    end."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise InputError("The page needs the package plotly, which is not installed.")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _numbers(values: Floats) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values.tolist()]


def _chart(groups: list[Group], metric: str) -> dict[str, Any]:
    bands = []
    for index, group in enumerate(groups):
        if band := band_of(group, metric):
            x = {axis: _numbers(values) for axis, values in band.x.items()}
            lines = {name: _numbers(getattr(band, name)) for name in ("mean", "low", "high")}
            bands.append({"group": index, "x": x, **lines})
    return {"title": PLOTTED.get(metric, metric), "bands": bands}


def _settings_table(groups: list[Group]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return {
        key: [text_of(group.settings[key]) if group.settings else "" for group in groups]
        for key in keys
    }


def render(groups: list[Group], comparison: Comparison | None) -> bytes:
    metrics = dict.fromkeys([comparison.metric if comparison else "reward", *PLOTTED])
    charts = [chart for metric in metrics if (chart := _chart(groups, metric))["bands"]]
    differing = _settings_table(groups)
    configs = (settings for group in groups if (settings := settings_of(group.runs[0])))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.render(
        title=groups[0].name if len(groups) == 1 else f"{len(groups)} groups of runs",
        groups=groups,
        comparison=comparison,
        wording=wording,
        notes=comparison.notes if comparison else ["The run has no final reward."],
        axes=AXES,
        colours=COLOURS,
        charts=charts,
        labels=[html.escape(group.name, quote=False) for group in groups],  # Plotly reads tags
        differing=differing,
        shared={k: text_of(v) for k, v in next(configs, {}).items() if k not in differing},
        examples={group: found for group in groups if (found := examples_of(group.runs[0]))},
        plotly=_plotly(),
    )
    return page.encode("utf-8", "replace")
