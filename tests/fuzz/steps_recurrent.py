"""A step that sweeps the options of RNN, GRU and LSTM."""

from tests.fuzz.growing import INT32, eighths, normal, step

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {
    "RNN": [["Relu"], ["Sigmoid"], ["Softsign"]],
    "GRU": [["Sigmoid", "Relu"], ["Sigmoid", "Softsign"]],
    "LSTM": [["Sigmoid", "Relu", "Tanh"], ["Sigmoid", "Tanh", "Softsign"]],
}


def _small(g, shape):
    return normal(g, shape) / 2


@step(3)
def recurrent(g):
    kind, direction = g.pick(*GATES), g.pick("forward", "forward", "reverse", "bidirectional")
    layout, hidden, sides = int(g.chance(0.1)), g.pick(1, 3, 4), 1 + (direction == "bidirectional")
    x = g.take(ranks=[3], filled=True, layout=lambda _: [g.size(), g.size(), g.channels])
    steps, batch = x.dims[:2][:: 1 - 2 * layout]
    rows = GATES[kind] * hidden

    def weight(*dims, chance=1.0):
        return g.data(dims, style=_small, constant=0.9) if g.chance(chance) else None

    def state():
        dims = [sides, batch][:: 1 - 2 * layout]
        return g.data([*dims, hidden], style=eighths, constant=0.3) if g.chance(0.4) else None

    lengths = None
    if g.chance(0.3):
        lengths = g.input([g.numbers.integers(g.pick(0, 1), most + 1, n, INT32) for most, n in zip(steps, batch)])
    operands = [weight(sides, rows, x.length(2)), weight(sides, rows, hidden), weight(sides, 2 * rows, chance=0.6)]
    operands += [lengths, state()]
    attributes = {"direction": direction, "hidden_size": hidden, "layout": layout or None}
    attributes["clip"] = g.pick(None, None, None, 0.5)
    attributes["activations"] = g.pick(*ACTIVATIONS[kind]) * sides if g.chance(0.3) else None
    if kind == "GRU":
        attributes["linear_before_reset"] = g.pick(0, 1)
    elif kind == "LSTM":
        operands += [state(), weight(sides, 3 * hidden, chance=0.2)]
        attributes["input_forget"] = g.pick(None, None, None, 1)
    results = g.op(kind, x, *operands, outputs=2 + (kind == "LSTM"), **attributes)
    return g.shuffled(results)[: g.between(1, len(results))]
