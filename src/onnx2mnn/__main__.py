"""`python -m onnx2mnn`."""

from onnx2mnn.converter.cli import run_program

if __name__ == "__main__":
    run_program()
