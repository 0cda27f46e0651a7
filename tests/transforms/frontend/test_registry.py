"""The registry against the standard: every version of every operator is claimed once, with all of its attributes."""

from collections import defaultdict

import onnx
import pytest

from onnx2mnn.converter.operators import format_markdown, list_operators
from onnx2mnn.errors import UsageError
from onnx2mnn.limits import NEWEST_OPSET
from onnx2mnn.transforms.frontend.binding import signature_of
from onnx2mnn.transforms.frontend.registry import Registry, builtin_registry
from tests import ROOT

FIRST_OPSET = 7


def versions_in_force():
    """For each operator, the schema at each opset where it exists and is not deprecated."""
    versions = defaultdict(dict)
    for name in {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}:
        for opset in range(FIRST_OPSET, NEWEST_OPSET + 1):
            if onnx.defs.has(name, opset) and not (schema := onnx.defs.get_schema(name, opset)).deprecated:
                versions[name][opset] = schema
    return versions


VERSIONS = versions_in_force()


def test_the_newest_opset_read_is_the_newest_that_onnx_ships():
    assert onnx.defs.onnx_opset_version() == NEWEST_OPSET


@pytest.mark.parametrize("name", sorted(VERSIONS))
def test_every_version_is_claimed_once_and_its_attributes_and_inputs_are_consumed(name):
    for opset, schema in VERSIONS[name].items():
        claims = [rule for rule in builtin_registry().claims("", name) if opset in rule.opsets]
        assert len(claims) == 1, f"opset {opset}"
        signature = signature_of(claims[0].transform)
        if not signature.any_attribute:
            assert set(schema.attributes) <= {*signature.attributes, *signature.inputs}, f"opset {opset}"
        assert signature.variadic or len(signature.inputs) >= schema.max_input, f"opset {opset}"


def test_every_rule_is_found_whichever_module_holds_it():
    assert all(rule in builtin_registry().claims(rule.domain, rule.op_type) for rule in builtin_registry().rules)


def test_two_claims_on_one_version_are_an_error_that_names_both():
    (relu,) = builtin_registry().claims("", "Relu")
    with pytest.raises(UsageError, match=r"Relu.*onnx2mnn.*other"):
        Registry([relu, relu._replace(source="other", opsets=range(14, 15))])


def test_the_table_in_the_docs_is_current():
    page = ROOT.joinpath("docs", "operators.md").read_text(encoding="utf-8")
    assert format_markdown(list_operators(builtin_registry())) in page, "update it from `onnx2mnn ops --markdown`"
