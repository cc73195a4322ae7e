"""A repair and an allocation of your own. Import this file, and use their names."""

import numpy as np

import unitprune


@unitprune.register_repair
def most_alike(consumer: unitprune.Consumer) -> tuple[np.ndarray, np.ndarray]:
    """Reads each removed input from the kept one that predicts it best."""
    weights, kept = consumer.weights, np.flatnonzero(consumer.kept)
    covariance, mean = consumer.covariance, consumer.mean
    variance, shift = covariance.diagonal()[kept] + 1e-12, 0 * weights[0]
    for lost in np.flatnonzero(~consumer.kept):
        best = np.argmax(np.square(covariance[lost, kept]) / variance)
        slope = covariance[lost, kept[best]] / variance[best]
        weights[kept[best]] += slope * weights[lost]
        shift += (mean[lost] - slope * mean[kept[best]]) * weights[lost]
    return weights, shift


@unitprune.register_allocation
def least_harm_first(problem: unitprune.AllocationProblem) -> list[int]:
    """Takes the step that adds the least error, whatever it saves."""
    choice = problem.unchanged()
    while problem.cost(choice) > problem.limit:
        steps = zip(problem.errors, choice, strict=True)
        added = [x[option - 1] - x[option] if option else np.inf for x, option in steps]
        choice[int(np.argmin(added))] -= 1
    return choice
