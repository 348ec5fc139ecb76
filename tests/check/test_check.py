import json
import re

import pytest

from gateway.check.findings import COUNTING, STORY
from gateway.check.report import report
from gateway.config.settings import CheckSettings
from tests.support.gateway import command
from tests.support.tokenizers import HUB, folder, ids

pytestmark = pytest.mark.slow

ONWARDS = "".join(f" {n}," for n in range(7, 200))
WRAPPER = {"streaming": "warn", "tokenizer": "skip", "cancel": "skip", "guide": "skip"}
DEAF = {"honours_stop_request": False, "gate_at": None}
GOOD_STORY = {"tokens": " upon a time", "guided_tokens": ids("heads 123")}


async def test_check_passes_on_the_cpu_triton(demo):
    address = re.search(r"Triton: +(\S+)", demo.output)[1]
    with command(
        "check", "--triton", address, "--model", "cpu_llm", "--tokenizer", HUB["smollm2"]
    ) as check:
        assert await check.status() == 0, check.output()
        assert [line.split()[0] for line in check.output().splitlines()] == ["PASS"] * 9 + ["SKIP"]


async def test_an_unreachable_triton_exits_1_with_the_fix():
    with command("check", "--triton", "127.0.0.1:1", "--tokenizer", folder("smollm2")) as check:
        assert await check.status() == 1
        [line] = check.output().splitlines()
    assert re.match("FAIL +ready .* gRPC port", line)


@pytest.mark.parametrize(
    ("model", "counting", "story", "expected"),
    [
        ("tensorrt_llm", {}, {}, {}),
        ("absent", {}, {}, {"ready": "fail"}),
        ("unknown", {}, {}, {"ready": "fail"}),
        ("burst", {}, {}, {"streaming": "fail", "cancel": "skip"}),
        ("tensorrt_llm", {"tokens": " x, y, z, w," * 60}, {}, {"tokenizer": "warn"}),
        (
            "tensorrt_llm",
            {"tokens": [*ids(" 7, 8,"), 60_000, *ids(ONWARDS)]},
            {},
            {"tokenizer": "fail"},
        ),
        ("tensorrt_llm", {"honours_limit": False}, {}, {"limit": "fail"}),
        ("tensorrt_llm", {"honours_stops": False}, {}, {"stop": "fail"}),
        ("tensorrt_llm", DEAF | {"step_s": 0.004}, {}, {"cancel": "fail"}),
        (
            "tensorrt_llm",
            DEAF | {"burst": 8, "step_s": 0.02},
            {},
            {"cancel": "fail"},
        ),
        ("tensorrt_llm", {"burst": 16}, {}, {"streaming": "fail"}),
        ("tensorrt_llm", {}, {"other_tokens": ids(" more")}, {"seed": "fail"}),
        ("tensorrt_llm", {}, {"guided_tokens": ids(" upon")}, {"guide": "fail"}),
        ("tensorrt_llm", {}, {"then": "fail"}, {"seed": "fail", "guide": "fail"}),
        ("v0.9.0", {}, {}, {"guide": "skip"}),
        ("llmapi", {}, {}, {"tokenizer": "skip", "stop": "skip", "guide": "skip"}),
        (
            "llmapi_unfixed",
            {"gate_at": None},
            {},
            {"streaming": "fail"} | dict.fromkeys(["tokenizer", "stop", "cancel", "guide"], "skip"),
        ),
        ("bls_unguided", {}, {}, WRAPPER),
        (
            "ensemble",
            {"honours_stops": False},
            {},
            WRAPPER | {"stop": "fail"},
        ),
        (
            "vllm",
            {"honours_limit": False},
            {"tokens": "heads 123"},
            {"tokenizer": "skip", "limit": "fail", "cancel": "skip"},
        ),
    ],
)
async def test_each_misbehaviour_shows_in_its_own_finding_alone(
    triton, script, capsys, model, counting, story, expected
):
    script(**{"tokens": ONWARDS, "gate_at": 30} | counting, prompt=COUNTING)
    script(**GOOD_STORY | story, prompt=STORY)
    settings = CheckSettings(
        triton=triton.address, model=model, tokenizer=str(folder("smollm2")), as_json=True
    )
    ok = await report(settings)
    printed = json.loads(capsys.readouterr().out)
    assert {
        f["name"]: f["status"] for f in printed["findings"] if f["status"] != "pass"
    } == expected | ({} if "ready" in expected else {"cache": "skip"})
    assert ok == printed["ok"] == ("fail" not in expected.values())
    assert all(finding["fix"] for finding in printed["findings"] if finding["status"] == "fail")
