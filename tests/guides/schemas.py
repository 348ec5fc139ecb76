"""Varied schemas, as people and pydantic write them."""

import datetime
import enum
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

Word = Annotated[str, Field(max_length=8)]
Digit = Annotated[int, Field(ge=0, le=9)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Digit


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool = True


class Owner(BaseModel):
    name: Word
    pet: Cat | Dog = Field(discriminator="kind")


class Paint(BaseModel):
    colour: Colour
    note: Word | None = None


class Tags(BaseModel):
    tags: set[Colour] = Field(max_length=1)


class File(BaseModel):
    path: Path


class Tree(BaseModel):
    value: Digit
    left: "Tree | None" = None


class Event(BaseModel):
    day: datetime.date
    span: tuple[Digit, Digit]


class RequestTelemetry(BaseModel):
    id: uuid.UUID


class Scores(BaseModel):
    scores: dict[str, Digit]


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


WORD, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}
SCHEMAS = [
    *(
        m.model_json_schema()
        for m in (Cat, Dog, Owner, Paint, Tags, File, Tree, Event, RequestTelemetry, Scores)
    ),
    FLAG,
    DIGIT,
    {"type": "null"},
    {"const": {"a": [1, "é"]}},
    {"enum": ["a", 1, None, True]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": ["boolean", "null"]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "items": {"type": "array", "items": FLAG, "maxItems": 2}, "maxItems": 2},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"type": "array", "items": closed(n=DIGIT), "minItems": 1, "maxItems": 2},
    {"anyOf": [WORD, DIGIT]},
    {"allOf": [DIGIT, {"minimum": 5}]},
    closed(**{"名前": WORD, "âge": DIGIT, "🦜": FLAG}),
    closed(**{'a "quoted" \\ key': FLAG}),
    closed(["b"], a=DIGIT, b=FLAG, c=WORD),
    closed(a=closed(b=closed(c=DIGIT))),
    closed(start={"$ref": "#/$defs/p"}, end={"$ref": "#/$defs/p"})
    | {"$defs": {"p": closed(x=DIGIT)}},
    closed(
        share={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        when={"type": "string", "format": "date"},
    ),
]
