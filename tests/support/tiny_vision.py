"""Writes a tiny Qwen2-VL with random weights into the folder that its argument names."""

import sys

import torch
import transformers as hf

from scripts.models import WITHOUT_WEIGHTS, download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
MARKERS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}


def write_model(folder):
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(download(TOKENIZER, WITHOUT_WEIGHTS), chat_template=TEMPLATE)
    tokenizer.add_tokens(list(MARKERS.values()), special_tokens=True)
    # Weights this large make the answer depend on every part of the prompt.
    both = {"hidden_size": 64, "initializer_range": 0.2}
    text = both | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    text |= {"intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    vision = both | {"depth": 1, "embed_dim": 64, "num_heads": 2}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in MARKERS.items()}
    config = hf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    hf.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    images, videos = hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor(size=size)
    hf.Qwen2VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1])
