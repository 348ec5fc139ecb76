"""Reading a backend's cumulative text, which may end in an unfinished character."""

import struct

import pytest
from tritonclient.grpc import service_pb2

from gateway.triton.dialects.text import TextReader
from gateway.triton.responses import Response


def response(text, final=False):
    message, data = service_pb2.ModelStreamInferResponse(), text.encode()
    message.infer_response.outputs.add(name="text_output", datatype="BYTES", shape=[1])
    message.infer_response.raw_output_contents.append(struct.pack("<I", len(data)) + data)
    message.infer_response.parameters["triton_final_response"].bool_param = final
    return Response(message.SerializeToString())


# Stripping the longer run one character at a time would take hours.
@pytest.mark.parametrize("length", [1, 10_000_000])
def test_a_run_of_replacement_characters_is_held_until_it_is_known_to_be_text(length):
    read, run = TextReader(cumulative=True), "\ufffd" * length
    assert read(response(f"é{run}")).text == "é".encode()
    assert read(response(f"é{run}!{run}")).text == f"{run}!".encode()
    assert read(response(f"é{run}!{run}", final=True)).text == run.encode()
