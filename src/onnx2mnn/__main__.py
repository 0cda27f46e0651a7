"""`python -m onnx2mnn`."""

import sys

from onnx2mnn.converter.cli import main

if __name__ == "__main__":
    sys.exit(main())
