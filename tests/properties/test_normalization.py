"""The normalisation layers, at random ranks and axes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import gaps
from tests.properties.images import check, flags, ints, noise, one_of


def images(draw, channels, ranks, batches=(1, 2, 3, 0)):
    rank = draw(one_of(*ranks))
    return [noise(draw(one_of(*batches)), channels, *draw(ints(rank - 2, 2, 5))) + 1 for _ in range(2)]


@given(st.data())
def test_batch_normalization(data):
    draw = data.draw
    opset, channels = draw(one_of(7, 9, 15)), draw(one_of(1, 9))
    training, spatial = draw(flags) if opset == 15 else None, draw(flags) if opset == 7 else None
    xs = images(draw, channels, (3, 4, 5), (1, 2, 3))
    shapes = [x.shape[1:] if spatial is False else (channels,) for x in xs]
    runs = [(x, noise(*s), noise(*s) + 1, noise(*s) - 1, np.abs(noise(*s)) + 0.1) for x, s in zip(xs, shapes)]
    check(draw, "BatchNormalization", opset, runs, 3 if training else 1, training_mode=training, spatial=spatial)


@given(st.data())
def test_instance_and_group_normalization(data):
    draw = data.draw
    groups, opset = draw(one_of(None, 1, 2, 6)), draw(one_of(18, 21))
    scale = noise(groups if groups and opset == 18 else 6)
    runs = [(x, scale, scale + 1) for x in images(draw, 6, (3, 4, 5))]
    op = "GroupNormalization" if groups else "InstanceNormalization"
    known = [gaps.EMPTY_GROUP_NORMALIZATION]
    check(draw, op, opset, runs, gaps=known, num_groups=groups, epsilon=draw(one_of(1e-5, 0.1)))


@given(st.data())
def test_layer_and_rms_normalization(data):
    draw = data.draw
    xs, rms = images(draw, draw(one_of(3, 17)), (2, 3, 4), (1, 2, 3)), draw(flags)
    axis, biased = draw(st.integers(-xs[0].ndim, xs[0].ndim - 1)), draw(flags) and not rms
    runs = [(x, noise(*x.shape[axis:]), *[noise(*x.shape[axis:]) + 1] * biased) for x in xs]
    op, outputs = ("RMSNormalization", 1) if rms else ("LayerNormalization", draw(st.integers(1, 3)))
    check(draw, op, 23, runs, outputs, axis=axis)


@given(st.data())
def test_norms_without_weights(data):
    draw = data.draw
    runs = [(x,) for x in images(draw, draw(one_of(2, 9)), (3, 4, 5))]
    axes = st.integers(1, runs[0][0].ndim - 1)
    op, attributes = draw(
        one_of(
            ("LRN", {"size": draw(st.integers(1, 6)), "alpha": 0.5, "beta": draw(one_of(0.75, 0.6))}),
            ("LpNormalization", {"axis": draw(axes), "p": draw(st.integers(1, 2))}),
            ("MeanVarianceNormalization", {"axes": draw(st.lists(axes, min_size=1, unique=True))}),
        )
    )
    check(draw, op, draw(one_of(13, 22)), runs, gaps=[gaps.OTHER_LRN], **attributes)
