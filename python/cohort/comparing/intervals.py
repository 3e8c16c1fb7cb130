"""Student's confidence intervals over seeds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean, and the ends of its confidence interval."""

    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None


def _t_interval(
    mean: float, standard_error: float, degrees_of_freedom: float, confidence: float
) -> Estimate:
    from scipy import stats  # slow to import, and a single run's report does not need it

    half_width = float(stats.t.ppf((1 + confidence) / 2, degrees_of_freedom)) * standard_error
    return Estimate(mean, mean - half_width, mean + half_width)


def _deviation(sample: NDArray[np.float64], minimum: float) -> float:
    """Returns the sample standard deviation, but at least `minimum`."""
    # Shifting makes the deviation of equal values exactly 0, which their rounded mean would not.
    return max(float((sample - sample[0]).std(ddof=1)), minimum)


def mean_of(
    values: ArrayLike, confidence: float = CONFIDENCE, min_deviation: float = 0
) -> Estimate:
    """Returns the mean with Student's t interval, taking the standard deviation to be at least
    `min_deviation`."""
    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    if sample.size < 2:
        return Estimate(mean)
    standard_error = _deviation(sample, min_deviation) / math.sqrt(sample.size)
    return _t_interval(mean, standard_error, sample.size - 1, confidence)


def difference_of(
    first: ArrayLike, second: ArrayLike, confidence: float = CONFIDENCE, min_deviation: float = 0
) -> Estimate:
    """Returns mean(first) - mean(second) with Welch's interval, for independent samples whose
    variances may differ. The degrees of freedom are Welch and Satterthwaite's."""
    samples = [np.asarray(values, dtype=float) for values in (first, second)]
    mean = float(samples[0].mean() - samples[1].mean())
    sizes = np.array([sample.size for sample in samples])
    if sizes.min() < 2:
        return Estimate(mean)
    standard_errors = [_deviation(sample, min_deviation) for sample in samples] / np.sqrt(sizes)
    if (standard_error := float(np.hypot(*standard_errors))) == 0:
        return Estimate(mean, mean, mean)
    degrees_of_freedom = 1 / float(((standard_errors / standard_error) ** 4 / (sizes - 1)).sum())
    return _t_interval(mean, standard_error, degrees_of_freedom, confidence)
