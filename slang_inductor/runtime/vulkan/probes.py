"""Small kernels that find out what a driver does where Vulkan's queries do not tell."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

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
# Ties down and up, just past a tie, a subnormal tie, and the largest float. Then a NaN.
_ROUNDINGS = {
    0x3F808000: 0x3F80,
    0x3F818000: 0x3F82,
    0xBF808001: 0xBF81,
    0x00018000: 0x0002,
    0x7F7FFFFF: 0x7F80,
}
_LOW_NAN = 0x7F800001


def _run(device: "VulkanDevice", body: str, words: Sequence[int]) -> list[int]:
    """Every thread of one subgroup runs the body. Returns the words as it left them."""
    threads = device.capabilities.subgroup_size
    content = torch.tensor(words, dtype=torch.uint32, device=device.torch_device)
    with uncounted():
        source = _SOURCE.format(threads=threads, body=body)
        [pipeline] = device.load([Shader("probe", source, threads)])
        with device.turn():
            table, room = device.lasting.allocate(8), device.lasting.allocate(content.nbytes)
            entries = [Entry(pipeline, False, 0, groups=1)]
            recording = Recording(device.queue, device.pipelines.layout, entries, table)
            work = Work(recording, lambda _: struct.pack("Q", room.address))
            transfers = [Transfer(content, range(content.nbytes), room, 0)]
            device.transport.run(transfers, work, transfers)
    return content.tolist()


def runs_long_loops(device: "VulkanDevice") -> bool:
    body = "uint trips = 0; while (trips < words[1]) trips += words[2]; words[0] = trips;"
    return _run(device, body, [0, _LONG_LOOP, 1])[0] == _LONG_LOOP


def rounds_bfloat16(device: "VulkanDevice") -> bool:
    """Whether it does so as torch does. Vulkan lets it truncate, and flush small numbers."""
    given = [*_ROUNDINGS, _LOW_NAN]
    body = f"""
    for (int i = 0; i < {len(given)}; i++)
    {{
        let pair = float2(asfloat(words[i]), 0);
        let narrow = spirv_asm {{ result:$$vector<BFloat16, 2> = OpFConvert $pair }};
        words[{len(given)} + i] = spirv_asm {{ result:$$uint = OpBitcast $narrow }};
    }}"""
    *rounded, nan = _run(device, body, given * 2)[len(given) :]
    return rounded == [*_ROUNDINGS.values()] and nan & 0x7FFF > 0x7F80
