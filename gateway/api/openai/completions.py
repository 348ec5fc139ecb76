"""The request body and the reply of `/v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from gateway.api.common.params import fields
from gateway.api.common.responder import Result
from gateway.api.openai import shapes
from gateway.api.openai.params import OpenAiParams
from gateway.api.openai.responder import MIN_LOGPROB, ChoiceRenderer, OpenAiResponder
from gateway.chat.reply.parts import Text
from gateway.errors import InvalidRequest
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import GenerateRequest, TokenScore, TopLogprobs
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID
from gateway.tokenizer.offsets import character_spans


class CompletionParams(OpenAiParams):
    """One or more prompts to continue, and how to generate their completions."""

    default_max_tokens = 16
    top_logprobs_name = "logprobs above 1"
    prompt_logprobs_name = "Scoring the prompt (prompt_logprobs, or echo with logprobs)"

    prompt: fields.Prompts = Field(
        description="Text, a list of token ids, or a list of several such prompts."
    )
    echo: bool = Field(
        False,
        description="Start the returned text with the prompt. With logprobs, score the prompt too.",
    )
    logprobs: Annotated[int, Field(ge=0, le=fields.MAX_TOP_LOGPROBS)] | bool = Field(
        False,
        description="Return each generated token's log probability, and this many of the likeliest "
        "tokens at its position if the backend can.",
    )

    @property
    def scores_echo(self) -> bool:
        return self.echo and self.logprobs is not False

    @property
    def prompt_alternatives(self) -> int | None:
        """How many top logprobs each prompt token gets, or None if the prompt is not scored."""
        if self.scores_echo:
            return max(int(self.logprobs), self.prompt_logprobs or 0)
        return self.prompt_logprobs

    def requests(self, model: Model, *, only_scores: bool) -> list[GenerateRequest]:
        grammar, logprobs = self.grammar(), self.logprobs is not False
        top = self._top_logprobs(model) if self.logprobs and not only_scores else 0
        return [
            self.request_for(model, prompt, grammar=grammar, logprobs=logprobs, top_logprobs=top)
            for prompt in self.prompt
        ]

    def _top_logprobs(self, model: Model) -> int:
        """How many top logprobs to ask the backend for.

        `logprobs: 1` becomes 0 if the backend cannot give them, because clients send that value
        just to get the generated tokens' own log probabilities.
        """
        most = model.max_scored_tokens
        fits = most is None or (self.max_new_tokens or 0) <= most
        can = "top_logprobs" in model.abilities and fits
        return int(self.logprobs) if can or self.logprobs > 1 else 0


class CompletionResponder(OpenAiResponder):
    """Answers `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        # max_tokens 0 is how clients ask for the prompt's log probabilities and no output.
        logprobs = body.get("logprobs")
        wants_echo_scores = body.get("echo") and logprobs is not None and logprobs is not False
        is_scored = wants_echo_scores or body.get("prompt_logprobs") is not None
        only_scores = bool(is_scored and body.get("max_tokens") == 0)
        if only_scores:
            body = body | {"max_tokens": 1}
        model, params = CompletionParams.read(models, body)
        if body.get("tools"):
            raise InvalidRequest("This route does not take tools. Use /v1/chat/completions.")
        if body.get("top_logprobs"):
            raise InvalidRequest(
                "This route does not take top_logprobs. Give the number in logprobs."
            )
        if len(params.prompt) * params.n > fields.MAX_GENERATIONS:
            raise InvalidRequest(
                f"The number of prompts multiplied by n must be at most {fields.MAX_GENERATIONS}."
            )
        requests = params.requests(model, only_scores=only_scores)
        echoes = [
            model.echo_of(prompt, request) if params.echo else ""
            for prompt, request in zip(params.prompt, requests, strict=True)
        ]
        fields.check_echo_size("echo", params.n * sum(map(len, echoes)))
        if params.return_token_ids:
            tokens = params.n * sum(len(request.prompt_ids) for request in requests)
            fields.check_echo_size("return_token_ids", tokens, "tokens")
        choices, top = [], params.prompt_alternatives
        for index, request in enumerate(params.for_each_choice(requests, top)):
            generation = params.generation_for(
                model, request, prompt_logprobs=top, only_scores=only_scores
            )
            echo = echoes[index // params.n]
            choices.append(TextRenderer(index, generation, request, params, echo))
        super().__init__(model, params, choices)


class Entry(NamedTuple):
    """One token in a completion's `logprobs`. `offset` counts characters of the text."""

    text: str
    logprob: float | None
    offset: int
    top: dict[str, float] | None


class TextRenderer(ChoiceRenderer):
    """One completion, rendered as a stream of chunks or as a whole."""

    def __init__(
        self,
        index: int,
        generation: Generation,
        request: GenerateRequest,
        params: CompletionParams,
        echo: str,
    ) -> None:
        super().__init__(index, generation, request, params)
        self._prompt_scores: Sequence[TokenScore] = ()
        self._params, self._echo = params, echo
        # Only a choice's first chunk has the prompt's text, logprobs and ids.
        self._is_first = True
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def lone_text(self, update: Update) -> Text | None:
        if self._is_first or update.ending or self._lists_tokens:
            return None
        return Text(token.text) if (token := update.token) and token.text else None

    def chunks(self, update: Update) -> list[shapes.TextChoice]:
        self._prompt_scores = update.prompt_scores or self._prompt_scores
        token, finish = update.token, update.ending if isinstance(update.ending, Finish) else None
        if token and (token.text or finish or self._lists_tokens):
            return [self._choice(token.text, [token], finish)]
        return [self._choice("", [], finish)] if finish else []

    def whole(self, result: Result) -> shapes.TextChoice:
        self._prompt_scores = result.prompt_scores
        choice = self._choice(result.finish.text, result.tokens, result.finish)
        if (top := self._params.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self.prompt_logprobs(result.prompt_scores, top)
        return choice

    def _choice(self, text: str, tokens: list[Token], finish: Finish | None) -> shapes.TextChoice:
        reason, stop = self.reasons(finish) if finish else (None, None)
        choice: shapes.TextChoice = {
            "index": self.index,
            "text": self._echo + text if self._is_first else text,
            "logprobs": self._logprobs(tokens, finish) if self.request.logprobs else None,
            "finish_reason": reason,
            "stop_reason": stop,
        }
        if self.request.returns_ids:
            choice["token_ids"] = [token.id for token in tokens if token.id != NO_ID]
            if self._is_first:
                choice["prompt_token_ids"] = list(self.request.prompt_ids)
        self._is_first = False
        return choice

    def _logprobs(self, tokens: list[Token], finish: Finish | None) -> shapes.TextLogprobs:
        entries = self._prompt_entries() if self._is_first and self._params.scores_echo else []
        has_eos = finish and finish.reason == "eos_token"
        for token in tokens[:-1] if has_eos else tokens:
            if token.logprob is not None:
                likeliest = token.top_logprobs
                entries.append(self._entry(token.id, token.logprob, self._offset, likeliest))
                # In text_offset, a token that starts inside a character gets that character's
                # offset.
                self._offset += len(self._characters.decode(self.model.tokenizer.piece(token.id)))
        if has_eos and self._params.scores_echo:
            # With echo, `logprobs` lists the EOS token too. Evaluation harnesses drop the last
            # entry as the generated token, so there must be one.
            eos = self.token_name(tokens[-1].id)
            entries.append(Entry(eos, tokens[-1].logprob, self._offset, None))
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "text_offset": [entry.offset for entry in entries],
            "top_logprobs": [entry.top for entry in entries],
        }

    def _prompt_entries(self) -> list[Entry]:
        pieces = list(map(self.model.tokenizer.piece, self.request.prompt_ids))
        starts = [start for start, _ in character_spans(self._echo, pieces)]
        entries = [Entry(self.token_name(self.request.prompt_ids[0]), None, starts[0], None)]
        for score, start in zip(self._prompt_scores, starts[1:], strict=True):
            likeliest = score.top_logprobs[: self._params.logprobs]
            entries.append(self._entry(score.id, score.logprob, start, likeliest))
        self._offset = len(self._echo)
        return entries

    def _entry(self, token_id: int, logprob: float, offset: int, likeliest: TopLogprobs) -> Entry:
        # As in OpenAI's API, `top_logprobs` always has the actual token, however unlikely it is.
        listed = [*likeliest, (token_id, logprob)]
        top = {self.token_name(i): max(its_logprob, MIN_LOGPROB) for i, its_logprob in listed}
        return Entry(self.token_name(token_id), max(logprob, MIN_LOGPROB), offset, top)
