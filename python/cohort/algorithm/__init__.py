"""The text worker's side of what users add to the algorithm: an `advantage` function, a `loss`, and
the `state` of their objects. A curriculum and the warm-up's rows are in cohort.data."""
