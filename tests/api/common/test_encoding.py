import json

from hypothesis import example, given
from hypothesis import strategies as st

from gateway.api.common.encoding import PLACEHOLDER, EventTemplate, event, json_list, json_pieces


@example("100%b %s", '"\\ %b \u2028 \n\ndata: 🦜')
@given(st.text(), st.text())
def test_an_event_from_a_template_is_the_one_that_would_be_rendered(name, text):
    template = EventTemplate(event({"model": name, "text": PLACEHOLDER, "index": 0}))
    assert template.filled_with(text) == event({"model": name, "text": text, "index": 0})


@example([["x" * 300_000], [], ["y"] * 100_000])
@given(st.lists(st.lists(st.text())))
def test_a_reply_in_pieces_is_the_same_json(rows):
    def content(as_list):
        return {"rows": as_list({"row": as_list(row)} for row in rows), "after": as_list([])}

    assert json.loads(b"".join(json_pieces(content(json_list)))) == content(list)
    assert event(content(json_list)) == event(content(list))
