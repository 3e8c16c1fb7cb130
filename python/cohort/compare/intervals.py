"""Student's confidence intervals over seeds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None


def _around(mean: float, error: float, freedom: float, confidence: float) -> Estimate:
    from scipy import stats  # a second to import, which the report of a single run does without

    reach = float(stats.t.ppf((1 + confidence) / 2, freedom)) * error
    return Estimate(mean, mean - reach, mean + reach)


def _deviation(sample: NDArray[np.float64], least: float) -> float:
    # The shift makes that of equal values exactly 0, which their rounded mean would not.
    return max(float((sample - sample[0]).std(ddof=1)), least)


def mean_of(
    values: ArrayLike, confidence: float = CONFIDENCE, least_deviation: float = 0
) -> Estimate:
    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    if sample.size < 2:
        return Estimate(mean)
    error = _deviation(sample, least_deviation) / math.sqrt(sample.size)
    return _around(mean, error, sample.size - 1, confidence)


def difference_of(
    first: ArrayLike, second: ArrayLike, confidence: float = CONFIDENCE, least_deviation: float = 0
) -> Estimate:
    """Of the means of two independent samples, whose variances may differ, after Welch."""
    samples = [np.asarray(values, dtype=float) for values in (first, second)]
    mean = float(samples[0].mean() - samples[1].mean())
    sizes = np.array([sample.size for sample in samples])
    if sizes.min() < 2:
        return Estimate(mean)
    errors = [_deviation(sample, least_deviation) for sample in samples] / np.sqrt(sizes)
    if (error := float(np.hypot(*errors))) == 0:
        return Estimate(mean, mean, mean)
    freedom = 1 / float(((errors / error) ** 4 / (sizes - 1)).sum())
    return _around(mean, error, freedom, confidence)
