"""A provider that replaces Relu and adds com.example::NoisyRelu. docs/providers.md walks through it."""

import math

import numpy as np

from onnx2mnn.provider import Builder, Value, operator, random_normal, refuse


def noisy_relu_reference(x, *, mean, variance, draw):
    noise = draw("normal", x.shape, mean, math.sqrt(variance))
    return np.maximum(x + noise, 0)


@operator(
    "NoisyRelu",
    domain="com.example",
    opsets=1,
    inputs={"x": ["float32"]},
    attributes={"mean": 0.0, "variance": 1.0},
    reference=noisy_relu_reference,
)
def noisy_relu(b: Builder, x: Value, *, mean: float, variance: float) -> Value:
    if not variance >= 0:
        refuse(f"variance={variance} is not 0 or more", "export the model with a valid variance")
    noise = random_normal(b, b.dims(x), mean, math.sqrt(variance))
    return b.relu(x + noise)


def relu_reference(x):
    return np.maximum(x, 0)


@operator("Relu", inputs={"x": None}, reference=relu_reference, replaces=True)
def relu(b: Builder, x: Value) -> Value:
    return b.maximum(x, 0)
