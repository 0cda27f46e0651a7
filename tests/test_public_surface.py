"""What users may rely on. Once released, a name here may be added but not changed or removed."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import click
import pytest

import onnx2mnn
from onnx2mnn import provider
from onnx2mnn.converter.batch.choices import KEYS
from onnx2mnn.converter.cli import cli
from onnx2mnn.converter.providers.loading import ENTRY_POINT_GROUP
from onnx2mnn.converter.settings import ConvertOptions
from onnx2mnn.converter.verify import report
from onnx2mnn.converter.verify.settings import VerifyOptions
from onnx2mnn.schema import metadata
from onnx2mnn.transforms.options import Options

ROOT = Path(__file__).parents[1]

FUNCTIONS = {
    "check": "(model, *, providers=(), **options)",
    "convert": "(model, output=None, *, providers=(), **options)",
    "inspect": "(model)",
    "to_onnx": "(model, output=None, *, opset=None)",
    "verify": "(model, converted, *, providers=(), **options)",
}
PROVIDER_FUNCTIONS = {
    "extra_op": "(b, name, inputs, outputs, attributes=None, *, engine='ONNX')",
    "operator": ("(op_type, *, inputs, reference, domain='', opsets=None, attributes=None, replaces=False, limits='')"),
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
    "CheckResult": "problems notes ok needs_module_api to_dict",
    "Conversion": "files notes source_nodes source_bytes ops bytes path needs_module_api",
    "Note": "topic text nodes",
    "OnnxConversion": "files opset source_ops source_bytes nodes bytes path",
    "Problem": "reason cause remedy node operator opset",
    "Verification": """model converted precision engines cpu tolerance runs checks obstacle notes warnings nodes losses
        first_divergence reproducer status ok exit_status summary to_dict to_html to_junit""",
}
PARTS_OF_A_VERIFICATION = {
    "Check": "run name against status problem shape max_abs max_rel cosine rel_l2",
    "Divergence": "kind node operator attributes value span mnn_ops error_before error_after own_error explanation run",
    "Engine": "name version",
    "Loss": "node op overflowed error",
    "NodeError": "position node operator value shape error own_error problem",
    "Run": "name input_shapes",
    "Tolerance": "rtol share atol rel_l2 ratio",
}

CONVERTING = """--input-shape --outputs --random --fast-math --fp16 --weight-bits --weight-block --external-weights
    --target-version --biz-code --provider"""
COMPARING = "--seed --rtol --atol --rel-l2 --onnx-engine --mnn-engine --precision --timeout"
THEN_VERIFYING = f"-o --output --verify --no-verify {COMPARING}"
COMMANDS = {
    "convert": f"model {CONVERTING} {THEN_VERIFYING}",
    "verify": f"""model converted --inputs --input-shape --input-range --runs --save-inputs --all-nodes --reduce --json
        --junit --html --provider {COMPARING}""",
    "check": f"model --json {CONVERTING}",
    "batch": f"sources -j --jobs --shard --scheduler --junit --json --markdown {CONVERTING} {THEN_VERIFYING}",
    "inspect": "model --json",
    "ops": "--json --markdown --provider",
    "to-onnx": f"model --opset {THEN_VERIFYING}",
}

CONVERT_OPTIONS = """input_shapes outputs random fast_math fp16 weight_bits weight_block external_weights target_version
    biz_code"""
SHARED_OPTIONS = "inputs input_ranges seed runs rtol atol rel_l2 onnx_engine mnn_engine precision timeout"
VERIFY_OPTIONS = f"{SHARED_OPTIONS} input_shapes all_nodes save_inputs reduce"

FORMATS = {
    "converter.batch.cache": 1,
    "converter.batch.manifest": 1,
    "converter.batch.reports": 1,
    "converter.cli.ops": 1,
    "converter.inspection": 1,
    "converter.results": 1,
    "converter.verify.report": 1,
    "schema.metadata": 1,
}


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(result):
    fields = [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else []
    return {name for name in (*fields, *dir(result)) if not name.startswith("_")} - set(dir(tuple))


def parameters(command):
    return cli.get_command(None, command).params


def test_the_names():
    assert sorted(onnx2mnn.__all__) == sorted([*FUNCTIONS, *STATUSES, *RESULTS, "__version__"])
    assert sorted(provider.__all__) == sorted([*PROVIDER_FUNCTIONS, "Builder", "Value"])
    assert (ENTRY_POINT_GROUP, metadata.KEY) == ("onnx2mnn.providers", "onnx2mnn")


@pytest.mark.parametrize(("module", "signatures"), [(onnx2mnn, FUNCTIONS), (provider, PROVIDER_FUNCTIONS)])
def test_the_signatures(module, signatures):
    assert {name: bare_signature(getattr(module, name)) for name in signatures} == signatures


def test_the_errors():
    assert {name: getattr(onnx2mnn, name).exit_status for name in STATUSES} == STATUSES
    assert all(issubclass(getattr(onnx2mnn, name), onnx2mnn.Onnx2MnnError) for name in STATUSES)
    assert set(vars(onnx2mnn.RefusedError("m", []))) == {"model", "problems"}


@pytest.mark.parametrize(("module", "results"), [(onnx2mnn, RESULTS), (report, PARTS_OF_A_VERIFICATION)])
def test_the_results(module, results):
    assert {name: members(getattr(module, name)) for name in results} == {
        name: set(fields.split()) for name, fields in results.items()
    }


def test_the_keywords():
    assert set(ConvertOptions.__annotations__) == set(Options._fields) == set(CONVERT_OPTIONS.split())
    assert set(VerifyOptions.__annotations__) == set(VERIFY_OPTIONS.split())
    assert set(KEYS) == {*CONVERT_OPTIONS.split(), *SHARED_OPTIONS.split(), "providers", "verify", "verify_shapes"}


def test_the_flags():
    found = {name: {x for p in parameters(name) for x in p.opts + p.secondary_opts} for name in cli.list_commands(None)}
    assert found == {name: set(flags.split()) for name, flags in COMMANDS.items()}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help(command):
    assert [p.name for p in parameters(command) if isinstance(p, click.Option) and not p.help] == []


def test_python_takes_what_the_command_line_takes():
    check, verify = ({p.name for p in parameters(command)} for command in ("check", "verify"))
    assert check - {"as_json"} == {"model", "providers", *CONVERT_OPTIONS.split()}
    assert verify - {"json_file", "junit", "html"} == {"model", "converted", "providers", *VERIFY_OPTIONS.split()}


def test_the_versions_of_the_formats():
    paths = [path for top in ("converter", "schema", "transforms") for path in (ROOT / top).rglob("*.py")]
    stored = [path for path in paths if "\nFORMAT_VERSION = " in path.read_text("utf-8")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in stored]
    assert {name: importlib.import_module(f"onnx2mnn.{name}").FORMAT_VERSION for name in modules} == FORMATS


def test_the_fields_of_the_metadata_block():
    assert metadata.Metadata._fields == ("version", "options", "inputs", "outputs", "draws")
    assert metadata.Port._fields == ("name", "onnx_type", "shape")
    assert metadata.Draw._fields == ("tensor", "graph", "node", "output", "distribution", "a", "b")
