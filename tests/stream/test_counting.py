import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.stream import Rules, Stream
from tests.support.tokenizers import NAMES, tokenizer


@given(
    st.sampled_from(NAMES),
    st.lists(
        st.sampled_from([" the", "re", " 12", "漢", "🦜", ".\n", " un", "able"]), max_size=120
    ),
)
@pytest.mark.slow
def test_text_is_counted_as_the_tokenizer_counts_all_of_it(name, pieces):
    vocab = tokenizer(name)
    stream = Stream(vocab, [5], Rules(max_new_tokens=10_000))
    for piece in pieces:
        stream.feed_text(piece.encode())
    assert stream.generated_tokens == len(vocab.encode("".join(pieces)))


def test_the_first_tokens_of_one_response_complete_no_stop():
    stream = Stream(tokenizer(), [5], Rules(max_new_tokens=20, min_new_tokens=2, stop=(".",)))
    assert stream.feed_text(b" No. Not yet. More").ending.text == " No. Not yet"
