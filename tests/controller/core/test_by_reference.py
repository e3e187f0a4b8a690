"""A tuple of arrays, handed to kernels as one pointer."""

import copy
from typing import NamedTuple

import numba
import numpy as np
import pytest

from offramp_controller.by_reference import Follower, by_reference
from offramp_controller.core.kernels.records import LINK


class Pair(NamedTuple):
    grid: np.ndarray
    links: np.ndarray


@numba.njit
def copy_corner(pair):
    pair.links[-1].uplink_bits_per_s = pair.grid[-1, -1, -2]
    return pair.grid.shape


def pair(*shape):
    return Pair(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), np.zeros(3, LINK))


def test_a_kernel_reads_and_writes_the_arrays_themselves():
    for shape in ((2, 3, 4), (5, 1, 2)):
        arrays = pair(*shape)
        assert copy_corner(by_reference(arrays)) == shape
        assert arrays.links["uplink_bits_per_s"].tolist() == [0, 0, arrays.grid.size - 2]
    assert len(copy_corner.signatures) == 1


def test_a_deep_copy_points_to_arrays_of_its_own():
    original = by_reference(pair(2, 2, 2))
    copy_corner(twin := copy.deepcopy(original))
    assert (original.links[-1][0], twin.links[-1][0]) == (0, 6)


def test_what_a_kernel_would_misread_is_refused():
    arrays = pair(2, 2, 4)
    with pytest.raises(AttributeError, match="_replace"):
        by_reference(arrays).grid = arrays.grid.copy()
    with pytest.raises(ValueError, match="contiguous"):
        by_reference(arrays._replace(grid=arrays.grid[..., ::2]))


def test_a_follower_notices_a_replaced_tuple():
    follow, arrays = Follower(), pair(2, 2, 2)
    assert follow(arrays) is follow(arrays)
    assert copy_corner(follow(arrays._replace(grid=pair(1, 1, 3).grid))) == (1, 1, 3)
