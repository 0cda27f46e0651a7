"""Language models for `onnx2mnn llm`: `cases` builds them, and `race` measures a folder's speed, size and quality."""
