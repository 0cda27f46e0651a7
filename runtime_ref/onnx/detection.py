"""These kernels suppress and pool the boxes of object detectors."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.registry import kernel


def _read_scalar(x: Array | None, default: float) -> Array:
    return default if x is None or x.size == 0 else x.reshape(-1)[0]


@kernel("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas = (high - low).prod(-1)
    selected = []
    for n, label in np.ndindex(*scores.shape[:2]):
        left = np.flatnonzero(scores[n, label] > _read_scalar(score_threshold, -np.inf))
        left = left[np.argsort(-scores[n, label, left], kind="stable")]
        for _ in range(min(_read_scalar(max_per_class, 0), len(left))):
            if len(left) == 0:
                break
            best, left = left[0], left[1:]
            selected.append((n, label, best))
            sides = np.minimum(high[n, left], high[n, best]) - np.maximum(low[n, left], low[n, best])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (areas[n, left] + areas[n, best] - shared) > _read_scalar(iou_threshold, 0))]
    return np.array(selected, np.int64).reshape(-1, 3)


def _sample_bins(start: Array, length: Array, bins: int, ratio: int, size: int) -> list[tuple[Array, Array]]:
    """Return the two neighbours of each sample along one side of a region.

    Each is indices and weights, as (bins, samples).
    """
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    check_size((bins, count), np.float64)
    width = length / bins
    at = start + np.arange(bins, dtype=width.dtype)[:, None] * width
    at = at + (np.arange(count, dtype=width.dtype) + 0.5) * width / count
    inside, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
    low, fraction = at.astype(np.intp), at - np.floor(at)
    return [(low, (1 - fraction) * inside), (np.minimum(low + 1, size - 1), fraction * inside)]


@kernel("RoiAlign", widen=True)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    shape = (len(rois), x.shape[1], output_height, output_width)
    check_size(shape, x.dtype)
    y, half_pixel = np.zeros(shape, x.dtype), coordinate_transformation_mode == "half_pixel"
    for i, box in enumerate(rois * spatial_scale - 0.5 * half_pixel):
        width, height = box[2:] - box[:2] if half_pixel else np.maximum(box[2:] - box[:2], 1)
        rows = _sample_bins(box[1], height, output_height, sampling_ratio, x.shape[2])
        columns = _sample_bins(box[0], width, output_width, sampling_ratio, x.shape[3])
        check_size((x.shape[1], rows[0][0].size, columns[0][0].size), x.dtype)
        corners = [
            x[batch_indices[i]][:, row[:, :, None, None], column] * np.multiply.outer(row_weight, column_weight)
            for (row, row_weight), (column, column_weight) in itertools.product(rows, columns)
        ]
        if corners[0].size and mode == "avg":
            y[i] = np.sum(corners, 0).mean((2, 4))
        elif corners[0].size:  # "max" is of the weighted corners, not of their sum, as in the standard's test
            y[i] = functools.reduce(np.maximum, corners).max((2, 4))
    return y


def _split_into_bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    return [slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0)) for a, b in itertools.pairwise(edges)]


@kernel("MaxRoiPool", widen=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float) -> Array:
    shape = (len(rois), x.shape[1], *pooled_shape)
    check_size(shape, x.dtype)
    y = np.zeros(shape, x.dtype)
    for i, roi in enumerate(rois):
        left, top, right, bottom = (int(edge + math.copysign(0.5, edge)) for edge in roi[1:] * spatial_scale)
        rows, columns = _split_into_bins(top, bottom, pooled_shape[0]), _split_into_bins(left, right, pooled_shape[1])
        for (r, row), (c, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (cell := x[int(roi[0]), :, row, column]).size:
                y[i, :, r, c] = cell.max((1, 2))
    return y
