"""Defines the intermediate representation (IR): values, primitives, and the builder that makes graphs of them."""

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.arithmetic import covers
from onnx2mnn.transforms.ir.context import Context, Program
from onnx2mnn.transforms.ir.graph import Graph, Op, Operand, Origin, Size, Value
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import Refusal, invalid, present, require, require_supported, unsupported
from onnx2mnn.transforms.ir.rewriting import attribute_to, has_one_use, rewrite

# fmt: off
__all__ = [
    "Builder", "Context", "Graph", "Op", "Operand", "Origin", "Primitive", "Program", "Refusal", "Size", "Value",
    "attribute_to", "covers", "has_one_use", "invalid", "present", "require", "require_supported",
    "rewrite", "unsupported",
]
