"""The template variables that turn a model's thinking on and off, and set its effort."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
USUAL_EFFORTS = {"low", "medium", "high"}
UNKNOWN_EFFORT = "probe_effort"
# The switches that published templates read, each with its values for on and for off.
SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("enable_reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
)

Variables = Mapping[str, Any]


@dataclass(frozen=True)
class ThinkingControls:
    """The switches that one chat template reads, and the efforts that it takes."""

    switches: Mapping[str, tuple[Any, Any]]  # Each switch's values for on and for off.
    efforts: list[str]
    is_on_by_default: bool

    @classmethod
    def learn(cls, source: str, render: Callable[..., str]) -> Self:
        """`render` takes template variables, and returns "" if the template raises."""
        switches = {
            name: (on, off)
            for name, on, off in reversed(SWITCHES)
            if "" != render(**{name: on}) != render(**{name: off}) != ""
        }
        turned_on = {name: on for name, (on, _) in switches.items()}
        prompts = {e: render(**turned_on, reasoning_effort=e) for e in (*EFFORTS, UNKNOWN_EFFORT)}
        off_word = "no_think" if _is_quoted("no_think", source) else "none"
        prompts["none"] = render(**turned_on, reasoning_effort=off_word)
        efforts = _efforts_taken(source, prompts)
        if "none" in efforts and len({prompts[effort] for effort in efforts}) > 1:
            default = (e for e in efforts[1:] if prompts[e] == render(**turned_on))
            switches["reasoning_effort"] = (next(default, _nearest("medium", efforts)), off_word)
        turned_off = {name: off for name, (_, off) in switches.items()}
        return cls(switches, efforts, render() != render(**turned_off))

    def set_to(self, is_on: bool) -> dict[str, Any]:
        """The variables that turn thinking on or off. `enable_thinking` is always among them."""
        own = {name: on if is_on else off for name, (on, off) in self.switches.items()}
        return {"enable_thinking": is_on} | own

    def variables(
        self, defaults: Variables, effort: str | None, given: Variables
    ) -> dict[str, Any]:
        """The operator's default variables, changed as a request's effort and variables ask.

        Setting any one switch sets the others to agree.
        """
        effort = effort.lower() if effort and effort.lower() in EFFORTS else effort
        by_default, by_effort = self._state(defaults), effort != "none" if effort else None
        is_on = next(
            (s for s in (self._state(given), by_effort, by_default) if s is not None), None
        )
        if is_on is None:
            return dict(defaults)
        switches = self.set_to(is_on)
        variables = {**switches, **defaults} if is_on == by_default else {**defaults, **switches}
        is_set = not is_on and "reasoning_effort" in switches
        if effort and by_effort == is_on and not is_set:
            variables["reasoning_effort"] = _nearest(effort, self.efforts)
        return variables

    def _state(self, variables: Variables) -> bool | None:
        """Whether these variables turn thinking on. None if they have no switch."""
        for name, off in self.set_to(False).items():
            if variables.get(name) is not None:
                return bool(variables[name] != off)
        return None


def _efforts_taken(source: str, prompts: Mapping[str, str]) -> list[str]:
    """The efforts that a template names or treats specially, given its prompt for each one."""
    unknown, accepted = prompts[UNKNOWN_EFFORT], [effort for effort in EFFORTS if prompts[effort]]
    taken = {
        effort
        for effort in accepted
        if _is_quoted(effort, source) or prompts[effort] != unknown.replace(UNKNOWN_EFFORT, effort)
    }
    # A template that repeats any effort, or has no name for its default, gets the usual ones.
    if all(prompts[effort] != unknown for effort in taken):
        taken |= USUAL_EFFORTS
    return [effort for effort in accepted if effort in taken]


def _nearest(effort: str, taken: list[str]) -> str:
    """The nearest effort that a template takes, and the higher of two that are as near.

    No effort but "none" becomes "none", which would turn thinking off.
    """
    if effort not in EFFORTS or effort in taken:
        return effort
    wanted, candidates = EFFORTS.index(effort), [e for e in reversed(taken) if e != "none"]
    return min(candidates, key=lambda e: abs(EFFORTS.index(e) - wanted), default=effort)


def _is_quoted(word: str, source: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
