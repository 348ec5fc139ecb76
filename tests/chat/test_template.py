import openai
import pytest

from gateway.chat.request import ChatRequest, Message
from gateway.config.settings import Settings
from gateway.errors import SetupError
from tests.support.gateway import running_gateway
from tests.support.played_replica import model_of
from tests.support.tokenizers import folder, transformers_tokenizer

pytestmark = pytest.mark.slow

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if mood == 'cross' %}
        {{ raise_exception('not in that mood') }}
    {% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ mood | default('calm') }} in {{ strftime_now('%C') }}:{% endif %}
"""


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "chat.jinja"


@pytest.mark.parametrize("own", [True, False])
def test_a_template_renders_as_in_transformers(template, own):
    messages = [{"role": "user", "content": "<é> & 'x'"}, {"role": "assistant", "content": ""}]
    expected = transformers_tokenizer("smollm2").apply_chat_template(
        messages,
        chat_template=None if own else TEMPLATE,
        tokenize=False,
        add_generation_prompt=True,
        mood="glad",
    )
    settings = Settings(tokenizer=str(folder("smollm2")), chat_template=None if own else template)
    request = ChatRequest(
        messages=[Message(**m) for m in messages], template_kwargs={"mood": "glad"}
    )
    assert model_of(settings).chat.prompt(request) == expected


async def test_a_given_template_gets_one_bos_and_its_variables_and_may_refuse(
    triton, script, template
):
    async with running_gateway(
        triton.address, tokenizer=str(folder("mistral")), chat_template=template
    ) as gateway:
        fields = {"chat_template_kwargs": {"mood": "glad"}}
        put = (await gateway.post("/tokenize", json={"messages": HELLO} | fields)).json()
        assert (put["prompt"][:3], put["prompt"][-11:], put["ids"].count(1)) == (
            "<s>",
            "glad in 20:",
            1,
        )
        script([624], prompt=put["ids"])
        reply = await gateway.sdk.chat.completions.create(
            model=MODEL, messages=HELLO, extra_body=fields
        )
        assert reply.choices[0].message.content == " one"
        with pytest.raises(openai.BadRequestError, match="not in that mood"):
            await gateway.sdk.chat.completions.create(
                model=MODEL, messages=HELLO, extra_body={"chat_template_kwargs": {"mood": "cross"}}
            )


async def test_a_broken_template_file_stops_the_start(template):
    template.write_text("\n{% if %}")
    with pytest.raises(SetupError, match="line 2"):
        async with running_gateway("localhost:1", chat_template=template):
            pass


async def test_without_a_template_chat_is_refused_with_the_way_out(triton):
    async with running_gateway(triton.address, tokenizer=str(folder("gpt2"))) as gateway:
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            await gateway.sdk.chat.completions.create(model=MODEL, messages=HELLO)


MODEL = "tensorrt_llm"


HELLO = [{"role": "user", "content": "Hello"}]
