"""A real Triton whose models play scripts, each with the real tensors of a release."""

import asyncio
import json
import shutil
import time
import zlib
from itertools import count
from pathlib import Path

from tests.support.tokenizers import ids, tokenizer

HERE = Path(__file__).parent
RELEASES = json.loads((HERE / "tensors.json").read_text())
ENGINE_RELEASES = [name for name, r in RELEASES.items() if r["inputs"][0]["name"] == "input_ids"]


def data_type(tensor):
    if tensor["dtype"].startswith("$"):  # Filled in at deployment.
        return "TYPE_FP32" if "logits" in tensor["dtype"] else "TYPE_FP16"
    return "TYPE_" + tensor["dtype"].replace("BYTES", "STRING")


async def eventually(condition, seconds=60):
    """The first true value of `condition`. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, "waited in vain"
        await asyncio.sleep(0.01)


class Script:
    def __init__(self, folder, prompt):
        self.prompt = prompt
        self.file = folder / str(zlib.crc32(str(prompt).encode()))

    def journal(self):
        file = self.file.with_suffix(".journal")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def open_gate(self):
        self.file.with_suffix(".gate").touch()

    def close_gate(self):
        self.file.with_suffix(".gate").unlink(missing_ok=True)

    async def received(self):
        begun = await eventually(lambda: [e for e in self.journal() if "ended" not in e])
        return begun[-1]["inputs"]

    async def ended(self):
        """How its generation ended: finished, failed, stopped (by request) or cancelled (RPC)."""

        def endings():
            # An earlier test's generation of the same prompt may end after this script was filed.
            begun = {entry["id"] for entry in self.journal() if "ended" not in entry}
            return [e["ended"] for e in self.journal() if "ended" in e and e["id"] in begun]

        [*_, last] = await eventually(endings)
        return last


class Repository:
    def __init__(self, folder):
        self.models, self.scripts = folder / "models", folder / "scripts"
        self.scripts.mkdir()
        self._numbers = count(1000)

    def add(self, name, release="1.x", decoupled=True, without=(), also=(), **parameters):
        """`without` names tensors to leave out, and `also` further optional inputs."""
        extra = {"dtype": "BYTES", "dims": [1], "reshape": None, "optional": True}
        signature = dict(RELEASES[release])
        signature["inputs"] = [*signature["inputs"], *(extra | {"name": n} for n in also)]
        signature["inputs"] = [
            tensor | {"dtype": "UINT64"} if tensor["name"] == "lora_id" else tensor
            for tensor in signature["inputs"]
        ]
        lines = [
            'backend: "python"',
            f"max_batch_size: {64 if signature['batch_dimension'] else 0}",
            f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}",
            "instance_group [ { kind: KIND_CPU } ]",
        ]
        for key, value in (parameters | {"scripts": self.scripts}).items():
            lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
        for side in ("input", "output"):
            for tensor in (t for t in signature[f"{side}s"] if t["name"] not in without):
                fields = f'name: "{tensor["name"]}" data_type: {data_type(tensor)}'
                fields += f" dims: {tensor['dims']}"
                fields += " reshape { shape: [] }" * (tensor["reshape"] == [])
                fields += " optional: true" * tensor["optional"]
                lines.append(f"{side} [ {{ {fields} }} ]")
        (self.models / name / "1").mkdir(parents=True, exist_ok=True)
        (self.models / name / "config.pbtxt").write_text("\n".join(lines))
        shutil.copy(HERE / "scripted_model.py", self.models / name / "1" / "model.py")

    def add_ensemble(self, name, step):
        """A real ensemble, with one step."""
        inputs = {
            "text_input": "STRING",
            "max_tokens": "INT32",
            "stream": "BOOL",
            "stop_words": "STRING",
            "exclude_input_in_output": "BOOL",
        }
        inputs |= {
            "top_p": "FP32",
            "top_k": "INT32",
            "temperature": "FP32",
            "random_seed": "UINT64",
        }
        lines = ['platform: "ensemble"', "max_batch_size: 64"]
        for position, (tensor, kind) in enumerate(inputs.items()):
            dims = -1 if tensor == "stop_words" else 1
            optional = " optional: true" * (position > 1)
            lines.append(
                f'input {{ name: "{tensor}" data_type: TYPE_{kind} dims: {dims}{optional} }}'
            )
        lines.append('output { name: "text_output" data_type: TYPE_STRING dims: -1 }')
        maps = [f'input_map {{ key: "{tensor}" value: "{tensor}" }}' for tensor in inputs]
        maps.append('output_map { key: "text_output" value: "text_output" }')
        lines.append(f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1')
        (self.models / name / "1").mkdir(parents=True)
        (self.models / name / "config.pbtxt").write_text("\n".join([*lines, *maps, "} }"]))

    def script(self, tokens, prompt=None, **behaviour):
        """Files a script (see scripted_model.py) under a prompt, by default one of its own."""
        tokens = ids(tokens) if isinstance(tokens, str) else tokens
        content = {
            "tokens": tokens,
            "pieces": [tokenizer().piece(i).hex() for i in tokens],
            "special_ids": sorted(tokenizer().special_ids),
        } | behaviour
        if not isinstance(prompt, str):
            return self._file(prompt or [next(self._numbers), 999], content)
        script = self._file(ids(prompt), content)
        # A text dialect finds the same script by the prompt's text.
        for suffix in (".script", ".journal", ".gate"):
            by_text = Script(self.scripts, prompt).file.with_suffix(suffix)
            # In one step, because an earlier test's generation may still write to its journal.
            (link := by_text.with_suffix(".link")).symlink_to(script.file.with_suffix(suffix))
            link.replace(by_text)
        return script

    def break_replica(self, triton, error):
        """Make every request to one Triton fail. Returns the function that mends it."""
        file = self.scripts / f"broken-{triton.process.pid}"
        file.write_text(error)
        return file.unlink

    def _file(self, prompt, content):
        script = Script(self.scripts, prompt)
        script.file.with_suffix(".journal").unlink(missing_ok=True)
        script.close_gate()
        script.file.with_suffix(".script").write_text(json.dumps(content))
        return script
