"""Resize, the grid operators and the region pools."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import gaps
from tests.properties.images import check, flags, ints, noise, one_of

COORDINATES = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


def shapes_and_axes(draw):
    rank = draw(one_of(4, 4, 4, 3, 1, 2, 5))
    axes = draw(st.just(list(range(rank))[2:] or [0]) | st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    return [draw(ints(rank, 3, 7 if rank < 5 else 4)) for _ in range(2)], axes


@given(st.data())
def test_resize(data):
    draw = data.draw
    shapes, axes = shapes_and_axes(draw)
    mode, coordinates = draw(one_of("nearest", "linear", "cubic")), draw(one_of(*COORDINATES, "tf_crop_and_resize"))
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "extrapolation_value": 5.0, "axes": axes}
    if mode == "nearest":
        attributes["nearest_mode"] = draw(one_of(*ROUNDINGS))
    elif draw(flags):
        attributes |= {"antialias": draw(flags), "exclude_outside": draw(flags), "cubic_coeff_a": -0.5}
    scales = sizes = roi = None
    if draw(flags):
        scales = np.float32([draw(one_of(2, 2, 3, 1, 0.5, 0.6, 1.1, 1.5, 7)) for _ in axes])
    else:
        sizes = np.array(draw(ints(len(axes), 1, 12)))
        attributes["keep_aspect_ratio_policy"] = draw(one_of("stretch", "stretch", "not_larger", "not_smaller"))
    if coordinates == "tf_crop_and_resize":
        roi = np.float32([draw(one_of(0, 0.25, -0.3)) for _ in axes] + [draw(one_of(1, 0.7, 1.2)) for _ in axes])
    dtype = draw(one_of(np.float32, np.float32, np.int32)) if mode == "nearest" else np.float32
    runs = [(noise(*shape, scale=9).astype(dtype), roi, scales, sizes) for shape in shapes]
    moved = roi is not None or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    moved |= scales is not None and np.float32(1.1) in scales  # a small axis keeps its size at this scale
    known = [gaps.OTHER_RESIZED_AXES, gaps.LINEAR_EXCLUDING_OUTSIDE, *[gaps.RESIZE_TO_THE_SAME_SIZE] * moved]
    check(draw, "Resize", 19, runs, gaps=known, **attributes)


@given(st.data())
def test_resize_of_images(data):
    draw = data.draw
    mode, opset = draw(one_of("nearest", "linear")), draw(one_of(9, 10, 11, 13))
    scales = np.float32([1, 1, draw(one_of(2, 3, 4, 1.5, 41)), draw(one_of(1, 2, 3, 4, 2.3))])
    images = [noise(draw(one_of(1, 2)), 9, *draw(ints(2, 2, 9))) for _ in range(2)]
    if opset < 11:
        return check(draw, "Upsample" if opset == 9 else "Resize", opset, [(x, scales) for x in images], mode=mode)
    sizes, empty = draw(st.none() | ints(2, 1, 20)), np.float32([])
    runs = [(x, empty, empty, np.array([*x.shape[:2], *sizes])) if sizes else (x, empty, scales) for x in images]
    coordinates, rounding = draw(one_of(*COORDINATES[:4])), draw(one_of(*ROUNDINGS))
    check(
        draw,
        "Resize",
        opset,
        runs,
        gaps=[gaps.EMPTY_SCALES],
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
    )


@given(st.data())
def test_grid_sample(data):
    draw = data.draw
    rank, mode, runs = draw(one_of(2, 2, 3, 1, 4)), draw(one_of("linear", "nearest", "cubic")), []
    for batch in draw(ints(2, 1, 3)):
        grid = noise(batch, *draw(ints(rank, 1, 4)), rank, scale=1.5)
        runs.append((noise(batch, draw(one_of(1, 9)), *draw(ints(rank, 2, 5))), grid))
    known = [gaps.OTHER_GRIDS]
    padding = draw(one_of("zeros", "border", "reflection"))
    check(draw, "GridSample", 20, runs, gaps=known, mode=mode, padding_mode=padding, align_corners=draw(flags))


@given(st.data())
def test_affine_grid(data):
    draw = data.draw
    rank = draw(st.integers(2, 3))
    runs = [(noise(n, rank, rank + 1), np.array([n, 3, *draw(ints(rank, 2, 5))])) for n in draw(ints(2, 1, 3))]
    check(draw, "AffineGrid", 20, runs, align_corners=draw(flags))


def boxes(draw, least):
    count = draw(st.integers(least, 4))
    corners = noise(count, 2, scale=4) + 4
    return np.arange(count) % 2, np.hstack(
        [corners, corners + np.reshape(draw(ints(2 * count, 0, 30)), (-1, 2)) * 0.37]
    )


@given(st.data())
def test_roi_align(data):
    draw = data.draw
    runs = []
    for _ in range(2):
        owners, corners = boxes(draw, 0)
        runs.append((noise(2, draw(one_of(1, 9)), *draw(ints(2, 1, 9))), corners.astype(np.float32), owners))
    attributes = dict(zip(("output_height", "output_width"), draw(ints(2, 1, 4))))
    attributes |= {"sampling_ratio": draw(st.integers(0, 2)), "spatial_scale": draw(one_of(1.0, 0.5))}
    attributes["coordinate_transformation_mode"] = draw(one_of("half_pixel", "output_half_pixel"))
    check(draw, "RoiAlign", 16, runs, mode=draw(one_of("avg", "max")), **attributes)


@given(st.data())
def test_max_roi_pool(data):
    draw = data.draw
    rois = [np.column_stack(boxes(draw, 1)).astype(np.float32) for _ in range(2)]
    runs = [(noise(2, 3, *draw(ints(2, 1, 12))), table) for table in rois]
    check(draw, "MaxRoiPool", 13, runs, pooled_shape=draw(ints(2, 1, 7)), spatial_scale=draw(one_of(1.0, 0.5)))
