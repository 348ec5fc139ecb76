from hypothesis import example, given
from hypothesis import strategies as st

from gateway.api.common.encoding import PLACEHOLDER, EventTemplate, event


@example("100%b %s", '"\\ %b \u2028 \n\ndata: 🦜')
@given(st.text(), st.text())
def test_an_event_from_a_template_is_the_one_that_would_be_rendered(name, text):
    template = EventTemplate(event({"model": name, "text": PLACEHOLDER, "index": 0}))
    assert template.filled_with(text) == event({"model": name, "text": text, "index": 0})
