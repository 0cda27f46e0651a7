"""An ordinary app on ONNX Runtime, which classifies a few made-up pictures with model.onnx."""

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
pictures = np.random.default_rng(0).random((40, 1, 3, 32, 32), np.float32)
print([int(session.run(None, {"image": picture})[0].argmax()) for picture in pictures])
