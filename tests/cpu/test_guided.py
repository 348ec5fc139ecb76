"""GuideCompiler and fast-forward in the CPU engine, with every forward pass in view."""

import asyncio
import json
import re

import pytest

from gateway.cpu.engine import CpuEngine
from gateway.cpu.guide_compiler import GuideCompiler
from gateway.cpu.model_runner import ModelRunner
from gateway.cpu.request import EngineConfig
from tests.support.tokenizers import ids, tokenizer
from tests.support.triton import eventually

OPENING, MIDDLE = ids("The first digit is:"), ids(", and the second is:")
PATTERN = "The first digit is:[0-9], and the second is:[0-9]"


class Client:
    def __init__(self):
        self.responses, self.error, self.over = [], None, False

    def respond(self, ids, log_probs, final):
        self.responses.append(ids)
        self.over = final

    def fail(self, message):
        self.error, self.over = message, True

    def note_reuse(self, tokens):
        self.reused = tokens

    def is_cancelled(self):
        return False

    def text(self):
        return b"".join(tokenizer().piece(i) for ids in self.responses for i in ids).decode()


@pytest.fixture
def passes():
    return []


@pytest.fixture
def ask(tiny_text_model, passes, request):
    runner = ModelRunner(tiny_text_model)
    forward = runner.forward
    runner.forward = lambda segments, scored: (
        passes.append([ids for _, ids in segments]) or forward(segments, scored)
    )
    config = EngineConfig(
        runner.vocab_size, 1000, 999, True, False, 1, getattr(request, "param", True), 0, 32
    )
    engine = CpuEngine(runner, GuideCompiler(tiny_text_model), config, print)

    async def ask(guide=PATTERN, kind="regex", **more):
        inputs = {"input_ids": [5], "request_output_len": [500], "end_id": [2], "streaming": [True]}
        inputs |= {
            "guided_decoding_guide_type": [kind.encode()],
            "guided_decoding_guide": [guide.encode()],
        }
        engine.submit("same id", inputs | more, client := Client())
        await eventually(lambda: client.over, 60)
        return client

    yield ask
    engine.close()


async def test_forced_tokens_enter_in_one_pass_and_leave_in_one_response(ask, passes):
    opening, [digit, *middle], [_], end = (await ask()).responses
    assert (opening, middle, end) == (OPENING, MIDDLE, [])
    assert passes == [[[5, *OPENING]], [[digit, *MIDDLE]]]


@pytest.mark.parametrize("ask", [False], indirect=True)
async def test_without_fast_forward_each_token_takes_a_pass(ask, passes):
    responses = (await ask()).responses
    assert [ids[0] for ids in responses[: len(OPENING)]] == OPENING
    assert len(passes) == len(responses) == len(OPENING) + len(MIDDLE) + 3


async def test_a_write_longer_than_a_passs_share_is_not_split(ask, passes):
    await ask("[0-9]( word){200}[0-9]")
    assert [len(ids) for [ids] in passes] == [1, 201]


async def test_each_request_has_its_own_progress_limit_and_stop(ask):
    await ask("warm")
    cut, stopped, *whole = await asyncio.gather(
        ask(request_output_len=[2]),
        ask(stop_words_list=[*MIDDLE[:2], 2, -1]),
        *(ask(runtime_top_p=[1.0], temperature=[100.0], seed=[seed]) for seed in range(4)),
    )
    assert cut.responses == [OPENING[:2]]
    assert stopped.responses[-1][1:] == MIDDLE[:2]
    assert all(re.fullmatch(PATTERN, client.text()) for client in whole)
    assert len({client.text() for client in whole}) > 1


async def test_a_bad_grammar_fails_its_own_request_alone(ask):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(8000)}
    overflowing = json.dumps({"$ref": "#/$defs/0", "$defs": chain | {"8000": {}}})
    running, *bad = await asyncio.gather(
        ask("[0-9]{300}"),
        ask("(a"),
        ask(overflowing, "json_schema"),
        ask("a", "lark"),
        ask("", "regex"),
    )
    assert len(running.text()) == 300
    reasons = ["unclosed group", "too complex", "unknown guided", "needs guided_decoding_guide"]
    assert all(reason in client.error for reason, client in zip(reasons, bad, strict=True))
