"""Builds the command line that the benchmark scripts share."""

import argparse
from collections.abc import Mapping
from pathlib import Path


def make_parser(description: str | None, outcomes: Mapping[str, str] | None = None) -> argparse.ArgumentParser:
    """Return a parser that takes folders of cases. Its help ends with the meaning of each of the `outcomes`."""
    legend = "".join(f"\n  {name:11} {meaning}" for name, meaning in (outcomes or {}).items())
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"outcomes:{legend}" if outcomes else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
    return parser
