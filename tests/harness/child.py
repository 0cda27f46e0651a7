"""Call a function in a child process, which stays warm between calls and is replaced when it dies."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

DIED = "it died or hung"
_ROOT = str(Path(__file__).parents[2])
_START = f"import sys; sys.path.insert(0, {_ROOT!r}); from {__name__} import serve; serve()"
_children = {}


class ChildFailed(AssertionError):
    """The function raised, or its process died or hung."""


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the MNN runtime prints its errors to standard output
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = True, function(*arguments)
        except Exception as error:
            answer = False, repr(error)
        pickle.dump(answer, answers)
        answers.flush()


def call_in_child(function, *arguments, timeout=120, python=sys.executable):
    """The result of `function(*arguments)`. Each module's functions have a child of their own."""
    key = function.__module__, python
    if key not in _children:
        _children[key] = subprocess.Popen([python, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process = _children[key]
    watchdog = threading.Timer(timeout, process.kill)
    watchdog.start()
    try:
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        returned, answer = pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        returned, answer = False, f"{DIED}, and ended with status {process.wait()}"
    finally:
        watchdog.cancel()
    if not returned:
        _children.pop(key).kill()
        process.wait()
        raise ChildFailed(answer)
    return answer
