"""What the format, the runtime and this tool can hold. `docs/limits.md` explains each figure."""

MAX_RANK = 9
MAX_SIZE_IN_ARITHMETIC = 2**28
MAX_ELEMENTS = 2**31 - 1
MAX_FILE_BYTES = 2**31 - 1
MAX_TABLES = 1_000_000

MAX_NESTING = 24
MAX_MNN_NESTING = 64  # one ONNX subgraph may become several
MAX_NODES = 500_000
MAX_STRUCTURE_BYTES = 512 << 20
MAX_STRUCTURE_FIELDS = 4_000_000
MAX_DENSIFIED_BYTES = 1 << 30
MAX_FOLDED_BYTES = 1 << 20
MAX_UNROLLED_TRIPS = 64
MAX_UNROLLED_OPS = 2048  # for one loop
MAX_OPS_BEFORE_UNROLLING = 100_000  # a model that has grown past this keeps its loops
MAX_REFINED_NESTING = 4  # a loop inside this many is not unrolled, and its carried sizes count as dynamic
MAX_LISTED_TENSORS = 1024  # a longer sequence is held as one tensor
MAX_LOOP_ITERATIONS = 1_000_000
MAX_EXECUTOR_TENSOR_BYTES = 4 << 30
MAX_DATA_SET_BYTES = 1 << 30
MAX_IMAGE_PIXELS = 80_000_000
MAX_MANIFEST_BYTES = 4 << 20

NEWEST_OPSET = 29
MAX_PROVIDED_OPSET = 10_000
