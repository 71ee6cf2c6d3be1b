"""`auto` over real chat templates, beside the parsers that vLLM's recipes name for their models."""

import re
import tarfile

import pytest
import yaml

from tests.engine.templates import config_for, fitted, real_templates

pytestmark = pytest.mark.vllm

# Templates by the start of their names, and the recipe of a model that has such a one. The first fit counts.
RECIPES = {
    "deepseekv4_1": "DeepSeek-V4.1-Flash",
    "diffusion_gemma": "diffusiongemma-26B-A4B-it",
    "(vllm/)?gemma4": "gemma-4-31B-it",
    "glm4moe": "GLM-4.5",
    "glm4_7": "GLM-4.7",
    "glm5": "GLM-5.1",
    "gptoss": "gpt-oss-20b",
    "inkling": "Inkling-2-Small",
    "laguna": "Laguna-XS.2",
    "lfm2_2_5": "LFM2.5-1.2B-Instruct",
    "minicpm5": "MiniCPM5-2B",
    "minicpmv4": "MiniCPM-V-4.6",
    "mistral_large_4": "Mistral-Large-4-1T-A52B",
    "mistral_medium": "Mistral-Medium-3.5-128B",
    "(vllm/)?muse_glimmer": "Muse-Glimmer-30B",
    "muse_spark": "Muse-Spark-Open-816B-A42B",
    "nemotron_3": "NVIDIA-Nemotron-3-Super-120B-A12B-BF16",
    "qwen3_coder|vllm/qwen3coder": "Qwen3-Coder-480B-A35B-Instruct",
    "qwen3_instruct": "Qwen3-235B-A22B-Instruct-2507",
    r"qwen3_\d|vllm/qwen35": "Qwen3.5-27B",
    "(vllm/)?qwen3(_v2|_thinking.*)?$": "Qwen3-8B",
    "vllm/deepseekr1": "DeepSeek-R1",
    "vllm/deepseekv31": "DeepSeek-V3.1",
    "vllm/deepseekv3": "DeepSeek-V3",
    "vllm/step5": "Step-5-Preview",
}
USUAL = {
    "smollm2": (None, None),
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3_instruct_2507": ("hermes", None),
    "qwen3_5_nothink": ("qwen3_coder", "qwen3"),
    "llama3_1": ("llama3_json", None),
    "glm4moe": ("glm47", "glm47"),
    "gemma4": ("gemma4", "gemma4"),
    "deepseek_r1_distill": (None, "deepseek_r1"),
    "qwen3_thinking_2507": ("hermes", "deepseek_r1"),
    "mistral_nemo": ("mistral", None),
}


@pytest.fixture(scope="module")
def templates(vllm_sdist):
    return real_templates(vllm_sdist)


@pytest.fixture(scope="module")
def choose(thinking_model, vllm_config, templates):
    """Gives the parsers for a template, and the chats without and with tools that they were tried on."""
    from transformers import AutoTokenizer

    from tokenyard_worker.bridge.compat import parser_choice
    from tokenyard_worker.bridge.compat.parser_trial import TOOLS, Parsers

    base = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def chosen(name, wanted=("auto", "auto")):
        tokenizer = fitted(base, templates[name])
        config = config_for(vllm_config.model_config, "gpt_oss" if name.startswith("gptoss") else "unknown")
        chats = [parser_choice._chat(tokenizer, config, None, {}, tools) for tools in (None, TOOLS)]
        return parser_choice.choose_parsers(Parsers(*wanted), tokenizer, config, None, {}), chats

    return chosen


@pytest.mark.parametrize(("name", "parsers"), USUAL.items())
def test_the_usual_models_get_their_parsers(choose, name, parsers):
    assert choose(name)[0] == parsers


def test_a_parser_that_is_named_or_switched_off_stays_so(choose):
    assert choose("qwen3", ("auto", None))[0] == ("hermes", None)
    assert choose("qwen3", (None, "auto"))[0] == (None, "qwen3")
    assert choose("qwen3", ("auto", "deepseek_r1"))[0] == ("hermes", "deepseek_r1")


@pytest.fixture(scope="module")
def recipes(vllm_sdist):
    with tarfile.open(vllm_sdist) as files:
        members = (m for m in files if "/recipes/models/" in m.name and m.name.endswith(".yaml"))
        found = [yaml.safe_load(files.extractfile(member)) for member in members]

    def named(recipe, flag):
        match = re.search(
            rf"{flag}(?:', '|[= ])(\w+)", str(recipe["model"]["base_args"]) + str(recipe.get("features"))
        )
        return match and match[1]

    return {
        recipe["model"]["model_id"].split("/")[1]: (
            named(recipe, "--tool-call-parser"),
            named(recipe, "--reasoning-parser"),
        )
        for recipe in found
    }


def agrees(found, named, chats):
    """The recipe's parser has the same name, or gives back the same made-up answers as the one found did."""
    from tokenyard_worker.bridge.compat import parser_choice as choice
    from tokenyard_worker.bridge.compat.parser_trial import ARGUMENTS, Parsers

    tool, reasoning = named
    finds_thought = choice._holds(choice._reads_thought, thinking(chats[0]), Parsers(None, reasoning))
    does_nothing = not finds_thought and choice._holds(
        choice._reads_bare_answer, chats[0], Parsers(None, reasoning)
    )
    same_thoughts = reasoning in (None, found.reasoning) or (
        finds_thought if found.reasoning else does_nothing
    )
    same_calls = tool in (None, found.tool) or (
        found.tool
        and any(
            choice._holds(choice._reads_calls, chats[1], Parsers(tool, beside), ARGUMENTS[0])
            for beside in (reasoning, found.reasoning)
        )
    )
    return same_thoughts and same_calls


def thinking(chat):
    from tokenyard_worker.bridge.compat.parser_choice import _switched

    return (_switched(chat) or [chat])[0]


def keeps_plain_answers(found, chat):
    """With other words than those of the proof, and after a thought only where the prompt asks for one."""
    from tokenyard_worker.bridge.compat import parser_choice as choice

    for words in ("Yes.", "Use `a[0] < b`:\n\n- one\n- two", 'Set "name" to {x}.'):
        if found.reasoning and choice._thinks(chat, found):
            answer, thought = choice._after_thought(chat, found, words), choice.THOUGHT
        else:
            answer, thought = chat.answer(words), ""
            answer = choice._without_empty_thought(chat, found, answer) if found.reasoning else answer
        # An opening that no parser knows stays content, as it does without any parser.
        if not chat.gives_back(found, answer, thought, (words, answer.partition(words)[0].lstrip() + words)):
            return False
    return True


@pytest.mark.exhaustive
def test_nine_in_ten_get_what_their_recipes_name_and_none_garbles_a_plain_answer(choose, templates, recipes):
    agreed, missed, garbled = [], {}, {}
    for name in sorted(templates):
        found, chats = choose(name)
        if (
            any(found)
            and not name.startswith("gptoss")
            and not keeps_plain_answers(found, chats[bool(found.tool)])
        ):
            garbled[name] = found
        if recipe := next((model for start, model in RECIPES.items() if re.match(start, name)), None):
            if agrees(found, recipes[recipe], chats):
                agreed.append(name)
            else:
                missed[name] = found
    print(f"{len(templates)} templates, {len(agreed)} agreed, missed: {missed}")
    assert not garbled
    assert len(agreed) >= 0.9 * (len(agreed) + len(missed)) > 50, missed
