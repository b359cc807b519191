"""The models that `bench.export` and the tests of published weights export, with some calls."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.export import Dim

TOKENS = 12
_CACHE, _PROMPT = 256, 64


class Exportable(NamedTuple):
    model: torch.nn.Module
    calls: list[tuple[torch.Tensor, ...]]
    """The first is the example. All sizes are lengths of the first input's second axis."""
    dynamic_shapes: Any = None
    generates: bool = False
    """Whether more calls follow, each on the first result of the one before it."""


def _resnet(name: str, dtype: torch.dtype = torch.float32) -> Callable[[bool], Exportable]:
    def build(published: bool) -> Exportable:
        if published:
            model = importlib.import_module("timm").create_model(f"{name}.a1_in1k", pretrained=True)
        else:
            model = importlib.import_module("torchvision.models").get_model(name)
        return Exportable(model.eval().to(dtype), [(torch.randn(1, 3, 224, 224).to(dtype),)])

    return build


class _Embeddings(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1)), states


def minilm(published: bool) -> Exportable:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = BertModel.from_pretrained(name) if published else BertModel(BertConfig(**sizes))
    calls = [
        (torch.randint(1000, 30000, (1, n)), (torch.arange(n) <= n * 0.8).long()[None])
        for n in (128, 1, 7, 77, 512)
    ]
    length = {1: Dim("length", max=512)}
    return Exportable(_Embeddings(encoder).eval(), calls, (length, length))


class _NextToken(torch.nn.Module):
    """Its cache, which also counts the tokens, is the exported model's state."""

    def __init__(self, model: Any) -> None:
        from transformers import StaticCache

        super().__init__()
        config = model.config
        self.model, self.cache = model, StaticCache(config=config, max_cache_len=_CACHE)
        head = config.n_embd // config.n_head
        self.cache.early_initialization(1, config.n_head, head, model.dtype, model.device)
        for at, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{at}", getattr(layer, name))

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits
        return logits.argmax(-1), logits


def distilgpt2(published: bool, device: Any = "cpu") -> Exportable:
    from transformers import GPT2Config, GPT2LMHeadModel

    if published:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    # "The quickest way to learn a language is"
    prompt = torch.tensor([[464, 45581, 835, 284, 2193, 257, 3303, 318]])
    dynamic = ({1: Dim("length", max=_PROMPT)},)
    return Exportable(_NextToken(model.to(device)).eval(), [(prompt,)], dynamic, generates=True)


MODELS: dict[str, Callable[[bool], Exportable]] = {
    "resnet18": _resnet("resnet18"),
    "resnet50": _resnet("resnet50"),
    "resnet50-f16": _resnet("resnet50", torch.float16),
    "minilm": minilm,
    "distilgpt2": distilgpt2,
}
