"""Starts Rollcall's part of a rank or a wrapped command, after the sitecustomize that this hides.

Python 2 reads this file too, so its syntax stays plain.
"""

import os
import sys


def _run_hidden_sitecustomize():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    path, own = sys.path[:], sys.modules.pop("sitecustomize")
    sys.path[:] = others = [folder for folder in path if os.path.abspath(folder) != here]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)
        if sys.path == others:
            sys.path[:] = path
        else:
            sys.path.append(here)


try:
    _run_hidden_sitecustomize()
finally:
    _has_agent = "ROLLCALL_AGENT_SOCKET" in os.environ or "ROLLCALL_FORK_SERVER" in os.environ
    if sys.version_info >= (3, 8) and _has_agent:  # noqa: UP036
        __import__("rollcall._start")._start.start()
    if sys.version_info >= (3, 8) and "ROLLCALL_WRAP_FOLDER" in os.environ:  # noqa: UP036
        __import__("rollcall._wrap")._wrap.start()
