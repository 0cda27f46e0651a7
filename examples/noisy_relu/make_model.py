"""Write a small model that uses both operators: `python make_model.py noisy.onnx`."""

import sys

import onnx

MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
noisy (float[batch, 256] x) => (float[batch, 256] y) {
    h = Relu (x)
    y = com.example.NoisyRelu <mean = 0.5, variance = 0.04> (h)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), sys.argv[1])
