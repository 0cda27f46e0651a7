"""Measure the fuzzer: with the guard of one quirk switched off, does it find a failure?"""

from collections import Counter

from onnx2mnn.errors import Onnx2MnnError
from onnx2mnn.transforms.backend.quirk import FAST_MATH_BUILDS, Effect
from onnx2mnn.transforms.backend.quirks import collect_quirks
from onnx2mnn.transforms.target import Target
from tests.fuzz.generation import case_of
from tests.fuzz.judging import RIGHT, Trial


def wrong_value_quirks():
    """The names of those that the newest runtime has on x86 in float32. Files also guard against those of iOS."""
    wrong = [quirk for quirk in collect_quirks() if quirk.effect is Effect.WRONG_VALUE]
    return [quirk.name for quirk in wrong if quirk.is_guarded_for(Target()) and quirk.on is not FAST_MATH_BUILDS]


def quirks_shown_by(seed, names):
    """Those of the quirks `names` for which a seed's graph is right with all guards on, and fails without that one."""
    trial, fired = Trial(case_of(seed)), Counter()
    try:
        guarded = trial.convert(fired=fired)
    except Onnx2MnnError:
        return []
    # Not every way round a quirk is a rewrite that is counted, so the others are tried too, together.
    groups = [*([name] for name in names if fired[name]), [name for name in names if not fired[name]]]
    shown = [name for group in groups for name, file in _changed_files(trial, guarded, group) if _fails(trial, file)]
    return shown if shown and trial.judge(converted=guarded).outcome in RIGHT else []


def _fails(trial, file):
    return trial.judge(converted=file).outcome in ("wrong", "unrunnable")


def _changed_files(trial, guarded, names):
    """Each quirk whose guard changes the file, with the file that lacks it. Halving skips those that play no part."""
    try:
        file = trial.convert(names) if names else guarded
    except Onnx2MnnError:
        file = None
    if file != guarded and len(names) > 1:
        for half in names[::2], names[1::2]:
            yield from _changed_files(trial, guarded, half)
    elif file not in (guarded, None):
        yield names[0], file
