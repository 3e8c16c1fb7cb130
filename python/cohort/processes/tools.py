"""The functions and the methods that a model may call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from cohort.errors import InputError, describe
from cohort.processes import states
from cohort.processes.results import IMAGE_TYPES, data_url_or_text, is_pil_image, to_json_value

# An environment's methods for cohort. TRL does not know the others, which may be meant as tools.
CERTAIN_HOOKS = "reset", "get_reward", *states.METHODS
HOOKS = *CERTAIN_HOOKS, "is_done", "respond", "close"
VERL_TOOLS = "verl.tools.function_tool"


class Tool:
    """A function that the model may call, as TRL has it, or as verl does if it is verl's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        registry = getattr(sys.modules.get(VERL_TOOLS), "FUNCTION_TOOL_REGISTRY", {})
        self._in_verl = next((tool for tool in registry.values() if tool.fn is function), None)
        self.name: str = self._in_verl.name if self._in_verl else function.__name__

    def schema(self) -> Any:
        from transformers.utils import get_json_schema

        if self._in_verl:
            return self._in_verl.tool_schema.model_dump(exclude_unset=True, exclude_none=True)
        try:
            return get_json_schema(self.function)
        except Exception as error:
            raise InputError(
                f"The tool {self.name} needs type hints, and a docstring that has each argument "
                f"under Args: ({describe(error)}). An environment's other methods begin with _."
            ) from error

    def text_of(self, result: Any) -> str:
        if self._in_verl:
            return sys.modules[VERL_TOOLS].normalize_function_tool_return(result)[0].text or ""
        is_parts = isinstance(result, list) and result and all(map(_is_text_part, result))
        return "".join(part["text"] for part in result) if is_parts else str(result)

    def parts_of(self, result: Any) -> list[Any] | None:
        """A result that has images, as a message's parts in JSON."""
        items = result if isinstance(result, list) else [result]
        if self._in_verl:
            response = sys.modules[VERL_TOOLS].normalize_function_tool_return(result)[0]
            items = [*(getattr(response, "image", None) or []), response.text or ""]
        parts = [{"type": "image", "image": i} if is_pil_image(i) else i for i in items]
        plain: list[Any] = to_json_value(parts, data_url_or_text)
        return plain if any(map(_holds_image, plain)) else None


class ListResult(str):
    """The text of a result that was a list. As in TRL, rewards get the list itself."""

    items: list[Any]


def as_tool(function: Callable[..., Any], reference: str) -> Tool:
    if inspect.isclass(function) or not hasattr(function, "__name__"):
        raise InputError(
            f"{reference} must be a function. A class whose methods are tools goes in "
            "rollout.environment."
        )
    return Tool(function)


def hooks_of(environment: object) -> list[str]:
    methods = {name: getattr(environment, name, None) for name in HOOKS}
    return [
        name
        for name, method in methods.items()
        if callable(method) and (name in CERTAIN_HOOKS or not _is_written_as_tool(method))
    ]


def tools_of(environment: object) -> list[Tool]:
    hooks = hooks_of(environment)
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    public = [name for name in names if name not in hooks and not name.startswith("_")]
    return [Tool(getattr(environment, name)) for name in public]


def _is_written_as_tool(method: Callable[..., Any]) -> bool:
    """Whether it has arguments, other than the `messages` of respond, that its docstring lists."""
    names = [*inspect.signature(method).parameters]
    return names not in ([], ["messages"]) and "Args:" in (method.__doc__ or "")


def _holds_image(part: Any) -> bool:
    """One that only names an image, as a search may, is text."""
    return isinstance(part, dict) and part.get("type") in IMAGE_TYPES and "'data:" in str(part)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and "text" in part
