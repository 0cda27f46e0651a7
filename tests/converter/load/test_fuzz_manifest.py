"""Each damaged manifest gives jobs or our own error. A failure names the seed that repeats it."""

import pickle
import random
from collections import Counter

from onnx2mnn.converter.batch.cache import make_key
from onnx2mnn.converter.batch.choices import KEYS
from onnx2mnn.converter.batch.planning import plan_jobs
from onnx2mnn.errors import UsageError
from tests.converter.load.mutations import RUNS, mutate_bytes

LINES = [
    *("format = 1", "[defaults]", "fp16 = true", "verify = true", "rtol = 1e-3", 'providers = ["a.py", "b.c"]'),
    *("[[models]]", 'path = "sub"', "input_ranges = { x = [0, 1] }", "verify_shapes = { x = [2, 3] }"),
    *("[[models]]", 'path = "a.onnx"', 'output = "x/a.mnn"', 'inputs = "a.npz"', "input_shapes = { x = [1, -1] }"),
]
VALUES = [
    *("true", "false", "0", "8", "-1", "16", "9" * 400, "9" * 5000, "0x" + "f" * 5000, "0.5", "1e400", "nan", "-inf"),
    *("1979-05-27", "07:32:00", "[]", "{}", '""', '"."', '"sub"', '"a.onnx"', '"a.mnn"', '"../a.mnn"', '"C:a.mnn"'),
    *('"\\u0000"', '"\\u001b[2J"', '"reference"', '"fp16"', '"ab"', '"12"', f'"{"a" * 5000}.mnn"', "'a\\b.mnn'"),
]
NAMES = [*KEYS, "path", "output", "format", "models", "defaults", "path.x", '"\\n"']


def value(rng):
    match rng.randrange(8):
        case 0:
            return f"[{', '.join(value(rng) for _ in range(rng.randrange(3)))}]"
        case 1:
            return f"{{ x = [{value(rng)}, {value(rng)}] }}" if rng.randrange(2) else f"{{ x = {value(rng)} }}"
    return rng.choice(VALUES)


def mutate(rng):
    lines = list(LINES)
    if rng.randrange(4) == 0:
        return mutate_bytes(rng, "\n".join(lines).encode())
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(lines))
        replacements = [], [f"{rng.choice(NAMES)} = {value(rng)}", lines[at]], [rng.choice(LINES)]
        lines[at : at + 1] = rng.choice([*replacements, [f"{lines[at].split(' = ')[0]} = {value(rng)}"]])
    return "\n".join(lines).encode()


def test_the_manifest_reader(tmp_path):
    folder = tmp_path / "a/b"  # so that a mutated path of ".." stays among our own files
    (folder / "sub").mkdir(parents=True)
    for name in "a.onnx", "sub/b.onnx":
        (folder / name).touch()
    outcomes = Counter()
    for seed in range(RUNS):
        (folder / "m.toml").write_bytes(
            mutate(random.Random(seed)).replace(b'"/', b'"./')
        )  # never search the whole disk
        try:
            for job in plan_jobs([folder / "m.toml"], folder / "out", {}):
                assert job.output.is_relative_to(folder / "out") and ".." not in job.output.parts
                assert pickle.loads(pickle.dumps(job)) == job
                samples = job.verification and job.verification.samples._replace(inputs=None)
                make_key(job.options, job.verification and job.verification._replace(samples=samples))
            outcomes["read"] += 1
        except UsageError as error:
            assert str(error).isprintable(), f"seed {seed}"
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcomes["read"], outcomes["refused"]) >= RUNS // 20, "the mutations are too mild or too harsh"
