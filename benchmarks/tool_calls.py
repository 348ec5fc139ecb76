"""The share of a real model's tool calls that are valid, with the gateway's repair and without.

Start `triton-gateway demo --hf-model NAME`, and give this its URL. Each request is sent once.
A reply that the gateway's metric shows to have been repaired would otherwise have been invalid.
"""

import argparse
import json
from collections import Counter

import httpx
import jsonschema


def fields(**schemas: dict) -> dict:
    return {"type": "object", "properties": schemas, "required": list(schemas)}


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 1}
DATE = {"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"}
LINE = fields(item=TEXT, quantity=COUNT)
# Each tool's schema, and requests that call for it. A model wrote them.
TASKS = {
    "get_weather": (
        fields(city=TEXT, unit={"type": "string", "enum": ["celsius", "fahrenheit"]}),
        ["How warm is it in Oslo?", "Weather in Denver, in F?", "Temperature in Lima in kelvin?"],
    ),
    "book_table": (
        fields(restaurant=TEXT, date=DATE, guests=COUNT),
        [
            "Book Luigi's for four on 3 May 2027.",
            "Get me and my sister a table at The Anchor on Christmas Eve 2027.",
            "Reserve Sakura for a dozen people tomorrow.",
        ],
    ),
    "place_order": (
        fields(lines={"type": "array", "items": LINE}, express={"type": "boolean"}),
        ["Order 3 pens and a stapler, quickly.", "Order two lamps.", "Order half a kilo of tea."],
    ),
    "write_file": (
        fields(path=TEXT, content=TEXT),
        [
            'Write hello.py, which prints "Hi" and then "Bye".',
            "Save a JSON file a.json that maps name to Ada.",
            r"Write the regex \d+\.\d+ to the file rule.txt.",
        ],
    ),
    "create_ticket": (
        fields(
            title={"type": "string", "maxLength": 30},
            priority={"type": "integer", "enum": [1, 2, 3]},
            owner=fields(name=TEXT, team={"type": "string", "enum": ["web", "data", "ops"]}),
        ),
        [
            "File an urgent ticket for Kim of ops: the nightly backup of the sales database fails.",
            "Ticket for Lee in the frontend team, low priority: a typo on the home page.",
            "Open a ticket that search is slow, and give it to Sam.",
        ],
    ),
}


def outcome(client: httpx.Client, name: str, request: str, seed: int) -> str:
    def repairs() -> list[str]:
        lines = client.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("gateway_repaired_calls_total")]

    schema, before = TASKS[name][0], repairs()
    body = {
        "messages": [{"role": "user", "content": request}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
        "temperature": 0.7,
        "seed": seed,
        "max_tokens": 400,
    }
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    if not calls:
        return "invalid" if f'"{name}"' in (message["content"] or "") else "no call"
    fits = jsonschema.Draft202012Validator(schema).is_valid
    if not all(call["name"] == name and fits(json.loads(call["arguments"])) for call in calls):
        return "invalid"
    return "valid" if repairs() == before else "repaired"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://localhost:8080")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    with httpx.Client(base_url=args.url, timeout=600) as client:
        counts = Counter(
            outcome(client, name, request, seed)
            for seed in range(args.seeds)
            for name, (_, requests) in TASKS.items()
            for request in requests
        )
    tries, valid = counts.total() - counts["no call"], counts["valid"]
    print(dict(counts))
    print(f"Valid without repair: {valid / tries:.0%}")
    print(f"Valid with repair: {(valid + counts['repaired']) / tries:.0%}")


if __name__ == "__main__":
    main()
