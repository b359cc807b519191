"""Workloads outside the model suite, in GPU time beside Inductor and eager.

Training is a forward and a backward. Vulkan's trials also list their submits and what fell back to
ATen, which needs no GPU with `--small`. Name a few at a time, since all that match run at once.
"""

import sys
from functools import partial

from bench.harness import trials
from bench.harness.settings import COMPILERS
from bench.workloads import steps
from bench.workloads.cases import WORKLOADS

TRIALS = {
    f"{name}, {compiler}": partial(steps.trial, name, compiler)
    for name in WORKLOADS
    for compiler in COMPILERS
}

if __name__ == "__main__":
    sys.exit(trials.main("bench.workloads", __doc__, TRIALS))
