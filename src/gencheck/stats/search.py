"""Maximising a function of one variable. scipy would do it, but takes seconds to import."""

from collections.abc import Callable

import numpy as np

_GOLDEN = 0.381966


def maximise(function: Callable[[float], float], low: float, high: float, grid: int, steps: int) -> tuple[float, float]:
    """The best point and its value: a grid, then golden sections around the grid's best."""
    points = np.linspace(low, high, grid)
    values = [function(float(point)) for point in points]
    index = int(np.argmax(values))
    left, best, right = (float(points[min(max(index + step, 0), grid - 1)]) for step in (-1, 0, 1))
    value = values[index]
    for _ in range(steps):
        trial = best + _GOLDEN * ((right if right - best > best - left else left) - best)
        if (found := function(trial)) > value:
            left, right = (best, right) if trial > best else (left, best)
            best, value = trial, found
        else:
            left, right = (left, trial) if trial > best else (trial, right)
    return best, value


def interval(function: Callable[[float], float], best: float, low: float, high: float) -> tuple[float, float]:
    """Where a log-likelihood stays within 1.92 of its value at `best`: a 95% interval."""
    floor = function(best) - 1.92
    edges = []
    for outside in (low, high):
        inside = best
        for _ in range(9):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if function(middle) >= floor else (inside, middle)
        edges.append(outside)
    return edges[0], edges[1]
