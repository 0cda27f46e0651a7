"""Write small models, each of a kind that ONNX converters get wrong in practice, as cases in OUT/<name>/.

Weights and inputs are seeded by the case's name. The right answers come from ONNX Runtime.
Cases with random operators are built so that their outputs do not depend on the numbers drawn.
"""

import sys
from pathlib import Path

from tests.cases import field_graphs, field_layers  # noqa: F401  (they register their cases)
from tests.cases.field_spec import CASES, write

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: {Path(sys.argv[0]).name} OUT\n\n{__doc__}")
    for name, definition in CASES.items():
        write(Path(sys.argv[1], name), *definition)
    print(f"wrote {len(CASES)} cases to {sys.argv[1]}")
