"""Small kernels that find out what a driver does where Vulkan's queries do not tell."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from slang_inductor.codegen.capabilities import Fragment
from slang_inductor.codegen.shader import Shader
from slang_inductor.runtime.vulkan.recording import Entry, Recording
from slang_inductor.runtime.vulkan.transport import Transfer, Work
from slang_inductor.stats import uncounted

if TYPE_CHECKING:
    from slang_inductor.runtime.vulkan.device import VulkanDevice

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


def _run(device: "VulkanDevice", body: str, words: Sequence[int]) -> list[int]:
    """Every thread of one subgroup runs the body. Returns the words as it left them."""
    threads = device.capabilities.subgroup_size
    content = torch.tensor(words, dtype=torch.uint32, device=device.torch_device)
    with uncounted():
        source = _SOURCE.format(threads=threads, body=body)
        [pipeline] = device.load([Shader("probe", source, threads)])
        table, room = (device.in_turn(device.lasting.allocate, n) for n in (8, content.nbytes))
        entries = [Entry(pipeline, False, 0, groups=1)]
        recording = device.in_turn(Recording, device.queue, device.pipelines.layout, entries, table)
        work = Work(recording, lambda _: struct.pack("Q", room.address))
        transfers = [Transfer(content, range(content.nbytes), room, 0)]
        device.run(transfers, work, transfers)
    return content.tolist()


def runs_long_loops(device: "VulkanDevice") -> bool:
    body = "uint trips = 0; while (trips < words[1]) trips += words[2]; words[0] = trips;"
    return _run(device, body, [0, _LONG_LOOP, 1])[0] == _LONG_LOOP


def holds_sums_once(device: "VulkanDevice", fragment: Fragment) -> bool:
    """Whether a subgroup's threads share a matrix of sums evenly, with no element to spare."""
    scope, use = "MemoryScope.Subgroup", "linalg.CoopMatMatrixUse.MatrixAccumulator"
    matrix = f"linalg.CoopMat<float, {scope}, {fragment.m}, {fragment.n}, {use}>"
    [length] = _run(device, f"words[0] = {matrix}.GetLength();", [0])
    return length * device.capabilities.subgroup_size == fragment.m * fragment.n
