"""Continues a text with DistilGPT2 on any Vulkan GPU, from CPU tensors. Needs `transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slang_inductor as si

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="The quickest way to learn a language is")
parser.add_argument("--tokens", type=int, default=20)
flags = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


@torch.compile(
    backend="slang", fullgraph=True, options={"target": "vulkan", "resident_weights": True}
)
def next_token(tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)


tokens = tokenizer(flags.text, return_tensors="pt").input_ids
copied = []
with torch.no_grad():
    for _ in range(flags.tokens):
        before = si.counters()["bytes_to_device"]
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        tokens = torch.cat([tokens, next_token(tokens)], 1)
        copied.append(si.counters()["bytes_to_device"] - before)
print(tokenizer.decode(tokens[0]))
print("Bytes copied to the device in each call:", *copied)
