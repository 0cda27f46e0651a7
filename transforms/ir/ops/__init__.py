"""Gathers the primitives, which are the operations of the IR."""

from onnx2mnn.transforms.ir.ops.attention import *
from onnx2mnn.transforms.ir.ops.binary import *
from onnx2mnn.transforms.ir.ops.checks import *
from onnx2mnn.transforms.ir.ops.control import *
from onnx2mnn.transforms.ir.ops.draws import *
from onnx2mnn.transforms.ir.ops.elementwise import *
from onnx2mnn.transforms.ir.ops.engine import *
from onnx2mnn.transforms.ir.ops.images import *
from onnx2mnn.transforms.ir.ops.indexing import *
from onnx2mnn.transforms.ir.ops.inference import *
from onnx2mnn.transforms.ir.ops.linear import *
from onnx2mnn.transforms.ir.ops.native import *
from onnx2mnn.transforms.ir.ops.quantized import *
from onnx2mnn.transforms.ir.ops.reducing import *
from onnx2mnn.transforms.ir.ops.shaping import *
from onnx2mnn.transforms.ir.ops.unary import *
