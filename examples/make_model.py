"""Build a small ONNX model with a convolution, an attention block and a random op.

Usage: python examples/make_model.py OUT.onnx
"""

from __future__ import annotations

import sys

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
example (float[batch, 3, 32, 32] image) => (float[batch, 10] scores)
<int64[3] as_tokens = {0, 16, 64}, int64[1] over_tokens = {1}, float root_width = {4}>
{
    [embed]   patches = Conv <strides = [4, 4]> (image, patch_weight, patch_bias)
              active = Relu (patches)
              flat = Reshape (active, as_tokens)
              tokens = Transpose <perm = [0, 2, 1]> (flat)
    [noise]   jitter = RandomNormalLike <scale = 0.1> (tokens)
              noisy = Add (tokens, jitter)
    [norm]    x = LayerNormalization (noisy, gamma)
    [query]   q = MatMul (x, query_weight)
    [key]     k = MatMul (x, key_weight)
    [value]   v = MatMul (x, value_weight)
              k_t = Transpose <perm = [0, 2, 1]> (k)
              products = MatMul (q, k_t)
              logits = Div (products, root_width)
    [attend]  attention = Softmax (logits)
              mixed = MatMul (attention, v)
              residual = Add (noisy, mixed)
              pooled = ReduceMean <keepdims = 0> (residual, over_tokens)
    [head]    scores = MatMul (pooled, head_weight)
}
"""
WEIGHTS = {
    "patch_weight": (16, 3, 4, 4),
    "patch_bias": (16,),
    "gamma": (16,),
    "query_weight": (16, 16),
    "key_weight": (16, 16),
    "value_weight": (16, 16),
    "head_weight": (16, 10),
}


def make_model() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.4, shape).astype(np.float32), name))
    return model


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    onnx.save(make_model(), sys.argv[1])
