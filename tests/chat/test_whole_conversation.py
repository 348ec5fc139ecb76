"""The rule: a conversation reaches the model whole, whatever the quirks of its chat template."""

from random import Random

import pytest

from gateway.api.openai.chat_params import ChatParams
from tests.chat.families import TOOLS
from tests.chat.quirks import QUIRKS, chat_with, check_is_whole, conversation
from tests.support.properties import FACTOR, SEED

MIXES = [tuple(Random(SEED + n).sample(QUIRKS, 2 + n % 5)) for n in range(25 * FACTOR)]


@pytest.mark.property
@pytest.mark.parametrize("quirks", [(), *zip(QUIRKS), *MIXES], ids=", ".join)
def test_every_part_is_shown_each_result_is_with_its_call_and_the_models_turn_is_open(quirks):
    random = Random(f"{SEED} {quirks}")
    for _ in range(40):
        made = conversation(random)
        body = ChatParams(messages=made.messages, tools=random.choice([[], TOOLS]))
        prompt = chat_with(*quirks).prompt(body.to_chat_request())
        check_is_whole(made, prompt)
        assert prompt.endswith("<assistant>")
        assert "<|im_end|>" not in prompt
        # Whatever follows the end of a turn starts another.
        starts = ("<system>", "<user>", "<result>", "<assistant>")
        assert all(turn.lstrip().startswith(starts) for turn in prompt.split("</turn>")[1:])
