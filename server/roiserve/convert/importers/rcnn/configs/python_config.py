"""Works out the values in one of MMDetection's Python files, without running it.

It knows assignments, containers, arithmetic and the names of earlier values. Any other expression
becomes a `CodePlaceholder`, which is an error only if a setting that matters depends on it.
"""

import ast
import copy
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from roiserve.convert.importers.rcnn.configs.node import CodePlaceholder, merge_configs
from roiserve.core.errors import quoted

_BASE = "_base_"
_MAX_LENGTH, _MAX_NUMBER, _MAX_EXPONENT = 100_000, 1e18, 64
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    one.__name__: one for one in (dict, list, tuple, len, int, float, min, max)
}
_UNREADABLE = (LookupError, TypeError, ValueError, ArithmeticError)


class PythonConfig:
    """One file's syntax tree. Raises `SyntaxError`, or `ValueError` for what it cannot follow."""

    def __init__(self, source: str | bytes) -> None:
        self._statements = ast.parse(source, "the configuration").body
        self._names: dict[str, Any] = {}
        self._inherited: dict[str, Any] = {}
        self.bases: list[str] = []
        """The files that it builds on."""
        for statement in list(self._statements):
            match statement:
                case ast.Assign([ast.Name(name)], value) if name == _BASE:
                    named = ast.literal_eval(value)
                    self.bases = list(named) if isinstance(named, list | tuple) else [named]
                    self._statements.remove(statement)

    def evaluate(self, inherited: dict[str, Any]) -> dict[str, Any]:
        """The file's values, laid over those of its bases."""
        self._inherited = inherited
        for statement in self._statements:
            try:
                self._execute_statement(statement)
            except _UNREADABLE:
                line = quoted(ast.unparse(statement).partition("\n")[0])
                raise ValueError(
                    f"line {statement.lineno}, {line}, cannot be followed without running it"
                ) from None
        return dict(merge_configs(inherited, self._names))

    def _execute_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    holder, key = self._resolve_target(target)
                    holder[key] = self._value(value)
            case ast.Delete(targets):
                for holder, key in map(self._resolve_target, targets):
                    del holder[key]
            case ast.Expr(ast.Call(ast.Attribute(target, "update"), arguments, keywords)):
                changes = dict(*map(self._value, arguments), **self._keywords(keywords))
                holder, key = self._resolve_target(target)
                # What comes from a base is MMEngine's own dictionary, whose update goes deep.
                is_inherited = ast.unparse(target).startswith(_BASE)
                holder[key] = (
                    merge_configs(holder[key], changes) if is_inherited else holder[key] | changes
                )
            case ast.Import() | ast.Expr(ast.Constant()):
                pass
            case ast.ImportFrom(level=0, names=[first, *_]) if first.name != "*":
                pass
            case _:
                raise ValueError

    def _resolve_target(self, node: ast.expr) -> tuple[Any, Any]:
        """The container that a name, an attribute or an item is in, and its key there."""
        match node:
            case ast.Name(name):
                return self._names, name
            case ast.Attribute(holder, name):
                return self._value(holder), name
            case ast.Subscript(holder, index):
                return self._value(holder), self._value(index)
        raise ValueError

    def _value(self, node: ast.expr) -> Any:
        with suppress(*_UNREADABLE):
            return self._known_value(node)
        return CodePlaceholder(ast.unparse(node))

    def _known_value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name == _BASE:
                return self._inherited
            case ast.Set([ast.Set([inner])]):  # {{_base_.name}}
                return copy.deepcopy(self._value(inner))
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Dict(keys, values) if all(keys):
                pairs = zip(filter(None, keys), values, strict=True)
                return {self._value(key): self._value(value) for key, value in pairs}
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BinOp(left, sign, right):
                return _safe_binop(sign, self._value(left), self._value(right))
            case ast.Call(ast.Name(name), arguments, keywords):
                return _FUNCTIONS[name](*map(self._value, arguments), **self._keywords(keywords))
        holder, key = self._resolve_target(node)
        return holder[key]

    def _keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for keyword in keywords:
            value = self._value(keyword.value)
            values |= value if keyword.arg is None else {keyword.arg: value}
        return values


def _safe_binop(sign: ast.operator, left: Any, right: Any) -> Any:
    """Arithmetic that refuses a result which could fill the memory."""
    lengths = [len(one) for one in (left, right) if isinstance(one, str | bytes | list | tuple)]
    numbers = [abs(one) for one in (left, right) if isinstance(one, int | float)]
    repeats = max(numbers, default=1) if isinstance(sign, ast.Mult) else 1
    is_too_large = sum(lengths) * repeats > _MAX_LENGTH or max(numbers, default=0) > _MAX_NUMBER
    if is_too_large or (isinstance(sign, ast.Pow) and abs(right) > _MAX_EXPONENT):
        raise ValueError
    return _OPERATORS[type(sign)](left, right)
