"""Call a function in a child process, which stays warm between calls and is replaced when it dies.

The child imports its engine once and forks a worker, so that a crash costs a fork and not a new interpreter. Windows
cannot fork, so there the child is the worker.
"""

import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

from tests import ROOT

DIED = "it died or hung"
_ROOT = str(ROOT)
_START = f"import sys; sys.path.insert(0, {_ROOT!r}); from {__name__} import supervise; supervise(*sys.argv[1:])"
_FINISHED, _RAISED = 100, 101  # how a worker ends on purpose
_SECONDS_TO_START = 20
_children, _numbers = {}, itertools.count()


class ChildFailed(AssertionError):
    """The function raised, or its process died or hung."""


def supervise(*modules):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the MNN runtime prints its errors to standard output
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for name in modules:
        importlib.import_module(name)
    if not hasattr(os, "fork"):
        os._exit(_work(answers))
    status = None
    while status != _FINISHED:
        if not (worker := os.fork()):
            os._exit(_work(answers))
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        if status not in (_FINISHED, _RAISED):
            _send(answers, None, False, f"{DIED}, and ended with status {status}")


def _work(answers):
    """Answer calls until there are no more, or until one raises, after which the engine is not to be trusted."""
    while sys.stdin.buffer.peek(1):
        number, function, arguments, timeout = pickle.load(sys.stdin.buffer)
        _end_after(timeout)
        try:
            _send(answers, number, True, function(*arguments))
        except Exception as error:
            _send(answers, number, False, repr(error))
            return _RAISED
        _end_after(0)
    return _FINISHED


def _end_after(seconds):
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)


def _send(pipe, *message):
    pipe.write(pickle.dumps(message))
    pipe.flush()


@contextmanager
def _killed_after(seconds, child):
    """Windows has no alarm, and a worker that has overwritten its heap cannot be trusted to end itself."""
    timer = threading.Timer(seconds, child.kill)
    if not hasattr(signal, "alarm"):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _answer(child, number):
    answered = -1
    while answered not in (None, number):  # an earlier call may have been given up
        try:
            answered, returned, answer = pickle.load(child.stdout)
        except EOFError:
            return False, f"{DIED}, and ended with status {child.wait()}"
    return returned, answer


def call_in_child(engine, function, *arguments, timeout=120, python=sys.executable, quiet=False, apart=None):
    """The result of `function(*arguments)`, in the child that has imported the module `engine`.

    Calls that differ in `apart` get different children.
    """
    key, number = (engine, python, quiet, apart), next(_numbers)
    if key not in _children:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL if quiet else None}
        _children[key] = subprocess.Popen([python, "-P", "-c", _START, engine, function.__module__], **pipes)
    _send(_children[key].stdin, number, function, arguments, timeout)
    with _killed_after(timeout + _SECONDS_TO_START, _children[key]):
        returned, answer = _answer(_children[key], number)
    if not returned:
        if not hasattr(os, "fork"):
            _children.pop(key).communicate()
        raise ChildFailed(answer)
    return answer
