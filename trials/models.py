"""Fetches the models that tests and benchmarks use, and writes the chat model in llama.cpp's format.

Usage: models.py FOLDER

It leaves FOLDER/chat.gguf, FOLDER/embedder and FOLDER/small-embedder. llama.cpp's own converter would need PyTorch.
"""

import json
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Weights = NDArray[numpy.float32]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "Xenova/all-MiniLM-L6-v2"


def tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """They are bfloat16, which is the upper half of a float32."""
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    for name, about in json.loads(data[8 : 8 + length]).items():
        if name != "__metadata__":
            start, end = (8 + length + offset for offset in about["data_offsets"])
            upper = numpy.frombuffer(data[start:end], numpy.uint16).astype(numpy.uint32)
            yield name, (upper << 16).view(numpy.float32).reshape(about["shape"])


def interleaved(weights: Weights, heads: int) -> Weights:
    """llama.cpp rotates neighbouring pairs, where the published weights rotate halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def describe(writer: gguf.GGUFWriter, shape: dict[str, Any], tokenizer: dict[str, Any], template: str) -> None:
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    writer.add_rope_freq_base(shape["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(shape["bos_token_id"])
    writer.add_eos_token_id(shape["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def convert(source: Path, target: Path) -> None:
    shape, tokenizer, usage = (
        json.loads(Path(hf_hub_download(CHAT, f"{name}.json", local_dir=source)).read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, shape, tokenizer, usage["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape["num_hidden_layers"])
    heads = {"q_proj": shape["num_attention_heads"], "k_proj": shape["num_key_value_heads"]}
    for name, weights in tensors(Path(hf_hub_download(CHAT, "model.safetensors", local_dir=source))):
        part, renamed = name.split(".")[-2], str(names.get_name(name, [".weight"]))
        weights = interleaved(weights, heads[part]) if part in heads else weights
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(renamed, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for file in ("tokenizer.json", "onnx/model.onnx"):
        hf_hub_download(EMBEDDER, file, local_dir=folder / "embedder")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        convert(Path(scratch), folder / "chat.gguf")
