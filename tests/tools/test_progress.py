"""A long compile shows a line on a terminal and in a notebook, and nowhere else."""

import builtins
import io
import sys
import threading

import pytest
from support import run_python

from slang_inductor import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.written.set()
        return super().write(text)


@pytest.mark.parametrize("where", ["terminal", "notebook", "file"])
def test_where_the_line_shows(where, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := Screen(where == "terminal"))
    if where == "notebook":
        shell = type("ZMQInteractiveShell", (), {})
        monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    with progress.shown("outer"), progress.shown(lambda: "inner"):
        assert screen.written.wait(1 if where == "file" else 60) == (where != "file")
    if where != "file":
        assert "\rslang: inner (" in screen.getvalue() and screen.getvalue().endswith("  \r")


def test_each_stage_of_a_compile_is_named(cpu, tmp_path):
    script = """
        import torch
        from slang_inductor import progress
        progress.is_watched = lambda: True
        progress._Line.begin = lambda line, task, text: print(text() if callable(text) else text)
        torch.compile(lambda x: x - 1, backend="eager")(torch.ones(2))
        print("ours")
        torch.compile(lambda x: x.sin(), backend="slang")(torch.ones(2))
    """
    caches = {"SLANG_INDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    stages = "ours", "tracing Python", "tracing ATen's ops", "fusing the inference graph"
    output = run_python("-c", script, **caches)
    assert "\n".join([*stages, "built 0 of 1 kernels"]) in output and output.count("tracing") == 2
