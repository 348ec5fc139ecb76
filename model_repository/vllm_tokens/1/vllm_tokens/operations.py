"""The three things that a request can ask of the engine: to generate, to score and to embed."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_tokens.engine import Engine
from vllm_tokens.errors import Refusal
from vllm_tokens.outbox import Update
from vllm_tokens.prompts import prompt_for

Request = dict[str, Any]
Updates = AsyncGenerator[Update, None]

# The task that vLLM's model must support for each of the protocol's operations.
TASKS = {"generate": "generate", "score": "generate", "embed": "embed"}
FINISH_REASONS = ("stop", "length")
GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar", "json": "json_object"}
LOWEST_LOGPROB = -9999.0  # JSON cannot hold minus infinity.


async def run(engine: Engine, request_id: str, request: Request, inputs: dict[str, Any]) -> Updates:
    """The updates that answer a request. Closing this generator aborts the request in vLLM."""
    operation, prompt_ids = request["operation"], inputs.get("prompt_ids")
    if TASKS.get(operation) not in engine.tasks:
        raise Refusal("invalid_request", "The model lacks that operation.")
    if not prompt_ids:
        raise Refusal("invalid_request", "The prompt is empty.")
    _check_ids(engine, prompt_ids)
    prompt = await prompt_for(engine, prompt_ids, inputs.get("images"), request.get("cache_salt"))
    size = len(prompt["prompt_token_ids"])
    room = engine.llm.model_config.max_model_len - size
    # vLLM hangs on a min_tokens that does not fit.
    if room < (0 if operation == "embed" else max(request.get("min_tokens", 0), 1)):
        raise Refusal("prompt_too_long", f"The prompt has {size} tokens.")
    if (adapter := request.get("adapter")) and adapter not in engine.adapters:
        raise Refusal("unknown_adapter", f"multi_lora.json does not list {adapter}.")
    has_priorities = engine.llm.vllm_config.scheduler_config.policy == "priority"
    common = {
        "request_id": request_id,
        "lora_request": engine.adapters.get(adapter or ""),
        "priority": -request.get("priority", 0) if has_priorities else 0,  # vLLM runs lowest first.
        "trace_headers": inputs["parameters"] or None,
    }
    if operation == "embed":
        pooling = PoolingParams(task="embed", dimensions=request.get("dimensions"))
        [*_, output] = [each async for each in engine.llm.encode(prompt, pooling, **common)]
        # JSON cannot hold NaN, so it would spoil the response for every request that shares it.
        if not output.outputs.data.isfinite().all():
            raise RuntimeError("The embedding is not finite. Try a dtype with a wider range.")
        yield {"embedding": output.outputs.data.tolist(), "finish": "done"}
    elif operation == "score":
        top = request["top_logprobs"]
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, prompt_logprobs=top)
        [output] = [each async for each in engine.llm.generate(prompt, params, **common)]
        scores = map(_score, prompt_ids[1:], output.prompt_logprobs[1:], [top] * size)
        yield {"scores": list(scores), "finish": "done"}
    else:
        outputs = engine.llm.generate(prompt, _sampling_params(engine, request, room), **common)
        async with aclosing(outputs):
            stops, first = _StopSequences(request.get("stop_sequences", [])), True
            async for output in outputs:
                update = _update(output.outputs[0], stops, request.get("top_logprobs"))
                if first:
                    update |= {"prompt_tokens": size, "cached_tokens": output.num_cached_tokens}
                first = False
                yield update
                if "finish" in update:
                    return


class _StopSequences:
    """Finds sequences of ids in the output, since vLLM can stop only on a single id."""

    def __init__(self, sequences: list[list[int]]) -> None:
        self._sequences, self._last_ids = sequences, {sequence[-1] for sequence in sequences}
        self._output: list[int] = []

    def find_end(self, new_ids: list[int]) -> int | None:
        """How many of these new ids it takes to complete a stop sequence, if they do."""
        for count, token_id in enumerate(new_ids, 1):
            self._output.append(token_id)
            if token_id in self._last_ids and any(
                self._output[-len(sequence) :] == sequence for sequence in self._sequences
            ):
                return count
        return None


def _update(output: Any, stops: _StopSequences, top: int | None) -> Update:
    ids = output.token_ids[: (stop_end := stops.find_end(output.token_ids))]
    update: Update = {"ids": ids}
    if top is not None:
        update["scores"] = list(map(_score, ids, output.logprobs or (), [top] * len(ids)))
    if reason := "stop" if stop_end else output.finish_reason:
        if reason not in FINISH_REASONS:
            raise RuntimeError(f"vLLM ended the generation with {reason!r}.")
        update["finish"] = reason
    return update


def _score(token_id: int, candidates: dict[int, Any], top: int) -> list[Any]:
    """A token's log probability and rank, and the `top` likeliest tokens in its place."""
    logprobs = {i: _finite(candidate.logprob) for i, candidate in candidates.items()}
    likeliest = sorted(logprobs.items(), key=lambda pair: -pair[1])[:top]
    return [logprobs[token_id], candidates[token_id].rank, likeliest]


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else LOWEST_LOGPROB


def _sampling_params(engine: Engine, request: Request, room: int) -> Any:
    biases = {int(token_id): bias for token_id, bias in request.get("logit_bias", {}).items()}
    end_ids, allowed_ids = request.get("end_ids", []), request.get("allowed_token_ids")
    _check_ids(engine, [*end_ids, *biases, *(allowed_ids or ())])
    guide = None
    if grammar := request.get("grammar"):
        guide = StructuredOutputsParams(**{GUIDE_FIELDS[grammar["kind"]]: grammar["text"] or True})
    return SamplingParams(
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        max_tokens=min(request["max_tokens"], room),
        min_tokens=request.get("min_tokens", 0),
        # Only the request's own end ids end it. A guide, though, finishes with vLLM's EOS.
        ignore_eos=guide is None,
        stop_token_ids=end_ids,
        logprobs=request.get("top_logprobs"),
        logit_bias=biases or None,
        allowed_token_ids=allowed_ids,
        bad_words=request.get("bad_words"),
        structured_outputs=guide,
        **request["sampling"],
    )


def _check_ids(engine: Engine, ids: list[int]) -> None:
    """Refuse an id outside the vocabulary, which in some places would kill the engine."""
    if ids and not 0 <= min(ids) <= max(ids) < engine.llm.model_config.get_vocab_size():
        raise Refusal("invalid_request", "The request has a token id that the model lacks.")
