"""GELU with the constants of a 16-bit model."""

import numpy as np
import pytest

from tests.support import assert_converts, op_counts


@pytest.mark.parametrize(
    ("product", "root", "erfs"),
    [
        ("p = Mul(x, g) y = Mul(p, half)", 1.4140625, 0),
        ("p = Mul(x, half) y = Mul(g, p)", 1.4140625, 0),
        ("y = Mul(x, g)", 1.5, 1),
        ("p = Neg(x) y = Mul(p, g)", 1.4140625, 1),
    ],
)
def test_a_rounded_root_of_two_still_makes_a_gelu(product, root, erfs):
    text = f"g (float[300] x) => (float[300] y) {{ d = Div(x, root) e = Erf(d) g = Add(e, one) {product} }}"
    weights = {"root": np.float32(root), "one": np.float32(1), "half": np.float32(0.5)}
    net = assert_converts(text, {"x": np.linspace(-6, 6, 300)}, weights=weights, rtol=0, atol=1.5e-5)
    assert op_counts(net)["ERF"] == erfs
