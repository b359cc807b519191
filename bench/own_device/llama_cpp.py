"""The same model's shape under llama.cpp's Vulkan backend. Needs `llama-bench` and `gguf`."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.harness.trials import Trial
from bench.own_device import chat


def _write(path: Path, bits: int, small: bool) -> None:
    import gguf

    layers, width, inner, heads, shared, words = chat.shape(small).values()
    writer, draws = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(words)
    writer.add_tokenizer_model("none")
    keys = width // heads * shared
    matrices = {"token_embd": (words, width)}
    norms = ["output_norm"]
    for layer in range(layers):
        parts = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
        parts |= {"ffn_gate": inner, "ffn_up": inner}
        matrices |= {f"blk.{layer}.{name}": (rows, width) for name, rows in parts.items()}
        matrices[f"blk.{layer}.ffn_down"] = width, inner
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    pattern = draws.normal(0, 0.02, 32 * 30_011).astype(np.float16)
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(pattern, kind)
    for name, shape in matrices.items():
        if bits == 4:
            packed = np.resize(blocks, gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor(f"{name}.weight", packed, raw_dtype=kind)
        else:
            writer.add_tensor(f"{name}.weight", np.resize(pattern, shape))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speed(work: str, bits: int, small: bool) -> Trial:
    """Of a token or a prompt, with the faster of its two kinds of attention.

    The first of each one's runs is left out. With 4 bits, every matrix is Q4_0.
    """
    with tempfile.TemporaryDirectory() as folder:
        _write(model := Path(folder, "model.gguf"), bits, small)
        yield None
        sizes = "-p", "0", "-n", str(chat.TOKENS), "-d", str(chat.depth(small)), "-r", "4"
        if work == "prompt":
            sizes = "-p", str(chat.prompt_length(small)), "-n", "0", "-d", "0", "-r", "20"
        command = "llama-bench", "-m", str(model), *sizes, "-ngl", "99", "-fa", "0,1", "-o", "json"
        runs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    nanoseconds = min(statistics.median(run["samples_ns"][1:]) for run in runs)
    described = {name: runs[0][name] for name in ("gpu_info", "backends", "build_number")}
    yield described | {"ms": nanoseconds / 1e6 / (chat.TOKENS if work == "token" else 1)}
