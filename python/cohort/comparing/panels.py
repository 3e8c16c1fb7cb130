"""The page's charts: which metrics each one draws, what to see in it, and when it says nothing."""

import math
from dataclasses import dataclass

from cohort.comparing.groups import Group
from cohort.comparing.run import SCORE, SOURCE


@dataclass(frozen=True)
class Panel:
    title: str
    lines: dict[str, str]  # the metrics, by their labels
    hint: str = ""
    quiet: tuple[float, float] | None = None  # it says nothing while all values are in this range

    def is_quiet(self, groups: list[Group]) -> bool:
        if not self.quiet:
            return False
        low, high = self.quiet
        curves = (r.curve(m).finite() for g in groups for r in g.runs for m in self.lines.values())
        return all(((low <= curve.values) & (curve.values <= high)).all() for curve in curves)


def _panel(metric: str, title: str, hint: str, quiet: tuple[float, float] | None = None) -> Panel:
    return Panel(title, {"": metric}, hint, quiet)


MAX_SOURCE_LINES = 10
ZERO, ALWAYS = (0, 0), (-math.inf, math.inf)
TOTAL = Panel("Reward", {"training": "reward", "held out": "eval/reward"})
TEACHER = _panel("teacher/kl", "KL from the teacher", "")

WARMUP = _panel("warmup/loss", "Warm-up loss", "By the warm-up's own steps.")
# In the order of docs/metrics.md's advice.
HEALTH = [
    _panel("frac_reward_zero_std", "Groups with zero variance", "These give no gradient.", ZERO),
    _panel("entropy", "Entropy", "Near 0 nothing is explored. A jump means noise."),
    _panel("grad_norm", "Gradient norm", "At 0 nothing is learnt. Spikes mean too high a rate."),
    _panel("completions/mean_length", "Completion length", "In sampled tokens."),
    _panel(
        "completions/clipped_ratio", "Share cut off", "Near 1, raise max_completion_length.", ZERO
    ),
    _panel("reward_failures", "Reward failures", "See logs/text-worker.log.", ZERO),
    _panel("turns/mean", "Turns", "The model's, in an episode."),
    _panel("tools/call_frequency", "Tool calls", "In an episode."),
    _panel("tools/failure_frequency", "Failed share of calls", "See the transcripts.", ZERO),
    _panel("experts/max_load", "Load of the busiest expert", "Over the mean of its layer."),
    _panel("aux_loss", "Balancing loss", "With even loads it is the experts of one token."),
    _panel("kl", "KL", "From the reference model."),
    _panel("dropped_rows", "Dropped rows", "Too long or unusable; see logs/text-worker.log.", ZERO),
    _panel("lost_updates", "Lost updates", "Near 1, rounding undoes the updates.", (0, 0.25)),
    _panel("visible_updates", "Visible updates", "Far below 1, rounding hides them.", (0.75, 1.25)),
    _panel("skipped_updates", "Skipped updates", "Their gradients were not finite.", ZERO),
    _panel("logprob_gap/mean", "Log-prob gap", "Between the sampler and the learner.", ZERO),
    _panel("clip_ratio/region_mean", "Clipped share of tokens", "", ZERO),
    _panel("loss", "Loss", "It need not fall, as a group's advantages sum to 0.", ALWAYS),
    _panel("learning_rate", "Learning rate", "", ALWAYS),
    Panel(
        "Seconds of a step",
        {
            "all": "step_time",
            "sampling": "time/rollout",
            "waiting for rewards": "time/reward_wait",
            "learning": "time/learn",
            "syncing": "time/sync",
        },
    ),
]
# The metrics to read for the page, besides those of each reward.
PANELS = {
    metric: panel for panel in (TOTAL, TEACHER, WARMUP, *HEALTH) for metric in panel.lines.values()
}


def title_of(metric: str) -> str:
    panel = PANELS.get(metric)
    if panel is TOTAL:
        return "Reward" if metric == "reward" else "Held-out reward"
    return panel.title if panel and len(panel.lines) == 1 else metric


def _metrics_of(groups: list[Group]) -> list[str]:
    return list(
        dict.fromkeys(name for group in groups for run in group.runs for name in run.curves)
    )


def reward_names(groups: list[Group]) -> list[str]:
    matches = (SCORE.fullmatch(metric) for metric in _metrics_of(groups))
    return list(dict.fromkeys(match["reward"] for match in matches if match and match["reward"]))


def score_panels(groups: list[Group]) -> list[Panel]:
    """Each reward in training and on held-out rows. Their sum comes last, if there are several."""
    panels = [
        Panel(name, {"training": f"rewards/{name}/mean", "held out": f"eval/rewards/{name}/mean"})
        for name in reward_names(groups)
    ]
    metrics = _metrics_of(groups)
    if len(panels) > 1:
        panels.append(Panel("Weighted sum", TOTAL.lines))
    elif not panels and "teacher/kl" not in metrics:
        panels.append(TOTAL)
    return panels + [TEACHER] * ("teacher/kl" in metrics)


def source_panels(groups: list[Group]) -> list[Panel]:
    """Each source's reward, and its share of the prompts."""
    matches = [match for metric in _metrics_of(groups) if (match := SOURCE.fullmatch(metric))]
    return [
        Panel(title, lines)
        for kind, title in (("reward", "Reward by source"), ("share", "Share of the prompts"))
        if (
            lines := {
                m["source"]: m[0] for m in matches[: MAX_SOURCE_LINES * 2] if m["metric"] == kind
            }
        )
    ]


def pass_panels(groups: list[Group]) -> list[Panel]:
    """Each reward's pass@1, and its pass@k for the largest k."""
    metrics = _metrics_of(groups)

    def panel(reward: str, prefix: str) -> list[Panel]:
        names = [name for name in metrics if name.startswith(prefix + "pass@")]
        lines = {name.removeprefix(prefix): name for name in names[:1] + names[-1:]}
        return [Panel(f"Held-out {' and '.join(lines)} by {reward}", lines)] if lines else []

    named = [each for name in reward_names(groups) for each in panel(name, f"eval/rewards/{name}/")]
    # A run from before pass@k was logged for each reward.
    return named or panel(
        groups[0].runs[0].settings.get("eval.pass_reward") or "the first reward", "eval/"
    )
