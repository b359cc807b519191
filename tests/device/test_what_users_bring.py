"""Torch's own tools and Hugging Face's libraries, on the slang device."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from on_device import bus_bytes, staying_on_the_device
from support import assert_same, counting, run_python
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.quick
def test_save_and_load(device):
    x = torch.randn(4, 3)
    tensors = {"whole": (whole := x.to(device)), "view": whole[1:].t()}
    loaded = torch.load(saved(tensors))
    assert loaded["view"].device == device and loaded["view"]._is_view() is False
    assert loaded["view"].untyped_storage() is loaded["whole"].untyped_storage()
    assert_same(torch.load(saved(tensors), map_location="cpu"), {"whole": x, "view": x[1:].t()})
    for where in (device, "slang", {"cpu": "slang:0"}):
        assert_same(torch.load(saved(x), map_location=where), whole)
    assert_same(pickle.loads(pickle.dumps(whole)), whole)


def test_safetensors(device, tmp_path):
    x, path = torch.randn(4, 3).to(device), tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"x": x}, path)
    assert_same(safetensors.torch.load_file(path)["x"].to(device), x)


def test_deepcopy_makes_an_independent_model(device):
    model = torch.nn.Linear(2, 2).to(device)
    twin, before = copy.deepcopy(model), model.weight.detach().cpu()
    torch.nn.init.zeros_(model.weight)
    assert twin.weight.device == device
    assert_same(twin.weight.detach().cpu(), before)


def test_storages(device):
    storage = torch.UntypedStorage(8, device=device).fill_(3)
    assert storage.tolist() == storage.clone().cpu().tolist() == [3] * 8
    assert storage.new().device == device and storage[2:4].device == device
    with pytest.raises(RuntimeError):
        storage.resize_(16)


def test_torchs_accelerator_interface(device):
    x = torch.ones(3, device=device)
    for synchronize in (
        torch.accelerator.synchronize,
        torch.accelerator.current_stream().synchronize,
    ):
        with counting() as counted:
            x += 1
            synchronize()
        assert counted["submits"] == 1
    assert torch.accelerator.memory_allocated() == torch.slang.memory_allocated() > 0
    with pytest.raises(RuntimeError, match="one slang device"):
        torch.accelerator.set_device_index(1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_draws(device, reentrant):
    x = torch.ones(200, device=device, requires_grad=True)
    with staying_on_the_device():
        result = checkpoint(torch.nn.functional.dropout, x, use_reentrant=reentrant)
        result.backward(torch.ones_like(result))
    assert torch.equal(x.grad, result) and 0 < result.count_nonzero() < 200


def test_a_data_loader_with_workers_and_pinned_memory(device):
    rows = torch.arange(12.0).view(6, 2)
    batches = DataLoader(rows, batch_size=2, num_workers=2, pin_memory=True, timeout=60)
    moved = [batch.to(device, non_blocking=True) for batch in batches]
    assert_same(torch.cat(moved).to("cpu", non_blocking=True), rows)


def test_distributed_data_parallel_over_gloo(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import sys, torch, slang_inductor as si
import torch.distributed as dist

def train(rank, meeting):
    device = si.device()
    dist.init_process_group("gloo", store=dist.FileStore(meeting, 2), rank=rank, world_size=2)
    model = torch.nn.PReLU(init=0.5 + rank).to(device)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        model.zero_grad()
        shared(torch.full((3,), -1.0 - rank, device=device)).sum().backward()
    gathered = [torch.zeros(1, device=device) for _ in range(2)]
    dist.all_gather(gathered, torch.full((1,), 7.0 + rank, device=device))
    dist.barrier()
    found = model.weight.item(), model.weight.grad.item(), torch.cat(gathered).tolist()
    print(f"{found} {model.weight.grad.device}", flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
"""
    )
    output = run_python(str(script), str(tmp_path / "meeting"), GLOO_SOCKET_IFNAME="lo")
    assert output.count("(0.5, -4.5, [7.0, 8.0]) slang:0") == 2


@pytest.fixture
def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("cache", "compiles"),
    [("static", True), pytest.param("dynamic", True, marks=pytest.mark.swept), ("dynamic", False)],
)
def test_generate_gives_eagers_tokens_and_copies_little(device, llama, cache, compiles):
    prompt = torch.tensor([[5, 9, 3, 7]])
    how = {"max_new_tokens": 10, "min_new_tokens": 10, "cache_implementation": cache}
    expected = llama.generate(prompt, **how)
    llama.to(device)
    if compiles:
        llama.forward = torch.compile(llama.forward, backend="slang", fullgraph=True)
    with staying_on_the_device() as counted:
        actual = llama.generate(prompt.to(device), **how)
    assert actual.tolist() == expected.tolist() and bus_bytes(counted) < 10 * 4096


def test_generate_samples_on_the_device(device, llama):
    prompt, how = torch.tensor([[5, 9, 3, 7]]), {"max_new_tokens": 4, "min_new_tokens": 4}
    expected = llama.generate(prompt, **how)
    with staying_on_the_device():  # So small a top_p leaves only the likeliest token.
        actual = llama.to(device).generate(
            prompt.to(device), do_sample=True, top_k=5, top_p=0.01, **how
        )
    assert actual.tolist() == expected.tolist()


def test_a_pretrained_model_switches_to_training(device, llama, tmp_path):
    llama.save_pretrained(tmp_path)
    assert type(llama).from_pretrained(tmp_path).to(device).train().training


def test_a_pipeline(device, llama):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(48)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    def continued(where):
        writer = transformers.pipeline("text-generation", llama, tokenizer=tokenizer, device=where)
        return writer("w5 w9 w3 w7", max_new_tokens=4, do_sample=False)

    expected = continued("cpu")
    with staying_on_the_device():
        assert continued(device) == expected


def test_trainer_tunes_a_lora_that_then_merges(device, llama, tmp_path, monkeypatch):
    import peft
    import transformers

    # Where there is a CUDA GPU, the Trainer takes that.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    model = peft.get_peft_model(llama, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    tokens = torch.arange(8)
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=0.05, per_device_train_batch_size=2, report_to=[]
    )
    rows = [{"input_ids": tokens, "labels": tokens}] * 4
    before = model(tokens[None], labels=tokens[None]).loss.item()
    with staying_on_the_device():
        transformers.Trainer(model, settings, train_dataset=rows).train()
    assert next(model.parameters()).device == device
    given = tokens.expand(2, -1).contiguous().to(device)
    with torch.no_grad():
        tuned = model.eval()(given, labels=given)
        model.merge_adapter()
        torch.testing.assert_close(
            model(given).logits.cpu(), tuned.logits.cpu(), rtol=1e-3, atol=1e-3
        )
    assert tuned.loss.item() < before
