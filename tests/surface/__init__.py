"""What users may rely on: the surface of release 0.1.0.

A later release may add to it, but may not change or remove anything that these tests list. They go through public entry
points, and so pass on that release too.
"""

import inspect

import numpy as np


def missing(names, found):
    """Those of `names`, a string of words, that are not in `found`."""
    return set(names.split()) - set(found)


def assert_still_takes(function, released):
    """Every call that fitted the signature `released`, such as "(x, axis=0)", fits `function` and means the same."""
    then = list(inspect.signature(eval(f"lambda {released[1:-1]}: None", {"np": np})).parameters.values())
    now = inspect.signature(function).parameters
    for position, old in enumerate(then):
        assert now[old.name].replace(annotation=old.empty) == old
        assert old.kind >= old.KEYWORD_ONLY or list(now)[position] == old.name
    added = [new for name, new in now.items() if name not in {old.name for old in then}]
    assert [new.name for new in added if new.default is new.empty and new.kind != new.VAR_KEYWORD] == []
