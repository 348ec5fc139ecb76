import json

import jsonschema

from tests.guides.schemas import SCHEMAS


async def test_sampled_output_fits_its_schema_whenever_it_finishes(demo):
    requests = [{"grammar": {"type": "json", "value": s}, "seed": n} for n, s in enumerate(SCHEMAS)]
    body = {"inputs": "An example in JSON:\n", "temperature": 1, "max_tokens": 60}
    reply = await demo.post("/generate", json=body | {"requests": requests}, timeout=300)
    finished = 0
    for schema, result in zip(SCHEMAS, reply.json()["results"], strict=True):
        assert "error" not in result, schema
        if result["details"]["finish_reason"] == "eos_token":
            jsonschema.validate(json.loads(result["generated_text"]), schema)
            finished += 1
    assert len(SCHEMAS) == 30
    assert finished >= 24


async def test_a_limit_or_a_stop_inside_a_write_holds_exactly(demo):
    body = {"inputs": "Count:", "grammar": {"type": "choice", "value": [" one two three four"]}}
    requests = [{}, {"max_tokens": 2}, {"stop": " three"}, {"stop": "hre"}, {"logprobs": True}]
    results = (await demo.post("/generate", json=body | {"requests": requests})).json()["results"]
    assert [(r["generated_text"], r["details"]["finish_reason"]) for r in results[:4]] == [
        (" one two three four", "eos_token"),
        (" one two", "length"),
        (" one two", "stop_sequence"),
        (" one two t", "stop_sequence"),
    ]
    assert [token["logprob"] for token in results[4]["details"]["tokens"]] == [0, 0, 0, 0, None]
