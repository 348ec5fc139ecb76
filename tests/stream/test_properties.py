from dataclasses import replace
from itertools import accumulate, pairwise, product
from unittest.mock import patch

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gateway.stream import Next, Rules, StopOverrun, Stream
from gateway.stream.detokenizer import Detokenizer
from gateway.stream.scanner import Scanner
from tests.stream.oracle import Oracle
from tests.support.properties import examples
from tests.support.tokenizers import NAMES, tokenizer

PIECES = ["a", "ab", "aba", " the", " then", "\n", "\n\n", "User", ":", " ", "##", "é", "漢", "🦜"]
TAG_PIECES = ["<think>", "</think>", "</think>", "<", "</", "think", ">", "\n", " "]


@st.composite
def cases(draw, names=NAMES, further_end_ids=True, thinking=False):
    name = draw(st.sampled_from(names))
    # One special token and one ordinary one serve as further end ids.
    further_ends = (min(tokenizer(name).special_ids), *tokenizer(name).encode(":"))
    vocab = tokenizer(name, draw(st.sampled_from([(), (), further_ends * further_end_ids])))
    pieces = st.sampled_from(draw(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4)))
    phrases = st.lists(pieces, min_size=1, max_size=3).map("".join)
    odd_ids = [*sorted(vocab.special_ids)[:3], vocab.vocab_size + 5, vocab.encode("🦜")[-1]]
    runs = st.one_of(*[phrases.map(vocab.encode)] * 4, st.sampled_from(odd_ids).map(lambda i: [i]))
    tokens = [i for run in draw(st.lists(runs, max_size=8)) for i in run][:14]
    if thinking:
        tags = st.lists(st.sampled_from(TAG_PIECES), min_size=1, max_size=2).map("".join)
        opening = vocab.encode(draw(st.sampled_from(["", "<think>", "\n<think>", "\n", "<th"])))
        thought = draw(st.lists(runs | tags.map(vocab.encode), max_size=4))
        closing = vocab.encode(draw(st.sampled_from(["", "</think>", "</think>\n\n"])))
        tokens = [*opening, *(i for run in thought for i in run), *closing, *tokens[:8]]

    def part_of(sequence, longest):
        starts = st.integers(0, max(len(sequence) - 1, 0))
        return st.builds(lambda at, n: sequence[at : at + n], starts, st.integers(1, longest))

    text = b"".join(map(vocab.piece, tokens)).decode(errors="ignore")
    strings = part_of(text, 14) | st.builds(str.__add__, part_of(text, 6), pieces) | phrases
    id_stops = st.builds(list.__add__, part_of(tokens, 3), st.just([]) | runs).filter(bool)
    rarely = st.sampled_from([False, False, False, True])
    limit = draw(st.just(60) | st.integers(1, 14))
    rules = Rules(
        max_new_tokens=limit,
        min_new_tokens=draw(st.integers(1, min(limit, 6))) if draw(rarely) else 0,
        stop=tuple(draw(st.lists(strings, max_size=3))),
        stop_token_sequences=tuple(draw(st.lists(id_stops.map(tuple), max_size=2))),
        include_stop=draw(rarely),
        skip_special_tokens=not draw(rarely),
        ignore_eos=draw(rarely),
        thinking=draw(st.sampled_from(["may_open", "open", "closed"])) if thinking else None,
    )
    return vocab, vocab.encode("Go" + draw(phrases)), rules, tokens


any_cases = cases() | cases(thinking=True)


def summary(steps):
    """The tokens, the name of the ending and the `Finish` of a stream, from its steps."""
    tokens = []
    for step in steps:
        tokens += step.tokens
        assert (step.ending is None) == (step.next in (Next.GO_ON, Next.WAIT))
        if isinstance(step.ending, StopOverrun):
            return tokens, "stop_overrun", step.ending.finish
        if step.ending:
            return tokens, step.ending.reason, step.ending
    raise AssertionError("The stream did not end.")


def play(vocab, prompt, rules, responses):
    stream = Stream(vocab, prompt, rules)
    return summary(stream.feed(response, final=not response) for response in [*responses, []])


def assert_agrees(expected, tokens, ending, finish):
    assert (finish.text, ending) == (expected.text, expected.ending)
    assert finish.matched_stop in expected.stops
    *released, whole = accumulate(token.text for token in tokens)
    assert (released, whole) == (expected.released, expected.text)
    assert "".join(token.reasoning for token in tokens) == expected.reasoning
    assert not any(token.special and token.text for token in tokens)


def groupings(tokens):
    """Every way to cut the first eight gaps; a longer tail stays in one piece."""
    for cuts in product([False, True], repeat=min(max(len(tokens) - 1, 0), 8)):
        bounds = [0, *(at for at, cut in enumerate(cuts, 1) if cut), len(tokens)]
        yield [tokens[start:end] for start, end in pairwise(bounds)]


@pytest.mark.parametrize("thinking", [False, True])
@examples(1000)
@given(data=st.data())
def test_a_stream_ends_as_the_oracle_says_and_holds_back_no_more_or_less(thinking, data):
    vocab, prompt, rules, ids = data.draw(cases(thinking=thinking))
    expected = Oracle(vocab, prompt, rules).outcome(ids)
    *_, finish = result = play(vocab, prompt, rules, [[i] for i in ids])
    assert_agrees(expected, *result)
    assert finish.generated_tokens == expected.generated_tokens
    assert finish.reasoning_tokens == expected.reasoning_tokens


@pytest.mark.slow
@examples(600)
@given(any_cases)
def test_a_text_backends_stream_ends_as_the_oracle_says(case):
    vocab, prompt, rules, ids = case
    rules = replace(rules, stop_token_sequences=())  # They are refused for a text backend.
    oracle, stream = Oracle(vocab, prompt, rules), Stream(vocab, prompt, rules)
    pieces = list(map(oracle.piece, ids))

    def steps():
        for piece in pieces:
            yield stream.feed_text(piece, tokens=1)
        yield stream.feed_text(b"", tokens=0, final=True)

    expected = oracle.text_outcome(pieces)
    *_, finish = result = summary(steps())
    assert_agrees(expected, *result)
    # The response that shows a stop is not counted if it has only text after that stop.
    uncounted = expected.generated_tokens - finish.generated_tokens
    assert uncounted in ([0, 1] if finish.matched_stop and rules.thinking else [0])


@pytest.mark.slow
@examples(600)
@given(any_cases, st.data())
def test_a_resumed_stream_ends_as_the_oracle_says(case, data):
    vocab, prompt, rules, ids = case
    oracle, stream = Oracle(vocab, prompt, rules), Stream(vocab, prompt, rules)
    tokens_before_the_end = len(oracle.outcome(ids).released)
    assume(tokens_before_the_end)
    cut = data.draw(st.integers(1, tokens_before_the_end))

    def steps():
        yield stream.feed(ids[:cut])
        new_prompt, new_rules = stream.resume()
        assert list(new_prompt) == prompt + ids[:cut]
        assert new_rules.max_new_tokens == rules.max_new_tokens - cut
        assert new_rules.min_new_tokens == max(rules.min_new_tokens - cut, 0)
        assert set(stream.stop_words) == set(map(tuple, oracle.told(ids[:cut])))
        yield stream.feed(ids[cut:])
        yield stream.feed([], final=True)

    expected = oracle.outcome(ids, resumed_at=cut)
    *_, finish = result = summary(steps())
    assert_agrees(expected, *result)
    assert finish.generated_tokens == expected.generated_tokens


@pytest.mark.slow
@examples(300)
@given(any_cases)
def test_no_grouping_of_tokens_changes_the_result(case):
    vocab, prompt, rules, ids = case
    one_by_one = play(vocab, prompt, rules, [[i] for i in ids])
    for responses in groupings(ids):
        assert play(vocab, prompt, rules, responses) == one_by_one


@examples(500)
@given(any_cases)
def test_a_plain_token_is_in_every_field_what_the_scanners_would_make_of_it(case):
    vocab, prompt, rules, ids = case
    with patch.object(Detokenizer, "release_if_plain", return_value=None):
        expected = play(vocab, prompt, rules, [ids])
    assert play(vocab, prompt, rules, [ids]) == expected


def test_ordinary_words_skip_the_scanners_in_reasoning_and_in_the_answer():
    vocab = tokenizer("smollm2")
    rules = Rules(max_new_tokens=999, stop=("\nUser:", " 8"), thinking="may_open")
    ids = vocab.encode("<think>" + " one café" * 50 + "</think>" + " two" * 100)
    with patch.object(Detokenizer, "add", autospec=True, side_effect=Detokenizer.add) as add:
        play(vocab, [5], rules, [ids])
    assert add.call_count < len(ids) / 10


@examples(300)
@given(any_cases)
def test_the_backend_is_told_just_the_sequences_that_are_safe(case):
    vocab, prompt, rules, _ = case
    told = Stream(vocab, prompt, rules).stop_words
    assert sorted(told) == sorted(set(map(tuple, Oracle(vocab, prompt, rules).told())))


@examples(500)
@given(
    st.lists(st.text("ab", min_size=1, max_size=6).map(str.encode), max_size=5),
    st.text("abc", max_size=30).map(str.encode),
)
def test_the_scanner_finds_the_longest_match_at_every_end(patterns, text):
    scanner = Scanner(patterns)
    ending_at = {n: [p for p in patterns if text[:n].endswith(p)] for n in range(len(text) + 1)}
    assert scanner.feed(text) == [(n, max(ps, key=len)) for n, ps in ending_at.items() if ps]
    partial = [k for p in patterns for k in range(len(p)) if text.endswith(p[:k])]
    assert scanner.undecided == max(partial, default=0)
