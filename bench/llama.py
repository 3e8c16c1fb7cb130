"""llama.cpp's batched decoding of the workload, built for this machine. It samples no tokens."""

import itertools
import json
import os
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import workload
from limit import cpu_flags
from measure import HERE, TIMEOUT_S, output_of

CPU = zlib.crc32(" ".join(sorted(cpu_flags())).encode())  # the build fits only one kind
PACKAGES = HERE.parent / ".build" / f"llama-cpp-python-0.3.38-{CPU:x}"
PROMPT_TOKENS = 90  # as GSM8K's questions, with the chat template
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def install() -> None:
    """conda-forge's build is for a generic CPU, which would be no fair peer."""
    if (PACKAGES / "llama_cpp").exists():
        return
    tools = Path(sys.executable).parent
    variables = {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF",
    }
    if (gcc := tools / "x86_64-conda-linux-gnu-gcc").exists():
        variables |= {"CC": str(gcc), "CXX": f"{tools}/x86_64-conda-linux-gnu-g++"}
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={PACKAGES}"]
    packages = ["llama-cpp-python==0.3.38", "--no-binary=llama-cpp-python", "gguf", "diskcache"]
    subprocess.run([*pip, *packages], env=os.environ | variables, timeout=TIMEOUT_S, check=True)


def write_gguf(model: Path, file: Path, dtype: str) -> None:
    """For timing only: it has no tokenizer, and RoPE's pairs stay in transformers' order."""
    import gguf
    from safetensors.torch import load_file

    settings = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(settings["vocab_size"])
    writer.add_context_length(settings["max_position_embeddings"])
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_block_count(settings["num_hidden_layers"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(settings["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    for name, tensor in load_file(model / "model.safetensors").items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        kind = gguf.GGMLQuantizationType[dtype if tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decode(file: Path, is_unified: bool, has_flash: bool, length: int) -> float:
    """Returns tokens per second. A group's sequences share their prompt."""
    import llama_cpp as llama

    size = workload.NUM_GENERATIONS
    count = workload.PROMPTS_PER_STEP * size
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max, options.kv_unified = 256 * count, count, is_unified
    options.flash_attn_type = int(has_flash)
    options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    context = llama.llama_init_from_model(model, options)
    batch = llama.llama_batch_init(max(count, PROMPT_TOKENS), 0, 1)

    def run(places: list[tuple[int, int]], wants_logits: bool) -> None:
        batch.n_tokens = len(places)
        for row, (sequence, position) in enumerate(places):
            batch.token[row], batch.pos[row] = random.randrange(1000), position
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, wants_logits
        if llama.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed.")

    for first in range(0, count, size):
        run([(first, position) for position in range(PROMPT_TOKENS)], wants_logits=False)
        for other in range(first + 1, first + size):
            llama.llama_memory_seq_cp(llama.llama_get_memory(context), first, other, -1, -1)
    for step in range(length + 1):
        if step == 1:  # the first also copies the prompts
            began = time.perf_counter()
        run([(sequence, PROMPT_TOKENS + step) for sequence in range(count)], wants_logits=True)
    speed = count * length / (time.perf_counter() - began)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return speed


def best_decoding(model: Path, scratch: Path) -> tuple[str, float]:
    variant, speed = json.loads(output_of(sys.executable, __file__, model, scratch))
    return variant, speed


def main(model: Path, scratch: Path) -> None:
    """Tries each variant for a few tokens, and times the fastest over the whole length."""
    sys.path.append(str(PACKAGES))
    for dtype in ("F16", "BF16"):
        write_gguf(model, scratch / dtype, dtype)
    speeds = {}
    for is_unified in (False, True):  # a short trial would not tell these two apart
        trials = {
            (dtype, has_flash): decode(scratch / dtype, is_unified, has_flash, length=8)
            for dtype, has_flash in itertools.product(["F16", "BF16"], [False, True])
        }
        dtype, has_flash = max(trials, key=trials.__getitem__)
        name = dtype + ", unified cache" * is_unified + ", flash attention" * has_flash
        speeds[name] = decode(
            scratch / dtype, is_unified, has_flash, workload.MAX_COMPLETION_LENGTH
        )
    print(json.dumps(max(speeds.items(), key=lambda item: item[1])))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
