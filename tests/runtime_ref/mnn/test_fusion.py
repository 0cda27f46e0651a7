"""On random chains of copies, the bundled executor turns away what the real runtime gets wrong, and little else."""

import math
import re
from collections import Counter

import numpy as np
import pytest

from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import fusion
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout, PadMode, Source, UnaryKind
from tests.runtime_ref.mnn.harness import Graph, noise, x86_only

pytestmark = x86_only


class Chain:
    """A graph that grows by one op at a time. `x` is its last tensor."""

    def __init__(self, shape, seed=0):
        self.graph, self.shape, self.rng = Graph(), list(shape), np.random.default_rng(seed)
        self.x = self.graph.input(noise(*shape) + 5)

    def add(self, kind, table, *arguments):
        self.x = self.graph.op(kind, table, self.x, *arguments)

    def draw(self, low, high):
        return int(self.rng.integers(low, high))

    def compute_packed(self):
        self.x = self.graph.convert(self.graph.unary(UnaryKind.NEG, self.graph.convert(self.x)), Layout.NCHW)

    def reshape(self, shape=None, rank=0):
        left, self.shape = math.prod(self.shape), list(shape or [1] * rank)
        for factor in range(2, 2 if shape else left + 1):
            while not left % factor:
                self.shape[self.draw(0, len(self.shape))] *= factor
                left //= factor
        self.add("Reshape", params.Reshape(dims=tuple(self.shape), layout=Layout.NCHW))

    def transpose(self, axis):
        order = self.rng.permutation(len(self.shape)).tolist()
        self.add("Transpose", None, order)
        self.shape = [self.shape[at] for at in order]

    def pad(self, axis):
        counts = [self.draw(0, 3) * (at // 2 == axis) for at in range(2 * len(self.shape))]
        self.add("Padding", params.Pad(mode=PadMode.CONSTANT if self.draw(0, 3) else PadMode.EDGE), counts)
        self.shape[axis] += sum(counts)

    def concat(self, axis):
        other = [self.draw(1, 4) if at == axis else size for at, size in enumerate(self.shape)]
        self.add("Concat", params.Axis(axis=axis), noise(*other) + 9)
        self.shape[axis] += other[axis]

    def slice(self, axis):
        start = self.draw(0, self.shape[axis])
        kept = range(start, self.draw(start, self.shape[axis]) + 1, 1 if self.draw(0, 3) else 2)
        self.add("StridedSlice", params.StridedSlice(from_type=1), [start], [kept.stop], [axis], [kept.step])
        self.shape[axis] = len(kept)

    def split(self, axis):
        if self.shape[axis] > 1:
            first = self.draw(1, self.shape[axis])
            self.shape[axis] -= first
            table = params.Split(axis=axis, points=[first, self.shape[axis]], source=Source.ONNX)
            _, self.x = self.graph.op("Slice", table, self.x, outputs=2)

    def gather(self, axis):
        indices = [self.draw(0, self.shape[axis]) for _ in range(self.draw(1, 3))]
        self.add("GatherV2", None, indices, axis)
        self.shape[axis] = len(indices)


def random_chain(seed):
    """A packed image or a tensor that is written in parts, and then one or two reshaped copies of it."""
    rng = np.random.default_rng([seed, 1])
    if packed := rng.random() < 0.4:
        chain = Chain([int(rng.choice(sizes)) for sizes in ([1, 2], [2, 3, 4, 8, 16], [1, 2, 3], [1, 2, 3])], seed)
        chain.compute_packed()
    else:
        chain = Chain(rng.integers(2, 7, rng.integers(1, 3)).tolist(), seed)
        rng.choice([chain.pad, chain.concat])(chain.draw(0, len(chain.shape)))
    for _ in range(rng.choice([1, 1, 2])):
        chain.reshape(rank=4 if packed else chain.draw(1, 4))
        step = rng.choice([chain.transpose, chain.pad, chain.concat, chain.slice, chain.split, chain.gather])
        step(chain.draw(0, len(chain.shape)))
    if packed and rng.random() < 0.5:
        chain.compute_packed()
    return chain


def outcome(chain, monkeypatch):
    """The quirk that the bundled executor reports, if any, and whether the real runtime is right."""
    try:
        quirk, (expected,) = "", chain.graph.run(chain.x)
    except CannotVerifyError as error:
        quirk = re.search(r"quirk \((.*?)\)", str(error))[1]
        with monkeypatch.context() as patched:
            patched.setattr(fusion.Fusion, "follow", lambda *_: None)
            (expected,) = chain.graph.run(chain.x)
    real = chain.graph.run_real(chain.x)
    return quirk, real is not None and np.array_equal(real[0], expected)


def test_random_chains(monkeypatch):
    outcomes = {seed: outcome(random_chain(seed), monkeypatch) for seed in range(500)}
    assert not [seed for seed, (quirk, right) in outcomes.items() if not quirk and not right]
    reported = Counter(right for quirk, right in outcomes.values() if quirk)
    assert reported[False] and not reported[True]


@pytest.mark.parametrize(("image", "shape", "axis"), [((2, 2, 3, 1), (3, 2, 2, 1), 1), ((1, 4, 1, 3), (1, 3, 2, 2), 2)])
def test_a_copy_between_packed_tensors_that_carries_into_another_axis(image, shape, axis, monkeypatch):
    chain = Chain(image)
    chain.compute_packed()
    chain.reshape(shape)
    chain.split(axis)
    chain.compute_packed()
    assert outcome(chain, monkeypatch) == ("packed-copy-steps", False)
