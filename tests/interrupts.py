"""Presses Ctrl-C at a chosen line of the package."""

import signal
import sys

import approx_linear as al


def interrupted(call, at, every=None):
    """Whether Ctrl-C at line number `at`, and perhaps again and again, came before the end."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(al.__path__[0]):
            return None
        lines += event == "line"
        if event == "line" and (
            lines == at or (every and lines > at and (lines - at) % every == 0)
        ):
            signal.raise_signal(signal.SIGINT)
        return trace

    # A shell starts a background job with the signal ignored.
    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return False
