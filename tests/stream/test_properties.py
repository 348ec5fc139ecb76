from itertools import accumulate, pairwise, product

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.stream import Next, Rules, StopOverrun, Stream
from gateway.stream.scanner import Scanner
from tests.stream.oracle import Oracle
from tests.support.tokenizers import NAMES, tokenizer

PIECES = ["a", "ab", "aba", " the", " then", "\n", "\n\n", "User", ":", " ", "##", "é", "漢", "🦜"]


@st.composite
def cases(draw, names=NAMES, further_end_ids=True):
    name = draw(st.sampled_from(names))
    # One special token and one ordinary one serve as further end ids.
    further_ends = (min(tokenizer(name).special_ids), *tokenizer(name).encode(":"))
    vocab = tokenizer(name, draw(st.sampled_from([(), (), further_ends * further_end_ids])))
    pieces = st.sampled_from(draw(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4)))
    phrases = st.lists(pieces, min_size=1, max_size=3).map("".join)
    odd_ids = [*sorted(vocab.special_ids)[:3], vocab.vocab_size + 5, vocab.encode("🦜")[-1]]
    runs = st.one_of(*[phrases.map(vocab.encode)] * 4, st.sampled_from(odd_ids).map(lambda i: [i]))
    tokens = [i for run in draw(st.lists(runs, max_size=8)) for i in run][:14]

    def part_of(sequence, longest):
        starts = st.integers(0, max(len(sequence) - 1, 0))
        return st.builds(lambda at, n: sequence[at : at + n], starts, st.integers(1, longest))

    text = b"".join(map(vocab.piece, tokens)).decode(errors="ignore")
    strings = part_of(text, 14) | st.builds(str.__add__, part_of(text, 6), pieces) | phrases
    id_stops = st.builds(list.__add__, part_of(tokens, 3), st.just([]) | runs).filter(bool)
    rarely = st.sampled_from([False, False, False, True])
    limit = draw(st.just(20) | st.integers(1, 14))
    rules = Rules(
        max_new_tokens=limit,
        min_new_tokens=draw(st.integers(1, min(limit, 6))) if draw(rarely) else 0,
        stop=tuple(draw(st.lists(strings, max_size=3))),
        stop_token_sequences=tuple(draw(st.lists(id_stops.map(tuple), max_size=2))),
        include_stop=draw(rarely),
        skip_special_tokens=not draw(rarely),
        ignore_eos=draw(rarely),
    )
    return vocab, vocab.encode("Go" + draw(phrases)), rules, tokens


def play(vocab, prompt, rules, responses):
    stream, tokens = Stream(vocab, prompt, rules), []
    for response in [*responses, []]:
        step = stream.feed(response, final=not response)
        tokens += step.tokens
        assert (step.ending is None) == (step.next in (Next.GO_ON, Next.WAIT))
        if step.ending:
            break
    if isinstance(step.ending, StopOverrun):
        return tokens, "stop_overrun", step.ending.finish
    return tokens, step.ending.reason, step.ending


def groupings(tokens):
    """Every way to cut the first eight gaps; a longer tail stays in one piece."""
    for cuts in product([False, True], repeat=min(max(len(tokens) - 1, 0), 8)):
        bounds = [0, *(at for at, cut in enumerate(cuts, 1) if cut), len(tokens)]
        yield [tokens[start:end] for start, end in pairwise(bounds)]


@settings(max_examples=1000)
@given(cases())
def test_a_stream_ends_as_the_oracle_says_and_holds_back_no_more_or_less(case):
    vocab, prompt, rules, ids = case
    expected = Oracle(vocab, prompt, rules).outcome(ids)
    tokens, ending, finish = play(vocab, prompt, rules, [[i] for i in ids])

    assert (finish.text, ending) == (expected.text, expected.ending)
    assert finish.generated_tokens == expected.generated_tokens
    assert finish.matched_stop in expected.stops
    *released, whole = accumulate(token.text for token in tokens)
    assert (released, whole) == (expected.released, expected.text)
    assert not any(token.special and token.text for token in tokens)


@settings(max_examples=300)
@given(cases())
def test_no_grouping_of_tokens_changes_the_result(case):
    vocab, prompt, rules, ids = case
    one_by_one = play(vocab, prompt, rules, [[i] for i in ids])
    for responses in groupings(ids):
        assert play(vocab, prompt, rules, responses) == one_by_one


@settings(max_examples=300)
@given(cases())
def test_the_backend_is_told_just_the_sequences_that_are_safe(case):
    vocab, prompt, rules, _ = case
    told = Stream(vocab, prompt, rules).stop_words
    assert sorted(told) == sorted(set(map(tuple, Oracle(vocab, prompt, rules).told)))


@settings(max_examples=500)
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
