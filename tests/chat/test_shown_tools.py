"""A tool is shown as it is, also by a template that writes a signature of its own."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.template import ChatTemplate
from gateway.chat.prompt.tools import REST
from gateway.chat.request import ChatRequest, Message
from tests.chat.test_history import TURN, each_message, prepared

# It knows only types, fields, descriptions and choices of strings. It trips on a default that is
# not a string, and takes a field called `description` for the keyword.
SIGNATURES = """
{%- macro fields(schema) -%}
  {%- for name, field in schema.properties.items() if name != "description" -%}
    {{ name }}{{ "?" if name not in schema.required }}:
    {{- field.enum | join("|") if field.enum and field.type == "string" else field.type -}}
    {{- "=" + field.default if field.default is defined -}}
    {{- "(" + field.description + ")" if field.description -}}
    {{- "{" + fields(field) + "}" if field.properties }};
  {%- endfor -%}
{%- endmacro -%}
{%- for tool in tools or [] -%}
  {{ tool.function.name }} {{ fields(tool.function.parameters) }} # {{ tool.function.description }}
{%- endfor %}
""" + each_message(TURN)


def shown(schema, source=SIGNATURES):
    """The signature that a tool gets, and the rest of its schema."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    chat = ChatFormat(template=ChatTemplate({"default": source}, {}))
    prompt = chat.prompt(ChatRequest(messages=[Message(role="user")], tools=tools))
    prompt = prompt.partition("<user>")[0]
    signature, _, rest = prompt.partition(REST)
    return signature.removesuffix(" # "), json.loads(rest) if rest else None


def fields(**schemas):
    return {"type": "object", "properties": schemas}


class Stay(BaseModel):
    berth: int = Field(description="Which", ge=1)


class Booking(BaseModel):
    stay: Stay
    unit: Literal["m", "ft"] | None = None
    days: Literal[1, 7] = 1
    description: str


def test_references_are_followed_and_what_the_template_cannot_show_is_json():
    assert shown(Booking.model_json_schema()) == (
        "f stay:object{berth:integer(Which);};unit?:m|ft;days?:integer;",
        {
            "properties": {
                "stay": {"properties": {"berth": {"minimum": 1}}},
                "unit": {"type": ["string", "null"]},
                "days": {"default": 1, "enum": [1, 7], "type": "integer"},
                "description": {"title": "Description", "type": "string"},
            }
        },
    )


def test_a_schema_that_the_template_shows_whole_gets_nothing_added():
    schema = fields(port={"type": "string", "default": "Oban", "description": "Where"})
    assert shown(schema | {"additionalProperties": False}) == ("f port?:string=Oban(Where);", None)


def test_a_template_that_prints_json_gets_the_schema_unchanged():
    schema, source = Booking.model_json_schema(), "{{ tools | tojson }}" + each_message(TURN)
    assert json.loads(shown(schema, source)[0])[0]["function"]["parameters"] == schema


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/missing"},
        {"anyOf": [{"const": "a"}, fields(b={"type": "integer"})]},
        {"allOf": [{"minimum": 1}, {"minimum": 2}]},
        {"type": "string", "default": 5},
    ],
)
def test_what_cannot_be_simplified_or_trips_the_template_is_json(schema):
    assert shown(fields(a=schema))[1]["properties"]["a"] == schema


def test_a_tool_that_trips_the_template_takes_nothing_from_another():
    schemas = {"f": fields(a={"type": "string", "default": 5}), "g": fields(b={"type": "string"})}
    tools = [{"function": {"name": name, "parameters": s}} for name, s in schemas.items()]
    assert "g b?:string;" in prepared(SIGNATURES, tools=tools, tool_choice="required").prompt


def test_references_that_multiply_or_go_round_stay_small():
    wide = {f"f{n}": {"$ref": "#/$defs/wide"} for n in range(60)}
    signature, rest = shown({"$ref": "#/$defs/wide", "$defs": {"wide": fields(**wide)}})
    assert len(signature) + len(json.dumps(rest)) < 3_000_000
    assert rest["$defs"] == {"wide": fields(**wide)}


@pytest.mark.parametrize(
    "given", [{}, {"description": None, "parameters": None}, {"parameters": {}}]
)
def test_a_tool_needs_no_description_or_parameters(given):
    tools = [{"type": "function", "function": {"name": "f"} | given}]
    needs_both = "{{ t.function.name + t.function.description }}{{ t.function.parameters.type }}"
    source = "{% for t in tools %}" + needs_both + "{% endfor %}" + each_message(TURN)
    assert prepared(source, tools=tools, tool_choice="required").prompt.startswith("fobject<")
