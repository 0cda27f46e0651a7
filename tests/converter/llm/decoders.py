"""Tiny decoders with a cache, in the spellings of the usual exporters, written without PyTorch."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.converter.llm import vocabularies

HIDDEN, HEADS, WIDTH, CONTEXT = 64, 4, 16, 256
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


@dataclass
class Design:
    attention: str = "eager"  # or "sdpa", "standard" for the operator Attention, or "group" for GroupQueryAttention
    positions: str = "halves"  # or "interleaved", "learned", "cut" for tables cut short, "per-head" or "by length"
    context: int = CONTEXT
    computes_angles: bool = False  # from the positions as floats, and not from tables
    turned: int = WIDTH
    amplitude: float = 1.0
    groups: int = 2
    scale: float = WIDTH**-0.5
    windows: tuple = (0, 0)  # one for each layer
    norms: bool = False
    biases: bool = False
    gated: bool = False
    tied: bool = False
    codes: bool = False  # MatMulNBits
    experts: bool = False  # each token goes through one of several, so sizes depend on the text
    takes_positions: bool = True
    embedding: str = "plain"  # or "int8", "blocks" for GatherBlockQuantized, "twice" or "given"
    head: str = "plain"  # or "capped", or "normalised"
    mixers: tuple = ()  # layers before those of attention: "conv", "biased conv", "delta" or "plain delta"
    loudness: float = 1.0  # a factor on all that is added to the residual stream
    fault: str = ""  # what the engine's attention cannot do


class Graph:
    """`g.Add(x, 1.0)` appends a node and gives its output's name. Numbers and arrays become initializers."""

    def __init__(self):
        self.nodes, self.tensors, self._count = [], [], itertools.count()

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind}_{next(self._count)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(kind, list(map(self.named, inputs)), names, names[0], **attributes))
            return names if outputs > 1 else names[0]

        return add

    def named(self, x):
        if isinstance(x, str):
            return x
        array = np.asarray(x)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.tensors.append(numpy_helper.from_array(array, f"tensor_{next(self._count)}"))
        return self.tensors[-1].name


class _Decoder:
    def __init__(self, design, vocabulary):
        self.design, self.g, self.random, self.presents = design, Graph(), np.random.default_rng(0), {}
        g, self.states = self.g, {}
        self.past = g.Gather(g.Shape("past_key_values.0.key"), 2)
        self.total = g.Add(
            self.past, g.Gather(g.Shape("inputs_embeds" if design.embedding == "given" else "input_ids"), 1)
        )
        self.positions = (
            "position_ids" if design.takes_positions else g.Unsqueeze(g.Range(self.past, self.total, 1), [0])
        )
        self.table = self.noise(vocabulary, HIDDEN)
        x = self.embedded()
        if design.positions == "learned":
            x = g.Add(x, g.Gather(self.noise(CONTEXT + 2, HIDDEN), g.Add(self.positions, 2)))
        for index, kind in enumerate(design.mixers):
            x = g.Add(x, self.dense(self.mixed(self.norm(x), index, kind), HIDDEN, HIDDEN))
        for index, window in enumerate(design.windows):
            x = g.Add(x, self.loud(self.dense(self.attention(self.norm(x), index, window), HEADS * WIDTH, HIDDEN)))
            x = g.Add(x, self.loud((self.routed if design.experts else self.feed_forward)(self.norm(x))))
        x = self.norm(x) if design.embedding != "twice" else g.Add(x, g.Gather(-self.table, "input_ids"))
        y = g.Mul(g.MatMul(x, self.table.T), 0.2) if design.tied else self.dense(x, HIDDEN, vocabulary)
        y = {"capped": lambda: g.Mul(g.Tanh(g.Div(y, 3.0)), 3.0), "normalised": lambda: g.LogSoftmax(y)}.get(
            design.head, lambda: y
        )()
        for name, value in {"logits": y, **self.presents, **{name: y for name, (y, _) in self.states.items()}}.items():
            g.nodes.append(helper.make_node("Identity", [value], [name]))

    def noise(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def loud(self, x):
        return x if self.design.loudness == 1 else self.g.Mul(self.norm(x), self.design.loudness)

    def convolved(self, x, index, channels, has_bias, activation):
        g, bias = self.g, self.noise(channels) * has_bias
        operands = g.Transpose(x, perm=[0, 2, 1]), self.noise(channels, 1, 3) / 2, bias, f"past.{index}.conv"
        y, state = g.CausalConvWithState(*operands, activation=activation, domain="com.microsoft", outputs=2)
        self.states[f"present.{index}.conv"] = state, [channels, 2]
        return g.Transpose(y, perm=[0, 2, 1])

    def mixed(self, x, index, kind):
        g, fault = self.g, self.design.fault
        if kind.endswith("conv"):
            before, after, z = g.Split(self.dense(x, HIDDEN, 3 * HIDDEN), axis=2, num_outputs=3, outputs=3)
            return g.Mul(after, self.convolved(g.Mul(before, z), index, HIDDEN, kind != "conv", "none"))
        mixed = self.convolved(
            self.dense(x, HIDDEN, 128), index, 128, fault == "bias", "none" if fault == "linear" else "silu"
        )
        q, k, v = g.Split(mixed, [32, 32, 64], axis=2, outputs=3)
        if kind == "delta":
            q, k = (g.Reshape(g.LpNormalization(g.Reshape(y, [0, 0, 2, WIDTH])), [0, 0, 32]) for y in (q, k))
        count = HEADS * (WIDTH if fault == "decay by key" else 1)
        gate = self.dense(x, HIDDEN, count), self.noise(count), -np.geomspace(0.02, 0.5, count)
        decay = g.LinearAttentionGate(*gate, domain="com.microsoft")
        rate = g.Mul(g.Sigmoid(self.dense(x, HIDDEN, HEADS)), 1.0 if kind == "delta" else 0.1)
        settings = dict(q_num_heads=2, kv_num_heads=HEADS, scale=0.4, domain="com.microsoft", outputs=2)
        y, state = g.LinearAttention(q, k, v, f"past.{index}.recurrent", decay, rate, **settings)
        self.states[f"present.{index}.recurrent"] = state, [HEADS, WIDTH, WIDTH]
        return g.GatedRMSNorm(y, 1 + self.noise(WIDTH) / 5, self.dense(x, HIDDEN, HIDDEN), domain="com.microsoft")

    def embedded(self):
        g, table = self.g, self.table
        if self.design.embedding == "given":
            return "inputs_embeds"
        if self.design.embedding == "int8":
            codes = g.Gather(np.rint(table * 25).astype(np.int8), "input_ids")
            return g.Mul(g.Cast(codes, to=FLOAT), g.Gather(0.04 + self.noise(len(table), 1) / 200, "input_ids"))
        if self.design.embedding == "blocks":
            codes = self.random.integers(256, size=(len(table), HIDDEN // 2), dtype=np.uint8)
            scales = 0.2 + self.noise(len(table), HIDDEN // 32) / 50
            return g.GatherBlockQuantized(codes, "input_ids", scales, block_size=32, domain="com.microsoft")
        return g.Gather(table, "input_ids")

    def norm(self, x, size=HIDDEN):
        g = self.g
        root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-6))
        return g.Mul(g.Div(x, root), 1 + self.noise(size) / 5)

    def dense(self, x, inputs, outputs):
        g = self.g
        if self.design.codes:
            codes = self.random.integers(256, size=(outputs, inputs // 32, 16), dtype=np.uint8)
            scales = self.noise(outputs * inputs // 32) / (4 * inputs**0.5)
            y = g.MatMulNBits(x, codes, scales, K=inputs, N=outputs, block_size=32, domain="com.microsoft")
        else:
            y = g.MatMul(x, self.noise(inputs, outputs) / inputs**0.5)
        return g.Add(y, self.noise(outputs) / 4) if self.design.biases else y

    def feed_forward(self, x):
        inner = self.dense(x, HIDDEN, 128)
        inner = self.g.Mul(inner, self.g.Sigmoid(inner))
        return self.dense(self.g.Mul(inner, self.dense(x, HIDDEN, 128)) if self.design.gated else inner, 128, HIDDEN)

    def routed(self, x):
        g = self.g
        rows = g.Reshape(x, [-1, HIDDEN])
        choices = g.ArgMax(self.dense(rows, HIDDEN, 3), axis=1, keepdims=0)
        for expert in range(3):
            places = g.Transpose(g.NonZero(g.Equal(choices, expert)))
            results = self.feed_forward(g.GatherND(rows, places))
            rows = g.ScatterElements(rows, g.Expand(places, g.Shape(results)), results)
        return g.Reshape(rows, g.Shape(x))

    def tables(self):
        turned = self.design.turned
        angles = np.arange(self.design.context)[:, None] * 1000.0 ** (-np.arange(0, turned, 2) / turned)
        return [function(angles) * self.design.amplitude for function in (np.cos, np.sin)]

    def rotated(self, x, heads):
        g, turned, style = self.g, self.design.turned, self.design.positions
        if style == "learned":
            return x
        tables = [np.repeat(t, 2, 1) if style == "interleaved" else np.tile(t, 2) for t in self.tables()]
        tables = [g.Slice(t, [0], g.Unsqueeze(self.total, [0])) if style == "cut" else t for t in tables]
        cos, sin = (g.Unsqueeze(g.Gather(table, self.positions), [1]) for table in tables)
        if self.design.computes_angles:
            frequencies = np.tile(1000.0 ** (-np.arange(0, turned, 2) / turned), 2)
            angles = g.Mul(g.Cast(g.Unsqueeze(self.positions, [1, 3]), to=FLOAT), frequencies)
            cos, sin = g.Cos(angles), g.Sin(angles)
        sin = g.Mul(sin, np.linspace(1, -1, heads)[:, None, None]) if style == "per-head" else sin
        if style == "by length":
            sin = g.Mul(sin, g.Where(g.Greater(self.total, 100), -1.0, 1.0))
        part = g.Slice(x, [0], [turned], [3])
        if style == "interleaved":
            even, odd = (g.Unsqueeze(g.Slice(part, [start], [turned], [3], [2]), [4]) for start in (0, 1))
            other = g.Reshape(g.Concat(g.Neg(odd), even, axis=4), [0, 0, 0, -1])
        else:
            first, second = g.Split(part, axis=3, num_outputs=2, outputs=2)
            other = g.Concat(g.Neg(second), first, axis=3)
        return g.Concat(g.Add(g.Mul(part, cos), g.Mul(other, sin)), g.Slice(x, [turned], [WIDTH], [3]), axis=3)

    def mask(self, window):
        g, fault = self.g, self.design.fault
        queries, keys = g.Unsqueeze(g.Range(self.past, self.total, 1), [1]), g.Range(0, self.total, 1)
        behind = g.Sub(queries, keys)
        sees = g.And(
            g.GreaterOrEqual(behind, -CONTEXT * (fault == "bidirectional")),
            g.Less(behind, window or self.design.context),
        )
        sees = g.And(sees, g.Equal(g.Div(queries, 100), g.Div(keys, 100))) if fault == "chunks" else sees
        sees = g.And(sees, g.Cast(g.Unsqueeze("attention_mask", [1, 2]), to=TensorProto.BOOL))
        bias = g.Mul(g.Cast(behind, to=FLOAT), -0.01) if fault == "alibi" else 0.0
        return g.Where(sees, bias, np.finfo(np.float32).min)

    def attention(self, x, index, window):
        g, design = self.g, self.design
        counts = HEADS, design.groups, design.groups
        q, k, v = (self.dense(x, HIDDEN, count * WIDTH) for count in counts)
        past = [f"past_key_values.{index}.{part}" for part in ("key", "value")]
        if design.attention == "group":
            last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), 1), to=INT32)
            total = g.Cast(g.Gather(g.Shape("attention_mask"), 1), to=INT32)
            settings = dict(num_heads=HEADS, kv_num_heads=design.groups, scale=design.scale, do_rotary=1)
            settings |= dict(local_window_size=window or -1, rotary_interleaved=design.positions == "interleaved")
            settings |= dict(softcap=30.0 * (design.fault == "softcap"), domain="com.microsoft", outputs=3)
            y, k, v = g.GroupQueryAttention(q, k, v, *past, last, total, *self.tables(), **settings)
        else:
            q, k, v = (g.Reshape(y, [0, 0, count, WIDTH]) for y, count in zip((q, k, v), counts))
            q, k = (self.norm(y, WIDTH) if design.norms else y for y in (q, k))
            q, k, v = (g.Transpose(y, perm=[0, 2, 1, 3]) for y in (q, k, v))
            q, k = self.rotated(q, HEADS), self.rotated(k, design.groups)
            if design.attention == "standard":
                y, k, v = g.Attention(q, k, v, self.mask(window), *past, scale=design.scale, outputs=3)
            else:
                k, v = (g.Concat(*parts, axis=2) for parts in zip(past, (k, v)))
                y = self.spelled(q, self.repeated(k), self.repeated(v), self.mask(window))
            y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, HEADS * WIDTH])
        k = g.Slice(k, [-8], [CONTEXT], [2]) if design.fault == "forgets" else k
        self.presents |= {f"present.{index}.key": k, f"present.{index}.value": v}
        return y

    def repeated(self, x):
        g, times = self.g, HEADS // self.design.groups
        if self.design.fault == "tiled":
            return g.Tile(x, [1, times, 1, 1])
        return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, times, 1, 1]), [0, HEADS, -1, WIDTH])

    def spelled(self, q, k, v, mask):
        g, scale, fault = self.g, self.design.scale, self.design.fault
        k = g.Transpose(k, perm=[0, 1, 3, 2])
        if self.design.attention == "sdpa":
            weights = g.Softmax(g.Add(g.MatMul(g.Mul(q, scale**0.5), g.Mul(k, scale**0.5)), mask))
            return g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v)
        scores = g.Mul(g.MatMul(q, k), scale)
        scores = g.Mul(g.Tanh(g.Div(scores, 50.0)), 50.0) if fault == "softcap" else scores
        scores = g.Clip(scores, -500.0, 500.0) if fault == "clip" else scores
        return g.MatMul(g.Softmax(g.Max(g.Add(scores, mask), np.finfo(np.float32).min)), v)


def decoder(design, vocabulary):
    built, info = _Decoder(design, vocabulary), helper.make_tensor_value_info
    names = ["input_ids", "attention_mask", *["position_ids"] * design.takes_positions]
    inputs = [info(name, INT64, ["batch", name]) for name in names]
    cache = ["batch", design.groups, "past", WIDTH]
    inputs += [info(name.replace("present", "past_key_values"), FLOAT, cache) for name in built.presents]
    inputs += [
        info(name.replace("present", "past"), FLOAT, ["batch", *size]) for name, (_, size) in built.states.items()
    ]
    if design.embedding == "given":
        inputs[0] = info("inputs_embeds", FLOAT, ["batch", "steps", HIDDEN])
    outputs = [info(name, FLOAT, None) for name in ["logits", *built.presents, *built.states]]
    return make_model(built.g, inputs, outputs)


def make_model(g, inputs, outputs):
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(g.nodes, "model", inputs, outputs, g.tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def to_float16(path):
    """Make a saved decoder hold and compute in float16."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == FLOAT:
            halves = np.maximum(numpy_helper.to_array(tensor), -6e4).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(halves), tensor.name))
    for info in *model.graph.input, *model.graph.output:
        if info.type.tensor_type.elem_type == FLOAT:
            info.type.tensor_type.elem_type = TensorProto.FLOAT16
    onnx.save(model, path)


def write_source(folder, tokenizer=None, template=vocabularies.CHATML, **design):
    """A folder as Hugging Face lays it out."""
    tokenizer = tokenizer or vocabularies.in_style("gpt2")
    folder.mkdir(parents=True)
    vocabularies.save(folder, tokenizer, template)
    onnx.save(decoder(Design(**design), tokenizer.get_vocab_size()), folder / "model.onnx")
    config = {"max_position_embeddings": Design(**design).context, "vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
