"""Converts the normalisation layers. Statistics are always computed in float32, whatever `stash_type` says."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.pooling import lp_norm
from onnx2mnn.transforms.ir import Builder, Value, dtypes, require
from onnx2mnn.transforms.ir.windows import Window, per_channel, read_ints, unfold_axis


def _compute_moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = b.reduce("mean", x, axes, keep=True)
    return mean, b.reduce("mean", b.square(x - mean), axes, keep=True)


@rule("BatchNormalization", 7)
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    node: NodeInfo,
) -> list[Value]:
    spatial = spatial or (scale.shape is not None and scale.rank == 1)  # MXNet writes spatial=0 for one value a channel

    def align(parameter: Value) -> Value:
        return per_channel(b, parameter, x) if spatial and (x.shape is None or x.rank > 1) else parameter

    statistics = []
    if training_mode or any(map(node.wants, range(1, 5))):  # before opset 14, asking for statistics selects training
        old = mean, variance
        moments = _compute_moments(b, x, [0, *range(2, x.rank if spatial else 0)])
        mean, variance = (b.cast(b.reshape_like(moment, scale), old[0].dtype) for moment in moments)
        statistics = [running * momentum + new * (1 - momentum) for running, new in zip(old, (mean, variance))]
        statistics += [mean, 1 / b.sqrt(variance + epsilon)]
    factor = scale / b.sqrt(variance + epsilon)
    if statistics:
        return [(x - align(mean)) * align(factor) + align(bias), *statistics]
    return [x * align(factor) + align(bias - mean * factor)]


@rule("InstanceNormalization", 6)
def instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    if x.shape is None:
        return b.around(x, 1, lambda rows: instance_normalization(b, rows, scale, bias, epsilon=epsilon))
    require(x.rank > 2, "the input must have a batch axis, a channel axis and at least one more")
    return b.layer_norm(x, x.rank - 2, epsilon, per_channel(b, scale, x), per_channel(b, bias, x))


@rule("GroupNormalization", 21)
def group_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    y = b.reshape_like(b.layer_norm(_split_groups(b, x, num_groups), 1, epsilon), x)
    return y * per_channel(b, scale, x) + per_channel(b, bias, x)


@rule("GroupNormalization", 18, 20)
def group_normalization_18(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int
) -> Value:
    """Convert the older form, whose scale and bias have one entry for each group."""
    groups = _split_groups(b, x, num_groups)
    return b.reshape_like(instance_normalization(b, groups, scale, bias, epsilon=epsilon), x)


def _split_groups(b: Builder, x: Value, count: int) -> Value:
    channels = b.dim(x, 1)
    fits = count > 0 and (isinstance(channels, Value) or not channels % count)
    require(fits, f"the channels do not form {count} groups")
    return b.reshape(x, [b.dim(x, 0), count, b.count([channels // count, *b.dims(x)[2:]])])


def _count_trailing(x: Value, axis: int) -> int:
    """Return the number of axes from `axis` on."""
    return -axis if x.shape is None and axis < 0 else x.rank - x.axis(axis)


@rule("LayerNormalization", 1, 16, overridable=True)  # ONNX Runtime's optimiser writes it at any opset
@rule("LayerNormalization", 17)
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: NodeInfo,
) -> list[Value]:
    count = _count_trailing(x, axis)
    y = b.layer_norm(x, count, epsilon, scale, bias)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    mean, variance = _compute_moments(b, b.cast(x, dtypes.from_onnx(stash_type)), range(-count, 0))
    return [y, mean, 1 / b.sqrt(variance + epsilon)]


@rule("RMSNormalization", 23)
def rms_normalization(b: Builder, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    return b.cast(b.layer_norm(x, _count_trailing(x, axis), epsilon, rms=True), scale.dtype) * scale


@rule("MeanVarianceNormalization", 9)
def mean_variance_normalization(b: Builder, x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    mean, variance = _compute_moments(b, x, axes or range(x.rank))
    return (x - mean) / (b.sqrt(variance) + epsilon)


@rule("MeanVarianceNormalization", 1, 8, overridable=True)
def mean_variance_normalization_1(
    b: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """Convert the experimental form. ONNX Runtime takes its statistics over the batch too."""
    x, axes = b.with_rank(x, 4), [0, 1, 2, 3] if across_channels else [0, 2, 3]
    return mean_variance_normalization(b, x, axes=axes) if normalize_variance else x - _compute_moments(b, x, axes)[0]


@rule("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int, p: int) -> Value:
    norm = lp_norm(b, x, [axis], p)
    return x / b.where(b.not_equal(norm, 0), norm, 1)


@rule("LRN")
def lrn(b: Builder, x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    read_ints("size", [size], 1, 1)
    squares = unfold_axis(b, b.square(x), x.axis(1), Window(size, before=(size - 1) // 2, after=size // 2))
    base = b.reduce("sum", squares, 1) * (alpha / size) + bias
    return x / (b.sqrt(base * b.sqrt(base)) if beta == 0.75 else base**beta)  # two roots cost less than a power
