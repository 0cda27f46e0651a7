"""Generated RNN, GRU and LSTM nodes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import gaps
from tests.support import assert_converts

KINDS = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
PARAMETERS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
PARAMETERS |= {"HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
rarely = st.sampled_from([False, False, False, True])


def activation_attributes(draw, count):
    names = draw(st.lists(st.sampled_from(sorted(PARAMETERS)), min_size=count, max_size=count))
    attributes = {"activations": "[" + ",".join(f'"{name}"' for name in names) + "]"}
    for least, key in enumerate(("activation_alpha", "activation_beta"), 1):
        if values := [draw(st.sampled_from([0.3, 0.6])) for name in names if PARAMETERS[name] >= least]:
            attributes[key] = values
    return attributes


@given(st.data())
def test_recurrent_operators(data):
    draw = data.draw
    op, opset = draw(st.sampled_from(sorted(KINDS))), draw(st.sampled_from([7, 14, 22]))
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    (gates, functions), count = KINDS[op], 1 + (direction == "bidirectional")
    hidden, width = draw(st.sampled_from([1, 2, 5, 8, 17])), draw(st.sampled_from([1, 3, 9]))
    attributes = {"hidden_size": hidden, "direction": f'"{direction}"'}
    layout = opset >= 14 and draw(rarely)
    options = {"layout": 1} if layout else {}
    options |= {"clip": 0.7} if draw(rarely) else {}
    options |= activation_attributes(draw, functions * count) if draw(rarely) else {}
    options |= {"linear_before_reset": 1} if op == "GRU" and draw(st.booleans()) else {}
    options |= {"input_forget": 1} if op == "LSTM" and draw(rarely) else {}
    sizes = st.sampled_from([1, 2, 3, 5, 0])
    steps, batch = draw(st.one_of(st.just("T"), sizes)), draw(st.one_of(st.just("N"), sizes))
    state = [batch, count, hidden] if layout else [count, batch, hidden]
    shapes = {"x": [batch, steps, width] if layout else [steps, batch, width]}
    shapes |= {"w": [count, gates * hidden, width], "r": [count, gates * hidden, hidden]}
    optional = {"b": [count, 2 * gates * hidden], "lens": [batch], "h": state}
    optional |= {"c": state, "p": [count, 3 * hidden]} if op == "LSTM" else {}
    shapes |= {name: shape for name, shape in optional.items() if draw(rarely if name == "p" else st.booleans())}
    rng, runs = np.random.default_rng(draw(st.integers(0, 9))), []
    stored = [name for name in "wrbp" if name in shapes and not draw(rarely)]
    weights = {name: rng.normal(0, 0.3, shapes[name]).astype(np.float32) for name in stored}
    for _ in range(3):
        t, n = (size if isinstance(size, int) else draw(sizes) for size in (steps, batch))
        runs.append({"T": t, "N": n, "lens": rng.integers(0, t + 1, n), "r": rng.normal(0, 0.3, shapes["r"])})
        runs[-1] = {name: value for name, value in runs[-1].items() if name not in stored}
    inputs = [
        f"{'int32' if name == 'lens' else 'float'}[{','.join(map(str, shape))}] {name}"
        for name, shape in shapes.items()
        if name not in stored
    ]
    results = ["y", "yh", "yc"][: 2 + (op == "LSTM")]
    wanted = sorted(draw(st.sets(st.sampled_from(results), min_size=1)))
    operands = ", ".join(name if name in shapes else '""' for name in ["x", "w", "r", *optional])
    listed = ", ".join(f"{name} = {value}" for name, value in (attributes | options).items())
    text = f"g ({', '.join(inputs)}) => ({', '.join(wanted)}) {{ {', '.join(results)} = {op} <{listed}> ({operands}) }}"
    known = [gaps.BATCH_FIRST]
    known += [gaps.EMPTY_RECURRENCE] * (not all(run["T"] and run["N"] for run in runs))
    assert_converts(text, *runs, opset=opset, weights=weights, onnxruntime_gaps=known)
