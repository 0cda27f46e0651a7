"""Generated programs of nested branches and loops, and of sequence operators."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import gaps
from tests.support import assert_converts

CONSTANTS = {
    **{name: np.int64(n) for n, name in enumerate(["zero", "one", "two", "three"])},
    "back": np.int64(-1),
    "many": np.int64(70),
    "yes": np.True_,
    "no": np.False_,
    "first": np.array([0]),
    "second": np.array([1]),
    "flat": np.array([-1]),
    "most": np.array([5]),
    "half": np.float32(0.5),
    "ramp": np.arange(3, dtype=np.float32),
    "none": np.zeros(0, np.float32),
}


class Program:
    """Every value is a float vector, of any length, so that any of them may stand anywhere."""

    def __init__(self, draw):
        self.draw, self.serials = draw, itertools.count()

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def names(self, count):
        return [f"v{next(self.serials)}" for _ in range(count)]

    def block(self, visible, counters, depth):
        visible, lines = list(visible), []
        for _ in range(self.draw(st.integers(0 if counters else 1, 3))):
            make = self.pick(self.simple, *[self.branch, self.loop] * (depth < 2))
            line, results = make(visible, counters, depth)
            lines.append(line)
            visible += results
        return " ".join(lines), visible

    def outputs(self, visible, count):
        names = self.names(count)
        return names, " ".join(f"{name} = Identity({self.pick(*visible[::-1])})" for name in names)

    def simple(self, visible, counters, depth):
        (y, t, u), x, z, i = self.names(3), self.pick(*visible[::-1]), self.pick(*visible), self.pick(*counters, "n")
        return self.pick(
            f"{y} = Neg({x})",
            f"{t} = ReduceSum({z}) {u} = Tanh({t}) {y} = Add({x}, {u})",
            f"{t} = Concat<axis=0>({x}, {z}) {y} = Slice({t}, first, most)",
            f"{t} = Reshape({i}, flat) {y} = Cast<to=1>({t})",
            f"{t} = Reshape({i}, flat) {y} = Slice({x}, first, {t})",
            f"{y} = Slice({x}, second, most)",
            f"{t} = Shape({x}) {y} = Cast<to=1>({t})",
        ), [y]

    def condition(self, visible, counters):
        (c, t), x = self.names(2), self.pick(*visible)
        return c, self.pick(
            f"{c} = Identity(flag)",
            f"{c} = Less({self.pick(*counters[::-1], 'n')}, two)",
            f"{t} = Size({x}) {c} = Less({t}, three)",
            f"{c} = Identity(yes)",
        )

    def branch(self, visible, counters, depth):
        (c, line), results, graphs = self.condition(visible, counters), self.names(self.pick(1, 2)), []
        for _ in range(2):
            body, inner = self.block(visible, [*counters, "n"], depth + 1)
            names, copies = self.outputs(inner, len(results))
            graphs.append(f"g () => ({', '.join(names)}) {{ {body} {copies} }}")
        return f"{line} {', '.join(results)} = If({c}) <then_branch = {graphs[0]}, else_branch = {graphs[1]}>", results

    def loop(self, visible, counters, depth):
        (i, c, row, rows, flat), carried = self.names(5), self.names(self.pick(1, 2, 0))
        body, inner = self.block([*visible, *carried], [*counters, i], depth + 1)
        (again, test), (names, copies) = self.condition(inner, [*counters, i]), self.outputs(inner, len(carried))
        finals = self.names(len(carried))
        results, after = list(finals), ""
        if not carried or self.draw(st.booleans()):
            total = f"ReduceSum({self.pick(*inner[::-1])})"
            kind, stacked = self.pick(("float[1]", total), ("int64", f"Identity({i})"), ("float[3]", "Identity(ramp)"))
            names, finals, results = [*names, f"{kind} {row}"], [*finals, rows], [*results, flat]
            copies += f" {row} = {stacked}"
            after = f"{rows}_ = Reshape({rows}, flat) {flat} = Cast<to=1>({rows}_)"
        inputs = ", ".join([f"int64 {i}", f"bool {c}", *(f"float[?] {name}" for name in carried)])
        graph = f"g ({inputs}) => ({', '.join([again, *names])}) {{ {body} {test} {copies} }}"
        trips, start = self.pick("n", "three", "one", "zero", "back"), self.pick("yes", "flag", '""', "no")
        operands = ", ".join([trips, start, *(self.pick(*visible) for _ in carried)])
        return f"{', '.join(finals)} = Loop({operands}) <body = {graph}> {after}", results


def runs_of(draw):
    sizes = st.integers(0, 4)
    return [{"N": draw(sizes), "n": draw(sizes), "flag": draw(st.booleans())} for _ in range(4)]


@given(st.data())
def test_nested_branches_and_loops(data):
    program = Program(data.draw)
    body, visible = program.block(["x", "z", "ramp", "none"], [], 0)
    names, copies = program.outputs(visible, 2)
    text = (
        f"g (float[N] x, float[2] z, int64 n, bool flag) => ({', '.join(names)}, {visible[-1]}) {{ {body} {copies} }}"
    )
    assert_converts(text, *runs_of(data.draw), weights=CONSTANTS)


@given(st.data())
def test_scan(data):
    draw = data.draw
    axis, target = draw(st.integers(-3, 2)), draw(st.integers(-3, 2))
    back, reverse = draw(st.integers(0, 1)), draw(st.integers(0, 1))
    steps, shape = draw(st.sampled_from(["N", "N", "1", "3", "70"])), ["2", "3"]
    shape.insert(axis % 3, steps)
    text = f"""g (float[2,3] start, float[{",".join(shape)}] x, float[{steps}] k, float[3] z) => (end, y, copy) {{
        end, y, copy = Scan(start, x, k) <num_scan_inputs = 2, scan_input_axes = [{axis}, 0],
            scan_input_directions = [{back}, 0], scan_output_axes = [{target}, 0],
            scan_output_directions = [{reverse}, {back}],
            body = g (float[2,3] s, float[2,3] e, float f) => (float[2,3] t, float[2,3] u, float v) {{
                p = Mul(s, f)  q = Add(p, e)  t = Tanh(q)  u = Add(s, z)  v = Identity(f) }}>
    }}"""
    assert_converts(text, *runs_of(draw), opset=draw(st.sampled_from([11, 16, 25])), onnxruntime_gaps=[gaps.EMPTY_SCAN])


@given(st.data())
def test_sequences(data):
    """Every tensor is [2, ?, 3], and the sequence is never empty."""
    pick = lambda *options: data.draw(st.sampled_from(options))  # noqa: E731
    lines = [
        pick(
            "s0 = SequenceConstruct(x, z)",
            "s0 = SequenceConstruct(z, z)",
            "w = Concat<axis=1>(x, z) s0 = SplitToSequence<axis=1>(w)",
            "w = Concat<axis=1>(x, z) s0 = SplitToSequence<axis=-2>(w, two)",
            "w = Concat<axis=1>(x, z) m = Add(n, one) s0 = SplitToSequence<axis=1>(w, m)",
            "s0 = SplitToSequence<axis=1>(z, parts)",
        )
    ]
    for k in range(data.draw(st.integers(0, 3))):
        s, item, at = f"s{k}", pick("x", "z"), pick("zero", "back", "edge")
        mapped = f"g (float[2,?,3] e) => (r) {{ r = {pick('Neg(e)', 'Concat<axis=1>(e, x)')} }}"
        grown = f"g (int64 i, bool c, seq(float[2,?,3]) a) => (c, r) {{ r = SequenceInsert(a, {item}, {at}) }}"
        branches = f"then_branch = g () => (r) {{ r = SequenceInsert({s}, {item}) }}, "
        branches += f"else_branch = g () => (r) {{ r = {pick(f'Identity({s})', 'SequenceConstruct(z)')} }}"
        step = pick(
            f"SequenceInsert({s}, {item})",
            f"SequenceInsert({s}, {item}, {at})",
            f"SequenceErase(longer{k}, {at})",
            f"SequenceErase(longer{k})",
            f"SequenceMap({s}) <body = {mapped}>",
            f"Loop({pick('n', 'two')}, yes, {s}) <body = {grown}>",
            f"If(flag) <{branches}>",
        )
        lines.append(f"longer{k} = SequenceInsert({s}, z, zero) s{k + 1} = {step}")
    s = f"s{len(lines) - 1}"
    text = f"""g (float[2,{pick("N", "1", "2")},3] x, float[2,2,3] z, int64 n, bool flag, int64 edge, int64[2] parts)
        => (count, one_of, all) {{ {" ".join(lines)}
        count = SequenceLength({s})  one_of = SequenceAt({s}, {pick("zero", "back", "edge")})
        all = ConcatFromSequence<axis = {pick(1, -2)}>({s}) }}"""
    runs = [run | {"edge": pick(0, -1), "parts": pick([1, 1], [0, 2])} for run in runs_of(data.draw)]
    assert_converts(text, *runs, weights=CONSTANTS, onnxruntime_gaps=[gaps.UNTYPED_MAP])
