"""MNNConvert's flags: how each is spelled, and what becomes of it here. The table in the docs is made from this one."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

from onnx2mnn.errors import UsageError, did_you_mean, printable

_TRUTHS = {"1": True, "true": True, "0": False, "false": False}
_SHORT = {"f": "framework", "h": "help", "v": "version"}


class Flag(NamedTuple):
    """One of MNNConvert's flags, which does `job`. A value that is not among `takes` stops it, with `instead`.

    MNNConvert turns a "switch" on whenever it is there, whatever its value. It reads the value of a "bool".
    """

    kind: Literal["switch", "bool", "int", "float", "text"]
    job: str = ""
    takes: Container[Any] | None = None
    instead: str = ""


def _stops(kind: Literal["switch", "text"], instead: str) -> Flag:
    return Flag(kind, "", (), instead)


_COMPRESS = "to make the file smaller, use `--fp16` or `--weightQuantBits 8`"

FLAGS = {
    "framework": Flag(
        "text",
        "`ONNX` converts; `MNN` is for `--info`. Also `-f`",
        ("ONNX", "MNN"),
        "export the model to ONNX and pass `-f ONNX`, or use MNNConvert",
    ),
    "modelFile": Flag("text", "The model to read"),
    "MNNModel": Flag("text", "The file to write"),
    "bizCode": Flag("text", "As `--biz-code`, with MNNConvert's default, `MNNTest`"),
    "fp16": Flag("switch", "As `--fp16`"),
    "weightQuantBits": Flag("int", "From 2 to 8, as `--weight-bits`; 0 is off", (0, *range(2, 9)), "use 2 to 8"),
    "weightQuantBlock": Flag(
        "int",
        "As `--weight-block`; -1 or 0 gives each channel one scale",
        range(0, 2**31, 16),
        "use a multiple of 16",
    ),
    "weightQuantAsymmetric": Flag(
        "bool", "On: each scale has a zero point", (True,), "leave it out: quantisation is always asymmetric"
    ),
    "weightQuantScaleBit": Flag(
        "int", "32: scales are float32", (32,), "leave it out, and use a larger `--weightQuantBlock` for fewer scales"
    ),
    "hqq": Flag("switch", "On: scales and zero points are always fitted to the weights"),
    "splitBlockQuant": _stops("switch", "leave out `--weightQuantBlock` too, if your backend cannot run blocks"),
    "compressionParamsFile": _stops("text", "use `onnx2mnn convert --inputs SAMPLES` with `--int8` or `--max-error`"),
    "detectSparseSpeedUp": _stops("switch", f"leave it out: weights are stored dense; {_COMPRESS}"),
    "saveExternalData": Flag("switch", "As `--external-weights`"),
    "batch": Flag(
        "int",
        "Fixes the first size of each input where it is dynamic, as `--input-shape` does; 0 is off",
        range(2**31),
        "give a positive size",
    ),
    "inputConfigFile": Flag("text", "Fixes the shapes in its `input_names` and `input_dims`, as `--input-shape` does"),
    "saveStaticModel": Flag("switch", "As `--static`, and requires every input's shape to be fixed"),
    "keepInputFormat": Flag(
        "bool",
        "On: inputs keep ONNX's layout",
        (True,),
        "leave it out and fill the input in ONNX's layout; inputs are never NC4HW4",
    ),
    "optimizeLevel": Flag(
        "int",
        "1 or 2: applies the rewrites that are right for every input, and no others",
        (1, 2),
        "use 1; to look at an inner value, use `onnx2mnn convert --outputs`",
    ),
    "optimizePrefer": Flag("int", "0 or 2: ops are chosen for speed", (0, 2), _COMPRESS),
    "useGeluApproximation": Flag("int", "1 is `--fast-math`; 0, the default here, is exact", (0, 1), "use 0 or 1"),
    "convertMatmulToConv": Flag(
        "int",
        "1: a product with a constant may become a convolution",
        (1,),
        "leave it out, or keep the product by making its weight an input of the model",
    ),
    "alignDenormalizedValue": Flag(
        "int", "0: denormal weights are kept", (0,), "leave it out, and zero such weights in the ONNX model"
    ),
    "transformerFuse": _stops("switch", "leave it out; convert a language model with `onnx2mnn llm`"),
    "transformerFuseC4": Flag(
        "int", "0: no fused transformer ops", (0,), "leave it out; convert a language model with `onnx2mnn llm`"
    ),
    "groupConvNative": _stops("switch", "leave it out: the form of each grouped convolution is chosen for you"),
    "useOriginRNNImpl": _stops("switch", "leave it out: the form of each recurrent layer is chosen for you"),
    "targetVersion": Flag("float", "As `--target-version`; `3`, `3.0` and `3.0f` are the same"),
    "allowCustomOp": Flag("switch", "Converts the operators of providers, and stops at any other unknown one"),
    "customOpLibs": _stops("text", "it is for TorchScript; add operators with `--provider`"),
    "provider": Flag("text", "Not MNNConvert's: loads a provider, and may be repeated"),
    "testdir": Flag("text", "Verifies the result on that folder's data, and prints `TEST_SUCCESS` or `TESTERROR`"),
    "thredhold": Flag("float", "The largest difference that `--testdir` allows, as a share of the largest value: 0.01"),
    "testconfig": _stops(
        "text", "leave it out to test on the CPU; for half precision, `onnx2mnn verify --precision fp16`"
    ),
    "info": Flag("switch", "Prints the inputs, outputs, version and metadata of the `.mnn` file"),
    "JsonFile": _stops("text", "use `onnx2mnn inspect FILE --json`"),
    "OP": Flag("switch", "Lists the operators that convert"),
    "dumpPass": _stops("switch", "use `onnx2mnn inspect FILE --json` to see the result"),
    "authCode": _stops("text", "put the code in `--bizCode`, or in the model's `metadata_props`"),
    "forTraining": _stops("switch", "onnx2mnn writes files for inference; use MNNConvert for training"),
    "benchmarkModel": _stops("switch", f"leave it out: weights are always written; {_COMPRESS}"),
    "prototxt": _stops("text", "it is for Caffe; leave it out"),
    "debug": Flag("switch", "Shows the traceback of an error"),
    "version": Flag("switch", "Prints the version. Also `-v`"),
    "help": Flag("switch", "Prints this table. Also `-h`"),
}


def parse(words: Sequence[str]) -> dict[str, Any]:
    """The flags' values by name. The last of a repeated flag counts."""
    given: dict[str, Any] = {}
    rest = [part for word in words for part in _unbundled(word)][::-1]
    while rest:
        word = rest.pop()
        if word == "--" and not rest:
            break
        name, _, text = word.lstrip("-").partition("=")
        name = _SHORT.get(name, name)
        if not word.startswith("-") or not name:
            raise UsageError(printable(f"'{word}' belongs to no flag; a command, such as convert, must come first"))
        if name not in FLAGS:
            hint = did_you_mean(name, FLAGS) or "; a command, such as convert, must come before its options"
            raise UsageError(printable(f"MNNConvert has no flag {word}{hint}"))
        value = _truth(name, text, rest) if FLAGS[name].kind in ("switch", "bool") else _value(name, text, rest)
        given[name] = [*given.get(name, ()), value] if name == "provider" else value
    _check(given)
    return given


def _unbundled(word: str) -> list[str]:
    bundle = word.startswith("-") and len(word) > 2 and set(word[1:]) <= set(_SHORT)
    return [f"-{letter}" for letter in word[1:]] if bundle else [word]


def _truth(name: str, text: str, rest: list[str]) -> bool:
    """Read a boolean flag. Where MNNConvert does the opposite of what the line says, neither reading is safe."""
    text = text or (rest.pop() if rest and rest[-1].lower() in _TRUTHS else "1")
    if text.lower() not in _TRUTHS:
        raise UsageError(printable(f"--{name} takes 1 or 0, not '{text}'"))
    if not _TRUTHS[text.lower()] and FLAGS[name].kind == "switch":
        raise UsageError(f"MNNConvert reads --{name}={text} as on; write --{name} alone for that, or else leave it out")
    return _TRUTHS[text.lower()]


def _value(name: str, text: str, rest: list[str]) -> Any:
    if not text and (not rest or rest[-1].startswith("--")):
        raise UsageError(f"--{name} needs a value")
    text, kind = text or rest.pop(), FLAGS[name].kind
    if kind == "text":
        return text
    try:
        number = int(text) if kind == "int" else float(text.removesuffix("f"))
    except ValueError:
        number = math.nan
    if not (isinstance(number, int) or 0 <= number < math.inf):
        raise UsageError(printable(f"--{name} takes {'an integer' if kind == 'int' else 'a number'}, not '{text}'"))
    return 0 if (name, number) == ("weightQuantBlock", -1) else number


def _check(given: dict[str, Any]) -> None:
    """Refuse, in one message, every flag that cannot do its job."""
    faults = []
    for name, value in given.items():
        flag = FLAGS[name]
        if flag.takes is not None and value not in flag.takes:
            spelled = f"--{name}={value + 0 if flag.kind == 'bool' else value}" if flag.job else f"--{name}"
            faults.append(printable(f"{spelled} is not supported; {flag.instead.replace('`', '')}"))
    if faults:
        raise UsageError("\nerror: ".join(faults))


def describe_flag(flag: Flag) -> str:
    stop = f"{'Any other value stops' if flag.job else 'Stops'}: {flag.instead}" if flag.instead else ""
    return ". ".join(filter(None, [flag.job, stop])) + "."
