import sys

import numpy as np
import pytest

from gateway.request import ReasoningTags
from gateway.stream import Finish, Next, Rules, StopOverrun, Stream, Token
from tests.support.tokenizers import ids, tokenizer


def stream_of(prompt="Go", name="smollm2", max_new_tokens=50, **rules):
    vocab = tokenizer(name)
    return Stream(vocab, vocab.encode(prompt), Rules(max_new_tokens=max_new_tokens, **rules))


def texts(step):
    return [token.text for token in step.tokens]


def test_a_partial_stop_is_held_and_released_when_violated():
    step = stream_of(stop=(" the end",)).feed(ids(" to the top"))
    assert texts(step) == [" to", "", " the top"]


def test_a_character_is_sent_only_whole():
    step = stream_of(name="mistral").feed(tokenizer("mistral").encode("🦜"))
    assert texts(step) == ["", "", "", "🦜"]


def test_a_stop_that_the_backend_was_told_waits_for_its_end():
    stream = stream_of(stop=(" two",))
    assert stream.feed(ids(" one two")).next is Next.WAIT
    step = stream.feed([], final=True)
    assert (step.next, step.ending) == (Next.DONE, Finish("stop_sequence", " one", 2, " two", 1))


def test_a_stop_that_the_backend_could_not_see_cancels_it():
    step = stream_of(stop=("wo",)).feed(ids(" one two three"))
    assert (step.next, step.ending) == (Next.CANCEL, Finish("stop_sequence", " one t", 2, "wo", 1))


def test_an_overrun_names_the_stop_and_the_stray_ids():
    error = stream_of(stop=(" two",)).feed(ids(" one two three")).ending
    assert isinstance(error, StopOverrun)
    assert (error.stop, error.stray_ids, error.finish.text) == (" two", ids(" three"), " one")


@pytest.mark.parametrize(
    ("last", "whole", "reason"),
    [
        ("", False, "eos_token"),
        (" a", False, "length"),
        (" a b", False, "eos_token"),
        (" a", True, "eos_token"),
    ],
)
def test_the_last_response_shows_why_the_backend_ended(last, whole, reason):
    finish = stream_of(stop=(" a b c",)).feed(ids(last), final=True, whole=whole).ending
    assert (finish.reason, finish.text) == (reason, last)


def test_a_failure_releases_the_held_text():
    stream = stream_of(stop=(" the end",))
    stream.feed(ids(" to the"))
    assert stream.abort() == [Token(-1, " the")]


@pytest.mark.parametrize(
    "end",
    [lambda s: s.feed([100]), lambda s: s.feed_text(b" one"), Stream.abort],
    ids=["feed", "feed_text", "abort"],
)
def test_a_stream_ends_only_once(end):
    stream = stream_of(max_new_tokens=1)
    end(stream)
    with pytest.raises(RuntimeError, match="ended"):
        stream.feed([100])
    with pytest.raises(RuntimeError, match="ended"):
        stream.feed_text(b"", final=True)
    assert stream.abort() == []


@pytest.mark.parametrize("shape", [(-1,), (1, -1), (1, 1, -1)])
def test_numpy_arrays_are_taken_as_tritonclient_returns_them(shape):
    def as_array(values, dtype=np.int32):
        return np.array(values, dtype).reshape(*shape[:-1], len(values))

    rules, scores = Rules(max_new_tokens=9, stop=(" two",)), [0.0, -0.5, -1.0, -2.0]
    from_arrays, from_lists = (Stream(tokenizer(), p, rules) for p in (as_array([5, 6]), [5, 6]))
    assert from_arrays.feed(as_array([]), logprobs=as_array([])).tokens == []
    response = ids(" one two three four")
    got = from_arrays.feed(as_array(response), logprobs=as_array(scores, np.float32))
    expected = from_lists.feed(response, logprobs=scores)
    assert repr(got.tokens) == repr(expected.tokens)
    assert {(type(token.id), type(token.logprob)) for token in got.tokens} == {(int, float)}
    assert (got.ending.stray_ids, got.ending.finish) == (response[2:], expected.ending.finish)


def test_an_array_of_several_beams_is_refused():
    with pytest.raises(ValueError, match="one sequence"):
        stream_of().feed(np.ones((1, 2, 3), np.int32))


def test_an_id_stop_matches_on_tokens_that_were_held_as_a_possible_think_tag():
    stream = stream_of(thinking="may_open", stop_token_sequences=(tuple(ids("\nNo")),))
    finish = stream.feed(ids("\nNo more")).ending
    assert (finish.reason, finish.text, finish.generated_tokens) == ("stop_sequence", "", 2)


def test_a_reasoning_tag_may_be_a_special_token_followed_by_text():
    tags = ReasoningTags("<|im_start|>think", "<|im_start|>answer")
    stream = stream_of(thinking="may_open", reasoning_tags=tags)
    step = stream.feed(ids(f"{tags.open} hm{tags.close} Hi<|im_start|>"), final=True)
    assert ("".join(token.reasoning for token in step.tokens), step.ending.text) == (" hm", "Hi")


def test_a_bare_string_is_not_taken_for_one_stop_a_character():
    with pytest.raises(TypeError, match="tuple"):
        Rules(max_new_tokens=1, stop="END")


def test_the_longest_stops_can_overlap_themselves():
    stream = stream_of(max_new_tokens=5000, stop=tuple("a" * (1023 - n) + "b" for n in range(64)))
    step = stream.feed(ids("a") * 3000 + ids("b"), final=True)
    assert step.ending.text == "a" * (3000 - 1023)


def lines_run(stream, token_ids):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    stream.feed(token_ids)
    sys.settrace(None)
    return count


def test_work_for_a_token_grows_with_neither_the_stream_nor_the_stops():
    phrase = ids(" the end is not the end of it")
    short = stream_of(max_new_tokens=10**6, stop=(" the end.",))
    long = stream_of(max_new_tokens=10**6, stop=tuple(f" the end.{n}" for n in range(64)))
    short.feed(phrase)
    long.feed(phrase * 1000)
    assert lines_run(long, phrase) == lines_run(short, phrase) > 0
