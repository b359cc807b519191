"""Chats with SmolLM2 on any Vulkan GPU, and streams its replies. Needs `transformers`."""

import argparse
import functools
import sys

import four_bits
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import slang_inductor as si

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("messages", nargs="*", help="with none, each line of the input is one")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=200, help="the most in one reply")
parser.add_argument("--eager", action="store_true", help="starts sooner, and replies more slowly")
parser.add_argument("--bits", type=int, choices=(16, 4), default=16, help="of the layers' weights")
flags = parser.parse_args()

device = si.device()
tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float16)
if flags.bits == 4:
    four_bits.quantise(model.model.layers)  # A small model's vocabulary suffers most from it.
model.to(device)
uncompiled, compiled = model.forward, torch.compile(model.forward, backend="slang")


def forward(input_ids: torch.Tensor, **rest):
    """A prompt is read once, so only the step for one token is worth its time to compile."""
    return (compiled if input_ids.size(1) == 1 else uncompiled)(input_ids, **rest)


if not flags.eager:
    model.forward = functools.wraps(uncompiled)(forward)

history = []
print(f"On {torch.slang.get_device_name()}. Type a message, or Ctrl-D to leave.", file=sys.stderr)
for message in flags.messages or sys.stdin:
    history.append({"role": "user", "content": message.strip()})
    prompt = tokenizer.apply_chat_template(
        history, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(**prompt, max_new_tokens=flags.tokens, streamer=streamer)
    reply = tokenizer.decode(tokens[0, prompt.input_ids.size(1) :].cpu(), skip_special_tokens=True)
    history.append({"role": "assistant", "content": reply})
