"""What the tests of exported models share: a stored export, and the C runner under sanitizers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import filelock
import torch
from support import ROOT, VALIDATION_LOG, absent, present

from slang_inductor.exported import files

SOURCES = ROOT / "slang_inductor/exported/runner"
STORED = ROOT / "tests/data/export-1"
PORTABLE = {"families": ["portable"]}
STRICT = "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"


class Tally(torch.nn.Module):
    """`STORED` is this, for 2 to 6 indices and with the example 3, less its C and its Slang."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(40.0).view(10, 4))
        self.register_buffer("total", torch.ones(4))

    def forward(self, indices):
        return self.total.add_(self.table[indices].sum(0))


def once(name, make):
    """A path that `make` fills, once for all workers."""
    path = Path(os.environ["TEST_SCRATCH"], name)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            make(path)
    return path


def compile_c(*arguments, compiler="cc"):
    present("vulkan")
    if not shutil.which(compiler):
        absent("vulkan-headers", f"The C runner's tests need {compiler} too.")
    done = subprocess.run([compiler, *map(str, arguments)], capture_output=True, text=True)
    if "vulkan.h: No such file" in done.stderr:
        absent("vulkan-headers", "Install libvulkan-dev.")
    assert done.returncode == 0, done.stderr


def sanitized_runner():
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    flags = *STRICT, "-std=c11", *checks, *SOURCES.glob("*.c"), "-lvulkan", "-lm"
    return once("runner", lambda path: compile_c(*flags, "-o", path))


def run(program, *arguments, succeeds=True, **variables):
    """Returns all that it printed. A refusal is the exit status 1, which a sanitizer's is not."""
    environment = {**os.environ, "UBSAN_OPTIONS": "exitcode=9"}
    # The sanitizer guesses where a driver's thread-local memory ends, and crashes on a wrong guess.
    inherited = os.environ.get("ASAN_OPTIONS", "")
    environment["ASAN_OPTIONS"] = f"exitcode=9:intercept_tls_get_addr=0:{inherited}"
    environment.pop(VALIDATION_LOG)
    # Lavapipe leaks through these two, and the runner calls neither.
    ignored = once("leaks", lambda path: path.write_text("leak:operator new\nleak:realloc\n"))
    environment["LSAN_OPTIONS"] = f"suppressions={ignored}:print_suppressions=0"
    command = [*map(str, (program, *arguments))]
    done = subprocess.run(command, env=environment | variables, capture_output=True, timeout=300)
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode in ((0, 1) if succeeds is None else (int(not succeeds),)), output
    assert "Validation" not in output, output
    return output


def from_c(folder, place, calls, expected, *flags):
    """Each call is its flags and then its tensors. Returns results like the `expected` ones."""
    words, outputs = [], []
    for at, (call, results) in enumerate(zip(calls, expected, strict=True)):
        for n, each in enumerate(call):
            words.append(place / f"in{at}-{n}.bin" if torch.is_tensor(each) else each)
            if torch.is_tensor(each):
                words[-1].write_bytes(each.flatten().view(torch.uint8).numpy().tobytes())
        outputs.append({place / f"out{at}-{n}.bin": each for n, each in enumerate(results)})
        words += outputs[-1]
    run(sanitized_runner(), folder, *flags, *words)

    def read(file, like):
        return torch.frombuffer(bytearray(file.read_bytes()), dtype=like.dtype).view(like.shape)

    return [[read(*pair) for pair in each.items()] for each in outputs]


def plan_of(folder):
    return json.loads((folder / files.PLAN).read_text())


def replanned(folder, place, change):
    """A copy whose plan is changed, and sealed again."""
    plan = files.read_plan(copy := shutil.copytree(folder, place / "copy", dirs_exist_ok=True))
    change(plan)
    (copy / files.PLAN).write_bytes(files.sealed(plan))
    return copy
