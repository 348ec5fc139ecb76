"""What every request body has: the choice of a model, and the names that its caller used."""

from pydantic import BaseModel, Field, PrivateAttr

from gateway.model.model import Model


class Params(BaseModel):
    """The base class of the bodies that a `Normalizer` reads."""

    model: str | None = Field(
        None,
        description="A served name, an adapter's name, or Triton's name for the model. Default: "
        "the first model.",
    )
    lora_name: str | None = Field(None, description="The name of one of the model's adapters.")

    _sent_as: dict[str, str] = PrivateAttr(default_factory=dict)

    def remember_names(self, sent_as: dict[str, str]) -> None:
        """Record which alias the caller used for each field, so that errors can use it too."""
        self._sent_as = sent_as

    def name_of(self, attribute: str) -> str:
        """The caller's name for one of this class's attributes."""
        canonical = type(self).model_fields[attribute].alias or attribute
        return self._sent_as.get(canonical, canonical)

    def reply_name(self, model: Model) -> str:
        """The name by which the reply says which model answered."""
        return self.lora_name or self.model or model.names[0]
