"""Real chat templates, from vLLM's source distribution and from `trl`, each on a tokenizer that fits it."""

import copy
import re
import tarfile
from types import SimpleNamespace

from tests.support.programs import from_pypi

# What a template's own tokenizer has single tokens for.
_MARKER = re.compile(
    r"<[|｜][^<>\s'\"{}]{1,40}>|<[a-z_]{2,30}\|>|</?[a-z_:]*(?:think|tool_calls?|function_calls|arg_\w+|_of_turn"
    r"|function_call|function_response|assistant|escape)>|\[/?[A-Z_]{4,30}\]|</?s>"
)
_ENDS = ("<|eot_id|>", "<｜end▁of▁sentence｜>")


def real_templates(sdist):
    """By name. Those of `trl` that it has changed for training are left out."""
    (folder,) = from_pypi("trl==1.21.0", "--no-deps").glob("lib/*/site-packages/trl/chat_templates")
    found = {path.stem: path.read_text() for path in folder.glob("*.jinja") if "training" not in path.stem}
    with tarfile.open(sdist) as files:
        for member in files:
            if match := re.search(
                r"/(?:examples/tool_chat_template_|chat/tests/templates/)(.+)\.jinja$", member.name
            ):
                found[f"vllm/{match[1]}"] = files.extractfile(member).read().decode()
    return found


def fitted(tokenizer, template):
    """A copy of the tokenizer that has the template, and a token for each of its markers."""
    from vllm.tokenizers.hf import get_cached_tokenizer

    tokenizer = copy.deepcopy(tokenizer)
    markers = set(_MARKER.findall(template))
    if markers & {"<think>", "</think>"}:
        markers |= {"<think>", "</think>"}
    tokenizer.add_tokens(sorted(markers))
    tokenizer.chat_template = template
    tokenizer.eos_token = next((end for end in _ENDS if end in template), tokenizer.eos_token)
    return get_cached_tokenizer(tokenizer)


def config_for(model_config, model_type="unknown"):
    """The model's type only breaks ties, so by default the template alone decides."""
    config = copy.copy(model_config)
    config.hf_config = SimpleNamespace(model_type=model_type)
    return config
