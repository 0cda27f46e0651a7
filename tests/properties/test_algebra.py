"""Einsum, determinants, Fourier transforms, losses and n-grams against ONNX Runtime."""

import itertools

import numpy as np
from hypothesis import given

from tests.properties import gaps
from tests.properties.nodes import SEEDS, Chance, assert_node_converts


@given(SEEDS)
def test_einsum(seed):
    c = Chance(seed)
    dtype, dots = c.pick("float32", "float32", "int32", "int64"), c.pick(0, 0, 1, 2)
    terms = [[c.pick(*"abcdE") for _ in range(c.between(0, 3))] for _ in range(c.pick(1, 2, 2, 2, 3, 4))]
    labels = sorted({label for term in terms for label in term})
    output = [str(label) for label in c.rng.permutation(labels) if c.pick(False, True)]
    ones = {(i, label) for i in range(len(terms)) for label in [*labels, 0, 1] if c.between(0, 7) == 0}
    for term in [*terms, output] if dots else []:
        term.insert(c.between(0, len(term)), "...")
    equation = ",".join(map("".join, terms)) + c.pick("", *[" -> " + "".join(output)] * 3)

    def operands():
        axes = [[n for label in term for n in (range(dots) if label == "..." else [label])] for term in terms]
        return [
            c.data([1 if (i, n) in ones else c.size(n, high=4) for n in names], dtype) for i, names in enumerate(axes)
        ]

    assert_node_converts(c, "Einsum", operands, equation=equation, gaps=[gaps.EMPTY_EINSUM, gaps.CAPITALS_IN_EINSUM])


@given(SEEDS)
def test_det(seed):
    c = Chance(seed)
    rank, most = c.between(0, 2), c.pick(4, 20)
    assert_node_converts(
        c, "Det", lambda: [c.floats(*c.shape(rank), *[c.size("n", 1, most)] * 2)], opset=c.pick(11, 22)
    )


@given(SEEDS)
def test_grouped_matmul(seed):
    c = Chance(seed)
    flip, biased = c.pick(0, 1), c.pick(False, True)

    def operands():
        m, k, n, s, g = *map(c.size, "mkns"), c.size("g", 1, 8)
        weights = c.floats(g, n, k) if flip else c.floats(g, k, n)
        return c.floats(m, k), weights, c.indices([m, s], g, negative=False), c.floats(g, n) if biased else None

    assert_node_converts(c, "GroupedMatMul", operands, transB=flip, opset=29)


@given(SEEDS)
def test_dft(seed):
    c = Chance(seed)
    rank, inverse, onesided, sized = c.between(2, 3), c.pick(0, 1), c.pick(0, 1), c.pick(False, True)
    parts, most, old = 1 + inverse if onesided else c.pick(1, 2), c.pick(9, 9, 3000), c.pick(False, True)
    axis = c.between(0, rank - 1)

    def operands():
        shape = c.shape(rank, high=3)
        shape[axis] = c.size("given", 2, most)
        length = np.array(c.size("n", 1, most)) if sized else None
        return [c.floats(*shape, parts), length, np.array(axis - c.size("wrap", 0, 1) * (rank + 1))][: 3 - old]

    attributes = {"opset": 17, "axis": axis} if old else {"opset": 20}
    known = [gaps.RESIZED_ONE_SIDED_INVERSE] * (inverse and onesided) + [gaps.LONG_TRANSFORMS] * (most > 100)
    assert_node_converts(c, "DFT", operands, inverse=inverse, onesided=onesided, gaps=known, **attributes)


@given(SEEDS)
def test_stft(seed):
    c = Chance(seed)
    onesided, (windowed, sized) = c.pick(0, 1), c.pick((1, 0), (0, 1), (1, 1))
    parts, most = 1 if onesided else c.pick(1, 2), c.pick(12, 12, 1500)

    def operands():
        n, step = c.size("n", 1, most), c.size("step", most // 12, most)
        signal = c.floats(c.size("batch", high=2), n + c.size("more", 0, 2 * most), parts)
        return signal, np.array(step), c.floats(n) if windowed else None, np.array(n) if sized else None

    assert_node_converts(c, "STFT", operands, onesided=onesided, gaps=[gaps.LONG_TRANSFORMS] * (most > 100))


@given(SEEDS)
def test_windows(seed):
    c = Chance(seed)
    op_type, opset = c.pick("HannWindow", "HammingWindow", "BlackmanWindow"), c.pick(17, 29)
    assert_node_converts(c, op_type, lambda: [np.array(c.size("n", 3, 500))], periodic=c.pick(0, 1), opset=opset)


@given(SEEDS)
def test_mel_weight_matrix(seed):
    c = Chance(seed)

    def operands():
        edges = np.float32(c.size("low", 0, 300)), np.float32(c.size("high", 2000, 3900))
        return c.size("bands", 1, 40), c.size("length", 8, 512), c.size("rate", 8000, 44100), *edges

    assert_node_converts(c, "MelWeightMatrix", operands)


@given(SEEDS)
def test_losses(seed):
    c = Chance(seed)
    op_type, outputs = c.pick(("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2))
    rank, weighted, ignored = c.between(2, 4), c.pick(False, True), c.pick(None, 0, -100, 7)

    def operands():
        batch, classes, *rest = c.shape(rank, low=1)
        target = c.indices([batch, *rest], classes, negative=False)
        target = target if ignored is None else np.where(c.data(target.shape, "bool"), ignored, target)
        return c.floats(batch, classes, *rest), target, np.abs(c.floats(classes)) if weighted else None

    assert_node_converts(
        c, op_type, operands, outputs, ignore_index=ignored, reduction=c.pick("none", "sum", "mean"), opset=13
    )


@given(SEEDS)
def test_tf_idf(seed):
    c = Chance(seed)
    pools = [c.rng.permutation(list(itertools.product(range(3), repeat=n)))[: c.between(n == 2, 3)] for n in (1, 2, 3)]
    total, shortest, rank = sum(map(len, pools)), c.between(1, 3), c.pick(1, 2)
    assert_node_converts(
        c,
        "TfIdfVectorizer",
        lambda: [c.indices([c.size("rows", 1), c.size("n", high=12)][-rank:], 4, negative=False)],
        mode=c.pick("TF", "IDF", "TFIDF"),
        min_gram_length=shortest,
        max_gram_length=c.between(shortest, 3),
        max_skip_count=c.between(0, 4),
        ngram_counts=[0, pools[0].size, pools[0].size + pools[1].size],
        ngram_indexes=c.rng.permutation(total).tolist(),
        pool_int64s=np.concatenate([pool.ravel() for pool in pools]).tolist(),
        weights=c.pick(None, c.floats(total).tolist()),
    )
