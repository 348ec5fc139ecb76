"""A logits processor with which real vLLM plays the token scripts of scripted_model.py.

A prompt that has no script is left to the model.
"""

import json
import os
import zlib
from pathlib import Path

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

EOS = 2


def play(prompt_ids, output_ids, logits):
    file = Path(os.environ["SCRIPTS"], f"{zlib.crc32(str(prompt_ids).encode())}.script")
    if file.exists():
        [wanted, *_] = [*json.loads(file.read_text())["tokens"][len(output_ids) :], EOS]
        logits[wanted] += 1000
    return logits


class PlayScripts(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return play
