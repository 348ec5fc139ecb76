"""The checks of `triton-gateway check`. Each is reported under the name of its function."""

import re
import secrets
from dataclasses import replace
from time import monotonic
from typing import Literal, NamedTuple

from gateway.check.client import ReplicaClient
from gateway.request import Grammar, Rules, Sampling
from gateway.triton.dialects.tokens import Tokens
from gateway.triton.tokenizer_check import vocabulary_sizes

COUNTING = "1, 2, 3, 4, 5, 6,"
STORY = "Here is a strange story. Once"
GUIDE = "(heads|tails) [0-9]{3}"
SHORT = Rules(max_new_tokens=16)
LONG_OUTPUT_TOKENS = 400
CACHED_PROMPT_TOKENS = 1200
# A generation that ends sooner than this may have finished before the stop request arrived.
ROUND_TRIP_S = 0.25


class Outcome(NamedTuple):
    """The result of one check: what was observed, and how to fix it if it failed."""

    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None


async def streaming(client: ReplicaClient) -> Outcome:
    if problem := client.dialect.streaming_problem:
        return Outcome("warn" if problem.is_by_design else "fail", problem.cause, problem.fix)
    if (await client.run(COUNTING, SHORT)).responses < 2:
        fix = "Use in-flight batching, not V1."
        return Outcome("fail", "the whole output came in one response", fix)
    return Outcome("pass", "tokens arrive as they are generated")


async def tokenizer(client: ReplicaClient) -> Outcome:
    output = await client.run(COUNTING, SHORT)
    fix = "Give --tokenizer the model that the engine was built from."
    vocab = client.dialect.tokenizer
    size, highest = vocab.vocab_size, max(output.ids, default=0)
    if highest >= size:
        detail = f"the model generated id {highest}, but the tokenizer has only {size}"
        return Outcome("warn" if highest < vocabulary_sizes(vocab).stop else "fail", detail, fix)
    if not re.match(r"\s*7,\s*8", output.text):
        return Outcome("warn", f"{COUNTING!r} was continued with {output.text[:40]!r}", fix)
    if not output.ids:
        return Outcome("skip", "the model tokenizes for itself, so a mismatch would not show")
    return Outcome("pass", "token ids are in range, and the model continues a counting prompt")


async def limit(client: ReplicaClient) -> Outcome:
    output = await client.run(COUNTING, Rules(max_new_tokens=5))
    encoded_again = client.dialect.tokenizer.encode(output.text)
    tokens = output.counted or max(len(output.pieces), len(encoded_again))
    if tokens > 5:
        fix = "Check that the model passes the token limit to its engine."
        return Outcome("fail", f"asked for 5 tokens, and got {tokens} or more", fix)
    if not tokens:
        return Outcome("skip", "the model generated nothing")
    return Outcome("pass", f"asked for 5 tokens, and got {tokens}")


async def stop(client: ReplicaClient) -> Outcome:
    if not client.dialect.takes_stops:
        return Outcome(
            "skip", "this backend takes no stop words, so only the gateway enforces them"
        )
    free, vocab = await client.run(COUNTING, SHORT), client.dialect.tokenizer
    ids = free.ids or vocab.encode(free.text)
    # As the test's stop, choose a single alphanumeric token of the output. A one-token stop cannot
    # begin in the prompt, and every backend decodes it the same way.
    usable = [n for n in range(1, len(ids) - 2) if vocab.piece(ids[n]).strip().isalnum()]
    if not usable:
        return Outcome("skip", f"the model's output {free.text!r} has nothing to stop on")
    word = vocab.piece(chosen := ids[usable[0]]).decode()
    if free.ids:
        stopped = await client.run(COUNTING, replace(SHORT, stop_token_sequences=((chosen,),)))
        obeyed = stopped.ids == ids[: ids.index(chosen) + 1]
    else:
        stopped = await client.run(COUNTING, replace(SHORT, stop=(word,)))
        obeyed = word in stopped.text and not stopped.text.partition(word)[2].strip()
    if not obeyed:
        fix = "Check that the model passes stop words to its engine, and keeps them in its output."
        return Outcome("fail", f"told to stop at {word!r}, it gave {stopped.text!r}", fix)
    return Outcome("pass", f"it ended on {word!r}, taken from its own output")


async def cancel(client: ReplicaClient) -> Outcome:
    if not client.dialect.can_stop:
        return Outcome(
            "skip", "the model has no stop input, and cancelling an RPC could harm Triton"
        )
    if not client.dialect.streams:
        return Outcome("skip", "the model does not stream, so an early end cannot be observed")
    endless = "ignore_eos" in client.dialect.abilities
    rules = Rules(max_new_tokens=LONG_OUTPUT_TOKENS, ignore_eos=endless)
    output = await client.run(COUNTING, rules, most_responses=1)
    rpc, told = output.rpc, monotonic()
    await rpc.task
    seconds = monotonic() - told
    # After a stop request, responses are counted but not parsed, so estimate their tokens from the
    # earlier responses.
    went_on = rpc.unwanted_responses * max(len(output.ids) // max(output.responses, 1), 1)
    reached_limit = len(output.ids) + output.responses + went_on >= LONG_OUTPUT_TOKENS
    if output.has_ended or (reached_limit and seconds < ROUND_TRIP_S):
        return Outcome("skip", "the generation finished before a stop request could reach it")
    if rpc.was_cancelled or reached_limit or (seconds > 1 and went_on > 16):
        fix = "Run one instance of the model, so that a stop request reaches the right instance."
        return Outcome("fail", f"it was still generating {seconds:.1f} s after a stop request", fix)
    return Outcome("pass", f"it ended {seconds * 1000:.0f} ms after a stop request")


async def seed(client: ReplicaClient) -> Outcome:
    if "sampling" not in client.dialect.abilities:
        return Outcome("skip", "this model does not support sampling")
    rules, sampling = Rules(max_new_tokens=12), Sampling(seed=7)
    first, again = [await client.run(STORY, rules, sampling=sampling) for _ in range(2)]
    if first.text != again.text:
        fix = (
            "Upgrade the backend, or do not rely on seeds. Other traffic can also affect sampling."
        )
        return Outcome("fail", f"the same seed gave {first.text!r}, and then {again.text!r}", fix)
    return Outcome("pass", "the same seed gave the same text twice")


async def guide(client: ReplicaClient) -> Outcome:
    if "grammar" not in client.dialect.abilities:
        return Outcome("skip", "this model does not support guided decoding")
    output = await client.run(STORY, Rules(max_new_tokens=24), grammar=Grammar("regex", GUIDE))
    if not re.fullmatch(GUIDE, output.text):
        fix = "Check guided_decoding_backend, and that its tokenizer info is this model's."
        return Outcome("fail", f"{output.text!r} does not match {GUIDE}", fix)
    return Outcome("pass", f"{output.text!r} matches {GUIDE}")


async def cache(client: ReplicaClient) -> Outcome:
    if not isinstance(dialect := client.dialect, Tokens):
        return Outcome("skip", "this backend has one prefix cache for all keys")
    if not dialect.description.caches_prefixes:
        return Outcome("skip", "the engine's prefix cache is off")
    # The prompt must fill a block of the cache, and blocks have up to several hundred tokens.
    words = min(CACHED_PROMPT_TOKENS, dialect.description.context_size // 2)
    rules, salt, other = Rules(max_new_tokens=1), secrets.token_hex(), secrets.token_hex()
    _, again, apart = [
        (await client.run(" a" * words, rules, cache_salt=each)).cached_tokens
        for each in (salt, salt, other)
    ]
    if apart:
        fix = "Turn the engine's prefix cache off, or upgrade the engine."
        return Outcome("fail", f"another salt found {apart} tokens in the cache", fix)
    if not again:
        return Outcome("warn", "the same prompt and salt found nothing in the cache")
    return Outcome("pass", f"the same salt found {again} tokens in the cache, and another found 0")


CHECKS = [streaming, tokenizer, limit, stop, cancel, seed, guide, cache]
