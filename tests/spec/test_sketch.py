import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance._spec.sketch import sketch
from operator_cases import draw

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)
shapes = st.lists(st.integers(2, 9), min_size=1, max_size=4)


def distance(a, b):
    return np.linalg.norm(sketch(a) - sketch(b)) / np.sqrt(8)


@seeded
@given(shapes, st.integers(0, 3))
def test_a_sketch_sees_sign_flips_and_permutations(shape, axis):
    x = draw(*shape)
    for other in (-x, np.flip(x, axis % x.ndim), np.roll(x, 1, axis % x.ndim)):
        assert 0.1 < distance(x, other) / np.linalg.norm(x - other) < 10


@seeded
@given(shapes, st.integers(0, 10**6))
def test_a_sketch_sees_one_element(shape, position):
    x = draw(*shape)
    other = x.copy()
    other.flat[position % x.size] += 1e-9
    assert distance(x, other) > 1e-10
