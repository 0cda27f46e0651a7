"""Whatever is claimed of a symbolic size holds for every number that it can stand for."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from onnx2mnn.transforms.ir import dims

STEPS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "half": (lambda a, _: a // 2, lambda a, _: a // 2),
    "third": (lambda a, _: a // 3, lambda a, _: a // 3),
}


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=2),
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 99), st.integers(0, 99)), max_size=7),
)
def test_bounds_equality_and_order_are_sound(sizes, steps):
    pairs = [(dims.unknown(), size) for size in sizes] + [(n, n) for n in (0, 1, -3, 6)]
    for name, i, j in steps:
        (a, m), (b, n) = pairs[i % len(pairs)], pairs[j % len(pairs)]
        pairs.append((STEPS[name][0](a, b), STEPS[name][1](m, n)))
    for a, m in pairs:
        assert dims.may_equal(a, m)
        for b, n in pairs:
            assert a != b or m == n
            assert not dims.at_most(a, b) or m <= n


def test_the_heads_of_patches_and_a_class_token_are_counted():
    batch, tokens = dims.unknown(), dims.unknown() * dims.unknown() + 1
    assert dims.exact_quotient(batch * tokens * 384, batch * tokens * 64) == 6
    assert dims.exact_quotient(batch * tokens, tokens) == batch
    assert dims.exact_quotient(tokens, tokens) == 1
    assert dims.exact_quotient(tokens * 6 + 1, tokens) is None
    assert dims.exact_quotient(7, tokens) is None


def test_common_sizes_simplify():
    height, width = dims.unknown(), dims.unknown()
    assert (height + 2 - 3) // 1 + 1 == height
    assert dims.exact_quotient(height * width * 12, width * 4) == height * 3
    assert dims.broadcast(dims.broadcast(height, width), height) == dims.broadcast(width, height)
    assert dims.at_most(dims.minimum(height, width), dims.maximum(width, 5))
