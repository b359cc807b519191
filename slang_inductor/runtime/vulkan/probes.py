"""Small kernels that find out what a driver does where Vulkan's queries do not tell."""

import struct
from collections.abc import Sequence

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Fragment
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import Entry
from slang_inductor.runtime.planned.transport import Job, Transfer
from slang_inductor.stats import uncounted

# The drivers that it is meant to catch cannot copy a struct either, so it uses no library.
_SOURCE = """
struct Arguments {{ uint* words; }}
[shader("compute")] [numthreads({threads}, 1, 1)]
void probe(uniform Arguments* args)
{{
    let words = args.words;
    {body}
}}
"""
_LONG_LOOP = 70_000


def _run(device: PlannedDevice, body: str, words: Sequence[int]) -> list[int]:
    """Every thread of one subgroup runs the body. Returns the words as it left them."""
    threads = device.description.subgroup_size
    content = torch.tensor(words, dtype=torch.uint32, device=device.torch_device)
    with uncounted():
        source = _SOURCE.format(threads=threads, body=body)
        [pipeline] = device.load([Shader("probe", source, threads)])
        room = device.exclusively(device.lasting.allocate, content.nbytes)
        recording = device.record([Entry(pipeline, False, 0, (1, 1, 1))], table_bytes=8)
        job = Job(recording, lambda _: struct.pack("Q", room.address))
        transfers = [Transfer(content, range(content.nbytes), room, 0)]
        device.run(transfers, job, transfers)
    return content.tolist()


def runs_long_loops(device: PlannedDevice) -> bool:
    body = "uint count = 0; while (count < words[1]) count += words[2]; words[0] = count;"
    return _run(device, body, [0, _LONG_LOOP, 1])[0] == _LONG_LOOP


def holds_sums_once(device: PlannedDevice, fragment: Fragment) -> bool:
    """Whether a subgroup's threads share a matrix of sums evenly, with no element to spare."""
    scope, use = "MemoryScope.Subgroup", "linalg.CoopMatMatrixUse.MatrixAccumulator"
    matrix = f"linalg.CoopMat<float, {scope}, {fragment.m}, {fragment.n}, {use}>"
    [length] = _run(device, f"words[0] = {matrix}.GetLength();", [0])
    return length * device.description.subgroup_size == fragment.m * fragment.n
