import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from gateway.triton.responses import MalformedResponse, Response
from tests.support.gateway import texts
from tests.support.properties import examples

# Few choices, so that two messages often have one size. Lengths of 128 and 16,384 take a byte more.
SIZES = st.sampled_from([0, 1, 2, 123, 124, 16_380])
TEXTS = st.builds(bytes.__mul__, st.sampled_from([b"a", b"2"]), SIZES)
CONTENTS = st.tuples(
    st.dictionaries(st.sampled_from("xy"), TEXTS), st.booleans(), st.sampled_from(["", "a", "b"])
)


def message(outputs, final=False, error=""):
    envelope = service_pb2.ModelStreamInferResponse(error_message=error)
    body = envelope.infer_response
    body.parameters["triton_final_response"].bool_param = final
    for name, text in outputs.items():
        body.outputs.add(name=name, datatype="BYTES", shape=[1])
        body.raw_output_contents.append(struct.pack("<I", len(text)) + text)
    return envelope.SerializeToString()


def contents_of(response):
    return {name: response.text(name) for name in response.outputs}, response.final, response.error


@examples(1000)
@given(CONTENTS, CONTENTS)
@pytest.mark.slow
def test_a_response_is_refilled_just_when_only_its_values_differ(first, second):
    def form(outputs, final, error):
        return [(name, len(text)) for name, text in outputs.items()], final, error

    response = Response(message(*first))
    refilled = response.refill(message(*second))
    assert refilled == (form(*first) == form(*second))
    assert contents_of(response) == (second if refilled else first)


@pytest.mark.parametrize("size", [0, 123, 124, 16_379, 16_380])
def test_values_of_any_size_are_refilled(size):
    response, later = (
        Response(message({"x": b"a" * size, "y": b"b"})),
        {"x": b"c" * size, "y": b"d"},
    )
    assert response.refill(message(later))
    assert contents_of(response) == (later, False, "")


@pytest.mark.parametrize(
    "other",
    [
        message({"x": b"ab", "y": b"c"}),
        message({"y": b"a", "x": b"bc"}),
        message({"x": b"a", "y": b"bc"}, final=True),
    ],
    ids=["where a value ends", "which output is first", "the final flag"],
)
def test_a_message_of_the_same_size_may_differ_in(other):
    first = message({"x": b"a", "y": b"bc"})
    assert len(other) == len(first)
    assert not Response(first).refill(other)


def test_a_field_that_is_unknown_here_is_not_taken_for_a_value():
    unknown = b"\x7a\x01z"
    response = Response(message({"x": b"a"}) + unknown)
    assert response.text("x") == b"a"
    assert not response.refill(message({"x": b"b"}) + unknown)
    assert response.refill(message({"x": b"a"}) + unknown)
    assert response.text("x") == b"a"


def test_what_is_not_protobuf_is_malformed():
    with pytest.raises(MalformedResponse, match="not a Triton protobuf"):
        Response(b"\x12\x7f")


async def test_a_real_tritons_stream_is_parsed_only_at_its_two_ends(gateway, script, monkeypatch):
    parsed = []

    def counted(data):
        parsed.append(data)
        return Response(data)

    monkeypatch.setattr("gateway.triton.rpc.Response", counted)
    words = [" one", " two", " three", " four", " five", " six"] * 5
    assert texts(await gateway.events(script("".join(words)))) == [*words, ""]
    assert len(parsed) == 2
