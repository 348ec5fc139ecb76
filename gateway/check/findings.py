"""One function for each thing that the gateway assumes. Each says what it saw, and the fix."""

import re
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal, NamedTuple

from gateway.check.client import ReplicaClient
from gateway.request import Grammar, Rules, Sampling

COUNTING = "1, 2, 3, 4, 5, 6,"
STORY = "Here is a strange story. Once"
GUIDE = "(heads|tails) [0-9]{3}"
LONG = 400
# A backend that is faster than this may have finished before it could hear a stop request.
ROUND_TRIP_S = 0.25


class Outcome(NamedTuple):
    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None


async def streaming(trial: ReplicaClient) -> Outcome:
    if not trial.dialect.streams:
        return Outcome("fail", "the model is not decoupled", "Set decoupled to true in its config.")
    if (await trial.run(COUNTING, Rules(max_new_tokens=16))).responses < 2:
        return Outcome(
            "fail", "the whole output came in one response", "Use in-flight batching, not V1."
        )
    return Outcome("pass", "tokens come as they are made")


async def tokenizer(trial: ReplicaClient) -> Outcome:
    output = await trial.run(COUNTING, Rules(max_new_tokens=16))
    fix = "Give --tokenizer the model that the engine was built from."
    size = trial.dialect.tokenizer.vocab_size
    if max(output.ids, default=0) >= size:
        return Outcome(
            "warn", f"the model gave id {max(output.ids)}, in a vocabulary of {size}", fix
        )
    if not re.match(r"\s*7,\s*8", output.text):
        return Outcome("warn", f"{COUNTING!r} went on with {output.text[:40]!r}", fix)
    if not output.ids:
        return Outcome("skip", "the model tokenizes for itself, so a mismatch would not show")
    return Outcome("pass", "its ids are in range, and a counting prompt goes on counting")


async def limit(trial: ReplicaClient) -> Outcome:
    output = await trial.run(COUNTING, Rules(max_new_tokens=5))
    tokens = output.counted or max(
        len(output.pieces), len(trial.dialect.tokenizer.encode(output.text))
    )
    if tokens > 5:
        fix = "Check that the model passes its limit on. The gateway cuts the rest."
        return Outcome("fail", f"asked for 5 tokens, and got {tokens} or more", fix)
    if not tokens:
        return Outcome("skip", "the model generated nothing")
    return Outcome("pass", f"asked for 5 tokens, and got {tokens}")


async def stop(trial: ReplicaClient) -> Outcome:
    if not trial.dialect.takes_stops:
        return Outcome("skip", "this model cannot be told stops; the gateway alone enforces them")
    free, vocab = await trial.run(COUNTING, Rules(max_new_tokens=16)), trial.dialect.tokenizer
    ids = free.ids or vocab.encode(free.text)
    # A lone token cannot start in the prompt, and one of letters or digits survives any decoding.
    usable = [n for n in range(1, len(ids) - 2) if vocab.piece(ids[n]).strip().isalnum()]
    if not usable:
        return Outcome("skip", f"the model's output {free.text!r} has nothing to stop on")
    word = vocab.piece(chosen := ids[usable[0]]).decode()
    if free.ids:
        stopped = await trial.run(
            COUNTING, Rules(max_new_tokens=16, stop_token_sequences=((chosen,),))
        )
        obeyed = stopped.ids == ids[: ids.index(chosen) + 1]
    else:
        stopped = await trial.run(COUNTING, Rules(max_new_tokens=16, stop=(word,)))
        obeyed = word in stopped.text and not stopped.text.partition(word)[2].strip()
    if not obeyed:
        fix = "Check that the model passes its stop words on, and keeps them in its output."
        return Outcome("fail", f"told to stop at {word!r}, it gave {stopped.text!r}", fix)
    return Outcome("pass", f"it ended on {word!r}, taken from its own output")


async def cancel(trial: ReplicaClient) -> Outcome:
    if "stop" not in trial.dialect.signature.inputs:
        return Outcome("skip", "it has no stop input, and cancelling an RPC could harm Triton")
    if not trial.dialect.streams:
        return Outcome("skip", "a model that does not stream cannot be seen to end early")
    endless = "ignore_eos" in trial.dialect.abilities
    output, rpc = trial.start(COUNTING, Rules(max_new_tokens=LONG, ignore_eos=endless))
    await trial.wait(output, output.begun, rpc)
    was_over, told = output.over.is_set(), monotonic()
    await rpc.task
    seconds = monotonic() - told
    # What comes after a stop request is not read, so its tokens are reckoned from the first ones.
    went_on = rpc.unwanted_responses * max(len(output.ids) // max(output.responses, 1), 1)
    reached_limit = len(output.ids) + output.responses + went_on >= LONG
    if was_over or (reached_limit and seconds < ROUND_TRIP_S):
        return Outcome("skip", "the generation was over before it could be told to end")
    if rpc.was_cancelled or reached_limit or (seconds > 1 and went_on > 16):
        fix = (
            "Run one instance of the model, so that a stop request reaches the one that is running."
        )
        return Outcome("fail", f"it was still generating {seconds:.1f} s after a stop request", fix)
    return Outcome("pass", f"it ended {seconds * 1000:.0f} ms after a stop request")


async def seed(trial: ReplicaClient) -> Outcome:
    if "sampling" not in trial.dialect.abilities:
        return Outcome("skip", "this model takes no sampling")
    rules, sampling = Rules(max_new_tokens=12), Sampling(seed=7)
    first, again = [await trial.run(STORY, rules, sampling=sampling) for _ in range(2)]
    if first.text != again.text:
        fix = "Upgrade the backend, or do not rely on seeds. Other traffic can also change a draw."
        return Outcome("fail", f"one seed gave {first.text!r}, and then {again.text!r}", fix)
    return Outcome("pass", "one seed gave one text twice")


async def guide(trial: ReplicaClient) -> Outcome:
    if "grammar" not in trial.dialect.abilities:
        return Outcome("skip", "this model offers no guides")
    output = await trial.run(STORY, Rules(max_new_tokens=24), grammar=Grammar("regex", GUIDE))
    if not re.fullmatch(GUIDE, output.text):
        fix = "Check guided_decoding_backend, and that its tokenizer info is this model's."
        return Outcome("fail", f"{output.text!r} does not match {GUIDE}", fix)
    return Outcome("pass", f"{output.text!r} matches {GUIDE}")


FINDINGS: list[Callable[[ReplicaClient], Awaitable[Outcome]]] = [
    streaming,
    tokenizer,
    limit,
    stop,
    cancel,
    seed,
    guide,
]
