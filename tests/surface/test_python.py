"""The Python API: names, signatures, errors, results and keywords."""

import dataclasses
import typing

import pytest

import onnx2mnn
from onnx2mnn import provider
from tests.harness.wine import NO_TOKENIZERS, skip_under_wine
from tests.surface import assert_still_takes, missing

FUNCTIONS = {
    "bench": "(model, *others, **options)",
    "check": "(model, *, providers=(), **options)",
    "convert": "(model, output=None, *, providers=(), **options)",
    "convert_llm": "(source, output, *, weight_bits=None, inputs=None, verify=False)",
    "inspect": "(model)",
    "to_onnx": "(model, output=None, *, opset=None)",
    "verify": "(model, converted, *, providers=(), **options)",
}
PROVIDER_FUNCTIONS = {
    "extra_op": "(b, name, inputs, outputs, attributes=None, *, engine='ONNX')",
    "operator": "(op_type, *, inputs, reference, domain='', opsets=None, attributes=None, replaces=False, limits='')",
    "plugin_op": "(b, name, inputs, outputs, attributes=None)",
    "random_normal": "(b, sizes, mean=0.0, deviation=1.0, *, seed=None)",
    "random_uniform": "(b, sizes, low=0.0, high=1.0, *, seed=None)",
    "refuse": "(cause, remedy)",
}
STATUSES = {
    "Onnx2MnnError": 1,
    "BadFileError": 1,
    "InternalError": 1,
    "OutputError": 1,
    "RefusedError": 1,
    "ProviderError": 2,
    "UsageError": 2,
    "CannotVerifyError": 3,
}
RESULTS = {
    "Benchmark": """model engine cpu threads precision input_shapes load_ms first_call_ms latency_ms p10_ms p90_ms calls
        ratio peak_memory_bytes idle_memory_bytes op_types nodes notes others to_dict to_html""",
    "CheckResult": "problems notes ok needs_module_api to_dict",
    "Conversion": "files notes source_nodes source_bytes ops bytes path needs_module_api",
    "LlmConversion": "path files notes layers source_bytes bytes verification",
    "LlmVerification": "failures quantised positions error kl_divergence top1_agreement ok summary",
    "Note": "topic text nodes",
    "OnnxConversion": "files opset source_ops source_bytes nodes bytes path",
    "Problem": "reason cause remedy node operator opset",
    "Verification": """model converted precision engines cpu tolerance runs checks obstacle notes warnings nodes losses
        first_divergence reproducer status ok exit_status summary to_dict to_html to_junit""",
}
CONVERT_KEYWORDS = """input_shapes outputs random fast_math fp16 weight_bits weight_block external_weights
    target_version biz_code"""
VERIFY_KEYWORDS = """inputs input_shapes input_ranges seed runs rtol atol rel_l2 onnx_engine mnn_engine precision
    timeout all_nodes save_inputs reduce"""
SAMPLE_KEYWORDS = "inputs image_scale image_mean image_std image_size image_layout channel_order"


def test_the_names():
    """This list is exact, so that a name becomes public only on purpose."""
    assert sorted(onnx2mnn.__all__) == sorted([*FUNCTIONS, *STATUSES, *RESULTS, "__version__"])
    assert sorted(provider.__all__) == sorted([*PROVIDER_FUNCTIONS, "Builder", "Value"])


@pytest.mark.parametrize("name", [*FUNCTIONS, *PROVIDER_FUNCTIONS])
def test_the_signatures(name):
    if name == "convert_llm":
        skip_under_wine(NO_TOKENIZERS)
    module = onnx2mnn if name in FUNCTIONS else provider
    assert_still_takes(getattr(module, name), (FUNCTIONS | PROVIDER_FUNCTIONS)[name])


def test_the_errors():
    assert {name: getattr(onnx2mnn, name).exit_status for name in STATUSES} == STATUSES
    assert all(issubclass(getattr(onnx2mnn, name), onnx2mnn.Onnx2MnnError) for name in STATUSES)
    assert issubclass(onnx2mnn.ProviderError, onnx2mnn.UsageError)
    assert not missing("model problems", vars(onnx2mnn.RefusedError("m", [])))


@pytest.mark.parametrize("name", RESULTS)
def test_the_members_of_the_results(name):
    result = getattr(onnx2mnn, name)
    fields = [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else []
    assert not missing(RESULTS[name], [*fields, *dir(result)])


@pytest.mark.parametrize("name", ["Note", "Problem"])
def test_tuples_still_unpack(name):
    assert getattr(onnx2mnn, name)._fields == tuple(RESULTS[name].split())


def test_the_reasons_of_problems_and_the_topics_of_notes():
    reasons = typing.get_args(typing.get_type_hints(onnx2mnn.Problem)["reason"])
    topics = typing.get_args(typing.get_type_hints(onnx2mnn.Note)["topic"])
    assert not missing("unknown-operator opset input-type attribute not-constant shape limit invalid", reasons)
    assert not missing("module-api fp32-only random weights provider", topics)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("check", CONVERT_KEYWORDS),
        ("convert", f"{CONVERT_KEYWORDS} {SAMPLE_KEYWORDS}"),
        ("verify", f"{VERIFY_KEYWORDS} {SAMPLE_KEYWORDS}"),
    ],
)
def test_type_checkers_see_the_keywords(name, keywords):
    (declared,) = typing.get_args(typing.get_type_hints(getattr(onnx2mnn, name))["options"])
    assert typing.is_typeddict(declared) and not missing(keywords, declared.__optional_keys__)
