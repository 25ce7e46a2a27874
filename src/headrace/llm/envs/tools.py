"""Tools: running a model's calls, and the built-in calculator."""

import ast
import inspect
import json
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import pydantic

from headrace.diagnose.failure import shorten
from headrace.errors import InputError, suggest
from headrace.llm.envs.calling import call_or_await
from headrace.llm.limits import LONGEST_EXCERPT, TOO_DEEP, is_too_deep, parse_json
from headrace.llm.types import Message, Row
from headrace.sandbox.user_code import Spec, as_input_error, built_in_or_own, deserialize

_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


class Toolbox:
    """An environment that answers tool calls, and ends the episode at a reply that makes none."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._tools: dict[str, Callable[..., Any]] = {}
        for spec in specs:
            tool: Any = built_in_or_own(deserialize(spec), {"calculator": calculator}, "llm.tools")
            with as_input_error("llm.tools takes functions whose arguments JSON can hold"):
                name, parameters = tool.__name__, pydantic.TypeAdapter(tool).json_schema()
                if name in self._tools:
                    raise InputError(f"llm.tools has two functions named {name}; rename one")
                self._tools[name] = pydantic.validate_call(tool)
            parameters.pop("additionalProperties", None)
            for parameter in parameters.get("properties", {}).values():
                parameter.pop("title", None)  # it only repeats the name, in every prompt
            about = {"description": inspect.getdoc(tool) or "", "parameters": parameters}
            self.schemas.append({"type": "function", "function": {"name": name, **about}})

    def reset(self, row: Row) -> None:
        """Return no messages, so that the row's own prompt opens the episode."""

    async def step(self, message: Message) -> tuple[list[Message], float, bool]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        replies = [
            {"role": "tool", "name": call["name"], "content": await self._call(**call)}
            for call in calls
        ]
        return replies, 0, not replies

    async def _call(self, name: str, arguments: Any) -> str:
        """Run a tool. An error is returned as text, so that the model can learn from it."""
        if name not in self._tools:
            return f"Error: there is no tool {name!r:.60}; {suggest(name, self._tools)}"
        try:
            given = parse_json(arguments) if isinstance(arguments, str) else arguments
            result = await call_or_await(lambda: self._tools[name](**given))
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return shorten(f"Error: {'; '.join(problems)}", LONGEST_EXCERPT)
        except Exception as error:
            return shorten(f"Error: {type(error).__name__}: {error}", LONGEST_EXCERPT)
        if is_too_deep(result):
            return f"Error: the tool's result is {TOO_DEEP}"
        return result if isinstance(result, str) else json.dumps(result, default=str)


# The model reads this function's docstring, so rewording it changes every prompt.
def calculator(expression: str) -> str:
    """Works out an expression of numbers, + - * / and parentheses."""
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError(f"the expression is longer than {_LONGEST_EXPRESSION} characters")
    value = _evaluate(ast.parse(expression.strip(), mode="eval").body)  # parsed, and never run
    return str(value.numerator if value.denominator == 1 else float(value))


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            return Fraction(repr(number))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](_evaluate(left), _evaluate(right)))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](_evaluate(operand)))
    raise ValueError("only numbers, + - * / and parentheses are allowed")
