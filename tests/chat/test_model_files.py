"""What a model's own files say about its chat prompts and its context."""

import json
import shutil

import pytest
import tokenizers
import transformers

from gateway.config.settings import Settings
from gateway.model.limits import TokenLimits
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import chat_templates
from gateway.triton.engine_build import EngineBuild
from tests.chat.families import TOOLS
from tests.support.gateway import running_gateway
from tests.support.tokenizers import folder

HELLO = [{"role": "user", "content": "Hello"}]
NEXT_ID = 49152


@pytest.fixture
def files(tmp_path):
    ignored = shutil.ignore_patterns("model*")
    return shutil.copytree(folder("smollm2"), tmp_path / "model", ignore=ignored)


async def test_no_eos_is_appended_to_a_chat_prompt(triton, script, files):
    encoder = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json"))
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|im_end|>", special_tokens=[("<|im_end|>", 2)]
    )
    encoder.save(str(files / "tokenizer.json"))
    async with running_gateway(triton.address, tokenizer=str(files)) as gateway:
        chat = (await gateway.post("/tokenize", json={"messages": HELLO})).json()
        played = script(" one", prompt=chat["ids"])
        await gateway.post("/v1/chat/completions", json={"messages": HELLO})
        plain = (await gateway.post("/tokenize", json={"inputs": chat["prompt"]})).json()
    assert (await played.received())["input_ids"] == chat["ids"]
    assert [token["id"] for token in plain] == [*chat["ids"], 2]


@pytest.mark.slow
def test_tokens_listed_only_in_the_tokenizers_config_have_transformers_ids(files):
    config = json.loads((files / "tokenizer_config.json").read_text())
    for offset, (text, special) in enumerate([("<|speaker|>", True), ("<aside>", False)]):
        config["added_tokens_decoder"][str(NEXT_ID + offset)] = {
            "content": text,
            "special": special,
        }
    (files / "tokenizer_config.json").write_text(json.dumps(config))
    ours, text = Tokenizer.load(files), "<|speaker|>Hi<aside>"
    assert ours.encode_prompt(text) == transformers.AutoTokenizer.from_pretrained(files).encode(
        text
    )
    assert ours.special_ids & {NEXT_ID, NEXT_ID + 1} == {NEXT_ID}


async def test_the_tool_template_in_its_own_folder_is_used_for_tools(triton, files):
    (files / "additional_chat_templates").mkdir()
    (files / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ messages[0].content }} {{ tools | length }} {{ a }}"
    )
    settings = {"tokenizer": str(files), "chat_template_kwargs": '{"a": "tools"}'}
    async with running_gateway(triton.address, **settings) as gateway:
        with_tools = await gateway.post("/tokenize", json={"messages": HELLO, "tools": TOOLS})
        without = await gateway.post("/tokenize", json={"messages": HELLO})
    assert with_tools.json()["prompt"] == "Hello 2 tools"
    assert "Hello" in without.json()["prompt"]


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"rope_scaling": YARN}, 320),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, 200),
        ({"rope_scaling": YARN, "max_position_embeddings": 320}, 320),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 100),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 100),
        ({"rope_scaling": None}, 100),
    ],
)
def test_rope_scaling_lengthens_the_context_once(tmp_path, config, context):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 100} | config))
    assert (
        TokenLimits.load(Settings(tokenizer="any"), tmp_path, EngineBuild()).max_total_tokens
        == context
    )


def test_a_vision_models_own_template_comes_before_its_tokenizers(files):
    (files / "chat_template.json").write_text(json.dumps({"chat_template": "with images"}))
    assert chat_templates(files, None) == {"default": "with images"}


@pytest.mark.slow
async def test_with_no_generation_config_a_reply_ends_where_the_template_ends_a_turn(
    triton, script, files
):
    (files / "generation_config.json").unlink()
    turns = "{% for m in messages %}{{ m.content }}<file_sep>\n{% endfor %}"
    (files / "chat_template.jinja").write_text(turns)
    async with running_gateway(triton.address, tokenizer=str(files)) as gateway:
        script("Hi<file_sep>\nThanks", prompt=await gateway.chat_ids(HELLO))
        reply = await gateway.post("/v1/chat/completions", json={"messages": HELLO})
    assert reply.json()["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.slow
@pytest.mark.parametrize(("model", "has_min_p"), [("vllm", True), ("tensorrt_llm", False)])
async def test_info_shows_which_sampling_defaults_apply(triton, script, files, model, has_min_p):
    defaults = {"temperature": 0.5, "min_p": 0.25, "presence_penalty": 1.5}
    (files / "generation_config.json").write_text(json.dumps(defaults))
    played = script(" one", prompt="Go")
    async with running_gateway(triton.address, model=model, tokenizer=str(files)) as gateway:
        assert (await gateway.post("/v1/completions", json={"prompt": "Go"})).is_success
        [info] = (await gateway.get("/info")).json()["models"]
    applied = {name: value for name, value in defaults.items() if has_min_p or name != "min_p"}
    assert info["sampling_defaults"] == applied
    assert ('"min_p": 0.25' in str(await played.received())) == has_min_p
    assert ("sets min_p, which is not applied" in str(info["warnings"])) != has_min_p
