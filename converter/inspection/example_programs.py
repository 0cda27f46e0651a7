"""Whole programs that run one .mnn file. They are ASCII, and names reach them only as literals or through `_remark`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from string import Template
from typing import Any

from onnx2mnn.converter.inspection.example_inputs import Filled
from onnx2mnn.converter.reports.text import shape_text
from onnx2mnn.errors import printable

Facts = Mapping[str, Any]

_PYTHON = Template('''\
"""Run an MNN model once. Needs: pip install MNN numpy"""

${imports}import MNN
import MNN.expr as F
import numpy as np

${remarks}MODEL = $path

# Put your own data here, and keep the types.
inputs = {
$inputs}
output_names = $outputs

TYPES = {"float32": F.float, "int32": F.int, "int8": F.int8, "uint8": F.uint8}


def variable(array, layout=F.NCHW):
    """MNN's copy of an array. NCHW means plain row-major order, at any rank."""
    return F.const(array.tobytes(), list(array.shape), layout, TYPES[array.dtype.name])


config = {"backend": 0, "precision": $precision, "numThread": 4}  # the CPU, with Precision_$mode
runtime = MNN.nn.create_runtime_manager((config,))
module = MNN.nn.load_module_from_file(MODEL, list(inputs), output_names, runtime_manager=runtime)
results = module.forward($variables)
if len(results) != len(output_names):
    raise SystemExit("MNN could not run the model")

for name, result in zip(output_names, results):
    if result.data_format == F.NC4HW4:
        result = F.convert(result, F.NCHW)
    print(ascii(name), result.shape)  # np.array(result.read()) copies the values
''')

_CPP_HEAD = """\
// Runs an MNN model once, through the $api API.
// Build: c++ -std=c++11 main.cpp -I MNN/include -L MNN/build $libraries
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

"""

_CPP_SETTINGS = """\
static int fail(const char* what) {
    std::fprintf(stderr, "MNN could not %s the model\\n", what);
    return 1;
}

static void show(const char* name, const std::vector<int>& shape) {
    std::printf("%s [", name);
    for (size_t i = 0; i < shape.size(); ++i) std::printf(i ? ", %d" : "%d", shape[i]);
    std::printf("]\\n");
}

int main() {
$remarks    const char* path = $path;
    const std::vector<std::string> outputNames = {$outputs};
$labels
    MNN::BackendConfig backend;
    backend.precision = MNN::BackendConfig::Precision_$mode;
    MNN::ScheduleConfig config;
    config.type = MNN_FORWARD_CPU;
    config.numThread = 4;
    config.backendConfig = &backend;

"""

_CPP_MODULE = Template(
    _CPP_HEAD
    + """\
#include <MNN/expr/ExprCreator.hpp>
#include <MNN/expr/Module.hpp>

using namespace MNN::Express;

// An input with one value everywhere. NCHW means plain row-major order, at any rank.
template <typename T>
static VARP filled(const std::vector<int>& shape, T value, Dimensionformat layout) {
    VARP input = _Input(shape, layout == NHWC ? NHWC : NCHW, halide_type_of<T>());
    const size_t count = input->getInfo()->size;
    if (count > 0) std::fill_n(input->writeMap<T>(), count, value);
    return layout == NC4HW4 ? _Convert(input, NC4HW4) : input;
}

"""
    + _CPP_SETTINGS
    + """\
    const std::vector<std::string> inputNames = {$names};
    std::shared_ptr<Executor::RuntimeManager> runtime(Executor::RuntimeManager::createRuntimeManager(config));
    std::shared_ptr<Module> module(Module::load(inputNames, outputNames, path, runtime), Module::destroy);
    if (!module) return fail("load");

    // Put your own data here, and keep the types and the order.
    std::vector<VARP> inputs;
$inputs
    std::vector<VARP> outputs = module->onForward(inputs);
    if (outputs.size() != outputNames.size()) return fail("run");
    for (size_t i = 0; i < outputs.size(); ++i) {
        VARP output = outputs[i];
        if (!output->getInfo()) return fail("run");
        if (output->getInfo()->order == NC4HW4) output = _Convert(output, NCHW);
        show($shown[i].c_str(), output->getInfo()->dim);  // output->readMap<float>() or <int32_t> has the values
    }
    return 0;
}
"""
)

_CPP_SESSION = Template(
    _CPP_HEAD
    + """\
#include <MNN/Interpreter.hpp>

// Gives an input one value everywhere. CAFFE means plain row-major order, at any rank.
template <typename T>
static void fill(MNN::Tensor* input, T value, MNN::Tensor::DimensionType layout) {
    if (!input) return;  // a session drops an input that nothing reads
    MNN::Tensor host(input, layout);
    std::fill_n(host.host<T>(), host.elementSize(), value);
    input->copyFromHostTensor(&host);
}

"""
    + _CPP_SETTINGS
    + """\
    std::shared_ptr<MNN::Interpreter> net(MNN::Interpreter::createFromFile(path), MNN::Interpreter::destroy);
    config.saveTensors = outputNames;
    MNN::Session* session = net ? net->createSession(config) : nullptr;
    if (!session) return fail("load");

    // Put your own data here, and keep the types. The file is static, so the shapes cannot change.
    std::map<std::string, MNN::Tensor*> inputs = net->getSessionInputAll(session);
$inputs
    if (net->runSession(session) != MNN::NO_ERROR) return fail("run");
    for (size_t i = 0; i < outputNames.size(); ++i) {
        MNN::Tensor* output = net->getSessionOutput(session, outputNames[i].c_str());
        MNN::Tensor host(output, output->getDimensionType());
        output->copyToHostTensor(&host);
        show($shown[i].c_str(), host.shape());  // host.host<float>() or <int32_t> has the values
    }
    return 0;
}
"""
)

_CPP_TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t", "uint8": "uint8_t"}
_PYTHON_LAYOUTS = {"NHWC": "variable({}, F.NHWC)", "NC4HW4": "F.convert(variable({}), F.NC4HW4)"}


def python_program(facts: Facts, inputs: Sequence[Filled]) -> str:
    rows, variables = [], []
    for x, port in _fed(facts, inputs):
        value = "secrets.randbits(31)" if x.name == facts["seed"] else x.value
        rows.append(f"    {x.name!a}: np.full({x.shape}, {value}, np.{x.dtype}),{_about(port, '#')}\n")
        variables.append(_PYTHON_LAYOUTS.get(port["layout"], "variable({})").format(f"inputs[{x.name!a}]"))
    is_plain = all(port["layout"] not in _PYTHON_LAYOUTS for port in facts["inputs"])
    return _PYTHON.substitute(
        imports="import secrets\n\n" if facts["seed"] else "",
        remarks="".join(f"# {line}\n" for line in _remarks(facts)),
        path=ascii(facts["model"]),
        inputs="".join(rows),
        outputs=ascii([port["name"] for port in facts["outputs"]]),
        precision={"High": 1, "Low": 2}[_mode(facts)],
        mode=_mode(facts),
        variables="[variable(array) for array in inputs.values()]" if is_plain else f"[{', '.join(variables)}]",
    )


def cpp_program(facts: Facts, inputs: Sequence[Filled]) -> str:
    """A static file gets the Session API, since MNN's smallest build has no other."""
    rows, is_static = [], facts["static"]
    for x, port in _fed(facts, inputs):
        value = "std::random_device{}() >> 1" if x.name == facts["seed"] else x.value
        kind, layout = _CPP_TYPES[x.dtype], port["layout"] if port["layout"] in _PYTHON_LAYOUTS else "NCHW"
        if is_static:
            tensor = f"inputs[{_cpp_text(x.name)}]"
            call = f"fill<{kind}>({tensor}, {value}, MNN::Tensor::{'TENSORFLOW' if layout == 'NHWC' else 'CAFFE'})"
        else:
            call = f"inputs.push_back(filled<{kind}>({{{', '.join(map(str, x.shape))}}}, {value}, {layout}))"
        rows.append(f"    {call};{_about(port, '//', with_shape=is_static)}\n")
    names = [port["name"] for port in facts["outputs"]]
    labels = "" if all(map(str.isprintable, names)) else ", ".join(_cpp_text(printable(name)) for name in names)
    return (_CPP_SESSION if is_static else _CPP_MODULE).substitute(
        api="Session" if is_static else "Module",
        libraries="-lMNN" if is_static else "-L MNN/build/express -lMNN_Express -lMNN",
        remarks="".join(f"    // {line}\n" for line in _remarks(facts)),
        path=_cpp_text(facts["model"]),
        names=", ".join(_cpp_text(x.name) for x, _ in _fed(facts, inputs)),
        inputs="".join(rows),
        outputs=", ".join(map(_cpp_text, names)),
        labels=labels and f"    const std::vector<std::string> labels = {{{labels}}};\n",
        shown="labels" if labels else "outputNames",
        mode=_mode(facts),
    )


def _fed(facts: Facts, inputs: Sequence[Filled]) -> list[tuple[Filled, Facts]]:
    """The inputs with their descriptions, and the optional seed: without it, every launch would draw the same noise."""
    seeds = [port for port in facts["optional_inputs"] if port["name"] == facts["seed"]]
    return [*zip(inputs, facts["inputs"]), *((Filled(port["name"], "int32", [1], 0), port) for port in seeds)]


def _mode(facts: Facts) -> str:
    return "Low" if facts["precision"] == "fp16" else "High"


def _remarks(facts: Facts) -> Iterator[str]:
    if facts["oldest_runtime"]:
        yield _remark(f"The file needs MNN {facts['oldest_runtime']} or later.")
    if facts["needs_module_api"]:
        yield "Only the Module API runs it, not the Session (Interpreter) API."
    if facts["weight_file"]:
        yield _remark(f"Keep {facts['weight_file']} beside it: the model does not run without that file.")
    if facts["seed"]:
        yield _remark(f"Feed a new {facts['seed']!a} on every call: equal seeds give equal noise.")
    for port in facts["optional_inputs"]:
        if port["name"] != facts["seed"]:
            yield _remark(f"To override the default of {port['name']!a}, add it to the inputs.")
    if facts["target"] == "gpu":
        yield "It is written for a GPU. To use one, change the backend below."
    if not facts["model"].isascii():
        yield "On Windows, MNN opens only a path that the system's code page can spell."


def _about(port: Facts, mark: str, with_shape: bool = False) -> str:
    """A comment on what the code does not show: which sizes may change, and the type in ONNX."""
    shape, source = port["shape"], port.get("onnx_type", port["type"])
    parts = [f"{source} in ONNX"] if source != port["type"] else []
    if shape is None or with_shape or not all(isinstance(size, int) for size in shape):
        parts.append("any shape" if shape is None else f"shape {shape_text(shape)}")
    return f"  {mark} {_remark('; '.join(parts))}" if parts else ""


def _remark(text: str) -> str:
    """Text for a comment of one line. It must end in a word of ours, since in C++ a backslash would continue it."""
    return printable(text).encode("ascii", "backslashreplace").decode()


def _cpp_text(text: str) -> str:
    """A string literal. An octal escape, unlike a hexadecimal one, cannot swallow the next character."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogateescape"))
    return f'"{escaped.decode()}"'
