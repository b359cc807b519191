import warnings

import pytest
import torch
from support import present

import slang_inductor as si


@pytest.fixture(autouse=True)
def device():
    present("vulkan")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no backward on CUDA")
        yield si.device()
    torch.slang.synchronize()
