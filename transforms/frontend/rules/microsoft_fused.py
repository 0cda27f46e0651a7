"""Converts the norms, activations and products that ONNX Runtime's optimiser fuses."""

from __future__ import annotations

from onnx import helper

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.activations import gelu, swish
from onnx2mnn.transforms.frontend.rules.gathering import gather
from onnx2mnn.transforms.frontend.rules.products import gemm
from onnx2mnn.transforms.ir import Builder, Value, present, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32
from onnx2mnn.transforms.ir.ops import Rsqrt

_GEMM_ACTIVATIONS = {
    *("Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
}


def _add_bias(x: Value, term: Value | None) -> Value:
    return x if term is None else x + term


@rule("Gelu", domain=MICROSOFT)
@rule("BiasGelu", domain=MICROSOFT)
def bias_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, _add_bias(x, bias), approximate="none")


@rule("FastGelu", domain=MICROSOFT)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, _add_bias(x, bias), approximate="tanh")


@rule("QuickGelu", domain=MICROSOFT)
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@rule("BiasAdd", domain=MICROSOFT)
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@rule("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    value, gate = b.split(x + bias, -1, [b.dim(bias, 0) // 2] * 2)
    return value * bias_gelu(b, gate)


def _compute_moments(b: Builder, x: Value, count: int, epsilon: float, rms: bool) -> tuple[Value, Value]:
    """Return the mean and the inverse deviation over the last `count` axes."""
    x, axes = b.cast(x, FLOAT32), range(x.rank - count, x.rank)
    mean = b.reduce("mean", x, axes, keep=True)
    inverse = b.unary(Rsqrt, b.reduce("mean", b.square(x if rms else x - mean), axes, keep=True) + epsilon)
    return b.fill(b.dims(mean), 0.0) if rms else mean, inverse


@rule("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the default domain
@rule("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    b: Builder, x: Value, gamma: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    count = x.rank - x.axis(axis)
    y = b.layer_norm(b.cast(x, gamma.dtype), count, epsilon, gamma, rms=True)
    return y, _compute_moments(b, x, count, epsilon, rms=True)[1]


@rule("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    return _normalize_sum(b, x, skip, bias, gamma, beta, epsilon, rms=False)


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    return _normalize_sum(b, x, skip, bias, gamma, None, epsilon, rms=True)


def _normalize_sum(
    b: Builder, x: Value, skip: Value, bias: Value | None, gamma: Value, beta: Value | None, epsilon: float, rms: bool
) -> tuple[Value, ...]:
    """Return the normalised `x + bias + skip`, its mean, its inverse deviation, and the sum itself."""
    # The bias is added first, so that it can fold into the product that `x` comes from.
    total = b.assume(_add_bias(x, bias) + skip, shape=x.shape)
    return b.layer_norm(total, 1, epsilon, gamma, beta, rms), *_compute_moments(b, total, 1, epsilon, rms), total


@rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # the CPU kernel always counts
) -> tuple[Value, Value, Value]:
    ids = b.with_rank(ids, 2)
    batch, steps = b.dims(ids)
    total = gather(b, present(words, "word_embedding"), ids)
    terms = [gather(b, present(places, "position_embedding"), b.iota(steps) if positions is None else positions)]
    if segment_ids is not None:
        terms.append(gather(b, present(segments, "segment_embedding"), segment_ids))
    total = b.assume(sum(terms, total), shape=total.shape)
    counts = b.fill([batch], 0, INT32) if mask is None else b.reduce("sum", b.cast(b.equal(mask, 1), INT32), 1)
    return b.layer_norm(total, 1, epsilon, gamma, beta), counts, total


@rule("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    b: Builder,
    x: Value,
    w: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    node: NodeInfo,
) -> Value:
    y = gemm(b, x, w, c, alpha=alpha, beta=beta, transA=transA, transB=transB, node=node)
    if not activation:
        return y
    require_supported("activation", activation, _GEMM_ACTIVATIONS)
    inner = helper.make_node(
        activation, ["x"], ["y"], alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )
    activated: Value = node.lowering.expand(b, [inner], {"x": y}, ["y"])[0]
    return activated


@rule("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    x, y = (b.move_axis(z, 0, -2) if moved else z for z, moved in ((x, transBatchA), (y, transBatchB)))
    return b.matmul(x, y, bool(transA), bool(transB)) * alpha
