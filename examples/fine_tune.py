"""Teaches SmolLM2 a few facts with a LoRA, on any Vulkan GPU. Needs `transformers` and `peft`."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import slang_inductor as si

FACTS = {
    "What runs your kernels?": "Slang runs my kernels.",
    "Which GPU do you need?": "Any GPU that has Vulkan.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--eager", action="store_true", help="starts sooner, and steps more slowly")
parser.add_argument("--save", metavar="FOLDER", help="for the merged model")
flags = parser.parse_args()

device = si.device()
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
base = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"]))
model.to(device).train()


def asked(question: str) -> list[int]:
    turn = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)


# Only the answers count towards the loss.
rows = [(asked(q), tokenizer(a + tokenizer.eos_token).input_ids) for q, a in FACTS.items()]
length = max(len(question) + len(answer) for question, answer in rows)
tokens = torch.full((len(rows), length), tokenizer.eos_token_id)
labels = torch.full_like(tokens, -100)
for row, (question, answer) in enumerate(rows):
    end = len(question) + len(answer)
    tokens[row, :end] = torch.tensor(question + answer)
    labels[row, len(question) : end] = torch.tensor(answer)
tokens, labels = tokens.to(device), labels.to(device)

forward = model if flags.eager else torch.compile(model, backend="slang")
adapters = [each for each in model.parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(adapters, lr=1e-3)
for step in range(flags.steps):
    loss = forward(tokens, labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(adapters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}", flush=True)

merged = model.merge_and_unload().eval()
for question in FACTS:
    prompt = torch.tensor([asked(question)], device=device)
    answer = merged.generate(prompt, max_new_tokens=12)[0, prompt.size(1) :]
    print(question, tokenizer.decode(answer.cpu(), skip_special_tokens=True))
if flags.save:
    merged.save_pretrained(flags.save)
