"""Walks an ONNX graph and runs each node with NumPy."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, defs, helper

from onnx2mnn import limits, onnx_library
from onnx2mnn.errors import CannotVerifyError, Onnx2MnnError, printable
from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.halves import has_unrounded, narrow, to_plain
from onnx2mnn.runtime_ref.onnx.library import load_kernel
from onnx2mnn.runtime_ref.onnx.plan import NodeContext, Schedule, ScheduledNode, domain_of
from onnx2mnn.runtime_ref.onnx.registry import Kernel, find_kernel
from onnx2mnn.schema.naming import node_label, operator_label

Observe = Callable[[NodeProto, list[Any], list[Any]], "list[Any] | None"]
Draw = Callable[[NodeProto, str, tuple[int, ...], float, float], Array]
Intercept = Callable[[NodeProto, list[Any], Callable[[list[Any]], Any]], Any]

_SMALL_TENSOR = 1024  # tensor attributes of more elements are read at each use, and not kept


class OnnxExecutor:
    """Runs a topologically sorted model. A tensor is an array, a sequence a list, and an empty optional None.

    `read` turns a tensor of the model into an array, when it is needed. `kernels` adds or replaces operators, by
    (domain, operator); each is called as `kernel(*inputs, **attributes)`. Every failure is a `CannotVerifyError`.
    `intercept(node, inputs, compute)` stands in for `compute(inputs)` at every node, in subgraphs too.
    """

    def __init__(
        self,
        model: ModelProto,
        *,
        read: Callable[[TensorProto], Array] = onnx_library.to_array,
        kernels: Mapping[tuple[str, str], Kernel] | None = None,
        intercept: Intercept | None = None,
    ) -> None:
        if cause := onnx_library.too_old_for(_read_opsets(model)):
            raise CannotVerifyError(f"{cause}; {onnx_library.UPGRADE}")
        self._read, self._intercept = read, intercept
        self._kernels = {(domain_of(domain), name): function for (domain, name), function in (kernels or {}).items()}
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self._parameters: dict[tuple[str, str, int], frozenset[str]] = {}
        self._plan = Schedule(model.graph, NodeContext(_read_opsets(model), {}))

    def run(
        self, feeds: Mapping[str, Any], *, observe: Observe | None = None, draw: Draw | None = None
    ) -> dict[str, Any]:
        """Run the graph, and return its outputs by name, in order.

        `observe(node, inputs, outputs)` follows each node of the main graph; a list that it returns replaces the
        outputs. `draw(node, "uniform" | "normal", shape, a, b)` supplies each execution of a random node.
        """
        scope = self._start_main_scope(feeds, draw)
        with np.errstate(all="ignore"):
            return dict(zip(self._plan.outputs, to_plain(scope.run(observe))))

    def run_node(
        self,
        node: NodeProto,
        inputs: Sequence[Any],
        *,
        captures: Mapping[str, Any] | None = None,
        draw: Draw | None = None,
    ) -> list[Any]:
        """Run one node, and return its outputs.

        `captures` has the computed values that its subgraphs take from outside.
        """
        with np.errstate(all="ignore"):
            step = ScheduledNode.of(node, self._plan.context)
            outputs = self._start_main_scope(captures or {}, draw).execute(step, [_as_value(x) for x in inputs])
        return [to_plain(y) for y in outputs]

    def _start_main_scope(self, feeds: Mapping[str, Any], draw: Draw | None) -> _Frame:
        return _Frame(self, self._plan, {name: _as_value(x) for name, x in feeds.items()}, draw or _make_seeded_draw())

    def _read_tensor(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, TensorProto):
            return self._read(tensor)
        values, indices = self._read(tensor.values), self._read(tensor.indices)
        check_size(tensor.dims, values.dtype)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[places] = values
        return dense

    def _decode(self, attribute: AttributeProto) -> Any:
        def decode(value: Any) -> Any:
            if isinstance(value, TensorProto | SparseTensorProto):
                return self._read_tensor(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        value = helper.get_attribute_value(attribute)
        return [decode(item) for item in value] if isinstance(value, list) else decode(value)

    def _bind(self, step: ScheduledNode, context: NodeContext) -> Callable[[_Frame, list[Any]], Any]:
        """Choose what runs a node, and decode its attributes."""
        node, given = step.node, dict(context.attributes_of(step.node))
        domain = domain_of(node.domain)
        opset = context.opsets.get(domain, 1)
        function = self._kernels.get((domain, node.op_type))
        if function is None and (local := self._functions.get((domain, node.op_type, node.overload))):
            return _bind_function(local, given, context)
        function = function or find_kernel(domain, node.op_type, opset)
        if function is None:
            borrowed = load_kernel(domain, node, given, opset)
            if borrowed is None:
                raise NotImplementedError(f"the bundled ONNX executor lacks this operator at opset {opset}")
            return lambda scope, inputs: borrowed(*to_plain(inputs))

        attributes = {**_default_attributes(domain, node.op_type, opset), **given}
        large = {name: a for name, a in attributes.items() if _is_large(a)}
        deferred = large.keys() | step.bodies.keys()
        decoded = {name: self._decode(a) for name, a in attributes.items() if name not in deferred}
        if (key := (domain, node.op_type, opset)) not in self._parameters:
            self._parameters[key] = _parameter_names(function)
        parameters = self._parameters[key]
        if "output_count" in parameters:
            decoded["output_count"] = max((i + 1 for i, name in enumerate(step.outputs) if name), default=0)

        def call(scope: _Frame, inputs: list[Any]) -> Any:
            extra = {name: self._decode(attribute) for name, attribute in large.items()}
            extra.update((name, BodyGraph(plan, scope)) for name, plan in step.bodies.items())
            if "draw" in parameters:
                extra["draw"] = functools.partial(scope.random, node)
            return function(*inputs, **decoded, **extra)

        return call


@dataclass(slots=True)
class _Frame:
    """Holds the values of one execution of a graph or a function body."""

    executor: OnnxExecutor
    plan: Schedule
    values: dict[str, Any]
    draw: Draw
    parent: _Frame | None = None

    def run(self, observe: Observe | None = None) -> list[Any]:
        values = self.values
        for step in self.plan.steps:
            inputs = [self._load_input(step, name) for name in step.inputs]
            outputs = self.execute(step, inputs)
            if observe and (replaced := observe(step.node, to_plain(inputs), to_plain(outputs))) is not None:
                outputs = [_as_value(y) for y in replaced]
            values.update(zip(step.outputs, outputs))
            for name in step.dead:
                values.pop(name, None)
            del inputs, outputs
        return [self.find(name) for name in self.plan.outputs]

    def _load_input(self, step: ScheduledNode, name: str) -> Any:
        if not name:
            return None
        if name not in self.values:
            try:
                self.values[name] = self.find(name)
            except Exception as error:
                _raise_for_node(step.node, error)
        return self.values[name]

    def find(self, name: str) -> Any:
        """Return a value of this graph or an enclosing one. An initializer is read, and is the caller's to keep."""
        if name in self.values:
            return self.values[name]
        if name in self.plan.initializers:
            return self.executor._read_tensor(self.plan.initializers[name])
        if self.parent is None:
            raise CannotVerifyError(f"no value was given or computed for {printable(name)}")
        return self.parent.find(name)

    def execute(self, step: ScheduledNode, inputs: list[Any]) -> list[Any]:
        try:
            if step.call is None:
                step.call = self.executor._bind(step, self.plan.context)
            if intercept := self.executor._intercept:
                result = intercept(step.node, inputs, functools.partial(step.call, self))
            else:
                result = step.call(self, inputs)
            results = result if isinstance(result, tuple) else (result,)
            if any(step.outputs[len(results) :]):
                raise ValueError(f"it has {len(step.outputs)} outputs, but its kernel gave {len(results)}")
            outputs = [_as_value(y) if name else None for name, y in zip(step.outputs, results)]
            for position, y in enumerate(outputs):
                if isinstance(y, np.ndarray) and not y.ndim and y.itemsize == 8:
                    outputs[position] = _narrow_scalar(y, step.node, position, inputs, self.plan.context)
            return outputs + [None] * (len(step.outputs) - len(outputs))
        except Exception as error:
            _raise_for_node(step.node, error)

    def random(self, node: NodeProto, distribution: str, shape: Sequence[int], a: float, b: float) -> Array:
        check_size(shape, np.float32)
        return np.asarray(self.draw(node, distribution, tuple(shape), a, b)).reshape(shape)


class BodyGraph:
    """Stands for a graph attribute in a kernel: call it with the graph's inputs to get the list of its outputs."""

    def __init__(self, plan: Schedule, scope: _Frame) -> None:
        self._plan, self._scope = plan, scope
        self._kept: dict[str, Any] = {}
        self._calls = 0
        self.declared_inputs: Sequence[Any] = plan.graph.input
        self.outputs = plan.graph.output

    def __call__(self, *inputs: Any) -> list[Any]:
        plan, outer = self._plan, self._scope
        scope = _Frame(outer.executor, plan, {}, outer.draw, outer)
        self._calls += 1
        if self._calls == 2:  # a branch streams its weights; a loop must not read them at each iteration
            self._kept = {name: scope.find(name) for name in (*plan.captures, *plan.initializers)}
        scope.values = self._kept | dict(zip(plan.inputs, inputs))
        return scope.run()


def _bind_function(
    function: FunctionProto, given: Mapping[str, AttributeProto], caller: NodeContext
) -> Callable[[_Frame, list[Any]], Any]:
    attributes = {**{attribute.name: attribute for attribute in function.attribute_proto}, **given}
    plan = Schedule(function, NodeContext({**caller.opsets, **_read_opsets(function)}, attributes, caller.nest().depth))

    def call(scope: _Frame, inputs: list[Any]) -> Any:
        values = dict.fromkeys(plan.inputs) | dict(zip(plan.inputs, inputs))
        return tuple(_Frame(scope.executor, plan, values, scope.draw).run())

    return call


def _read_opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


@functools.cache
def _default_attributes(domain: str, op_type: str, opset: int) -> dict[str, AttributeProto]:
    if not defs.has(op_type, opset, domain):
        return {}
    attributes = defs.get_schema(op_type, opset, domain).attributes
    return {name: a.default_value for name, a in attributes.items() if a.default_value.type}


def _narrow_scalar(y: Array, node: NodeProto, position: int, inputs: list[Any], context: NodeContext) -> Array:
    """Give a scalar result the type that the standard gives it. NumPy 1 widens one that meets a Python number."""
    opset = context.opsets.get("", 0)
    if domain_of(node.domain) or not defs.has(node.op_type, opset) or node.op_type in ("If", "Loop", "Scan"):
        return y
    schema = defs.get_schema(node.op_type, opset)
    kind = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
    alike = [x for x, formal in zip(inputs, schema.inputs) if formal.type_str == kind and isinstance(x, np.ndarray)]
    return y.astype(np.float32) if kind == "tensor(float)" else narrow(y, alike[0]) if alike else y


def _parameter_names(function: Kernel) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(function).parameters)
    except ValueError:  # a builtin, such as a NumPy ufunc
        return frozenset()


def _is_large(attribute: AttributeProto) -> bool:
    if attribute.type == AttributeProto.TENSOR:
        return math.prod(attribute.t.dims) > _SMALL_TENSOR
    return attribute.type in (AttributeProto.SPARSE_TENSOR, AttributeProto.TENSORS, AttributeProto.SPARSE_TENSORS)


def _as_value(value: Any) -> Any:
    if value is None or isinstance(value, list) or has_unrounded(value):
        return value
    array = np.asarray(value)
    if array.nbytes > limits.MAX_EXECUTOR_TENSOR_BYTES:
        check_size(array.shape, array.dtype)
    return array


def _raise_for_node(node: NodeProto, error: Exception) -> NoReturn:
    """Raise `error` with the node's name in it.

    An error from inside a subgraph or function becomes a path from the outer node to the inner.
    """
    if isinstance(error, Onnx2MnnError) and not isinstance(error, CannotVerifyError):
        raise error
    operator = operator_label(domain_of(node.domain), node.op_type)
    message = f"cannot run {operator} node {node_label(node)}: {str(error) or repr(error)}"
    raise CannotVerifyError(printable(message)) from error


def _make_seeded_draw() -> Draw:
    generator = functools.cache(lambda: np.random.default_rng(0))  # importing numpy.random takes a while

    def draw(node: NodeProto, distribution: str, shape: tuple[int, ...], a: float, b: float) -> Array:
        if distribution == "normal":
            return a + b * generator().standard_normal(shape, np.float32)
        values = a + (b - a) * generator().random(shape, np.float32)
        return np.minimum(values, np.nextafter(np.float32(b), np.float32(a))) if a < b else values

    return draw
