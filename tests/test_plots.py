from itertools import pairwise

import pytest

from gencheck.reports.plots import LEFT, RIGHT, WIDTH, Plot


def labels_at(fitted, declared):
    return Plot("", "", "", marks=[(fitted, "fitted"), (declared, "declared")]).mark_labels


def test_labels_with_room_stand_over_their_marks():
    assert labels_at(250, 100) == [(100, "declared"), (250, "fitted")]


@pytest.mark.parametrize("x", [LEFT, WIDTH / 2, WIDTH - RIGHT - 5])
def test_labels_of_close_marks_stay_apart_in_order_and_inside_the_plot(x):
    labels = labels_at(x, x + 5)
    edges = [centre + side * 3.5 * len(label) for centre, label in labels for side in (-1, 1)]
    assert [label for _, label in labels] == ["fitted", "declared"]
    assert all(left < right for left, right in pairwise([0, *edges, WIDTH]))
