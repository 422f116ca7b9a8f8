"""Jinja's sandbox with a resource budget. By itself, the sandbox restricts attribute access but not time or memory.

The budget is counted in characters. Loop iterations, calls and container items are converted to that unit.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from typing_extensions import override

MAX_TEMPLATE_CHARACTERS = 2**26
MAX_TEMPLATE_STEPS = 100_000
MAX_NUMBER_BITS = 2**14
_ITEM_COST = 64  # A container item takes about as much memory as this many characters.
_STEP_COST = MAX_TEMPLATE_CHARACTERS // MAX_TEMPLATE_STEPS  # The cost of one loop iteration or call.
# Methods and filters whose result grows with an integer argument.
_SIZED_FUNCTIONS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "round", "tojson")
_SIZE_FILTER = "_account_for_size"
_ITERATION_FILTER = "_account_for_iterations"
_remaining_budget: ContextVar[int] = ContextVar("remaining_budget")


class TemplateLimitError(Exception):
    """Rendering a template exceeded its budget."""


def _consume_budget(cost: int) -> None:
    remaining = _remaining_budget.get() - max(0, cost)
    _remaining_budget.set(remaining)
    if remaining < 0:
        raise TemplateLimitError(
            f"it takes over {MAX_TEMPLATE_STEPS:,} steps or makes over {MAX_TEMPLATE_CHARACTERS:,} characters"
        )


def _account_for_size(value: Any) -> Any:
    """Consume budget for the recursive size of `value`, and return `value`."""
    if isinstance(value, str | bytes):
        _consume_budget(len(value))
    elif isinstance(value, list | tuple | dict):
        _consume_budget(_ITEM_COST * len(value))
        items = value.items() if isinstance(value, dict) else value
        for item in items:
            _account_for_size(item)
    return value


def _account_for_iterations(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _consume_budget(_STEP_COST)
        yield item


def _account_for_allocation(function_name: str, receiver: Any, arguments: list[Any]) -> None:
    """Consume budget before a call that could exhaust memory by itself.

    Args:
        function_name: The name of the method or filter.
        receiver: The method's `self`, or the filter's input.
        arguments: The other arguments.
    """
    if function_name in _SIZED_FUNCTIONS:
        sizes = [abs(argument) for argument in arguments if isinstance(argument, int)]
        _consume_budget(_ITEM_COST * sum(sizes))
    elif function_name == "format" and isinstance(receiver, str):
        # The width or the precision of each format specifier, as in `%10s`, `{:>10}` and `{:.10f}`.
        specifiers = re.findall(r"[%:][^\w\s]*(\d+)|\.(\d+)[a-z}]", receiver)
        _consume_budget(sum(int(width or precision) for width, precision in specifiers))
    elif function_name == "replace" and isinstance(receiver, str):
        strings = [argument for argument in arguments if isinstance(argument, str)]
        if len(strings) > 1:
            substring, replacement = strings[:2]
            _consume_budget(receiver.count(substring) * len(replacement))
    elif function_name == "join" and arguments:
        operand = arguments[0]  # The items for the method, and the separator for the filter.
        if isinstance(receiver, str | list) and isinstance(operand, str | list):
            _consume_budget(len(receiver) * len(operand))


def _account_for_repetition(left: Any, right: Any) -> None:
    """Consume budget before `left * right`, if it repeats a sequence."""
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, str | bytes | list | tuple) and hasattr(count, "__index__"):
            item_cost = 1 if isinstance(sequence, str) else _ITEM_COST
            _consume_budget(len(sequence) * int(count) * item_cost)
            return


def _check_integer_size(operator: str, left: int, right: int) -> None:
    """Raise `TemplateLimitError` if the estimated bit length of the result exceeds `MAX_NUMBER_BITS`."""
    bit_count = left.bit_length() + right.bit_length()
    if operator == "**":
        bit_count = (left.bit_length() - 1) * right
    if bit_count > MAX_NUMBER_BITS:
        raise TemplateLimitError(f"it makes a number of over {MAX_NUMBER_BITS:,} bits")


def _wrap_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of a Jinja filter that consumes budget."""
    input_index = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes such a filter its context first.

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        other_arguments = [*args[input_index + 1 :], *kwargs.values()]
        _account_for_allocation(name, args[input_index], other_arguments)
        return _account_for_size(function(*args, **kwargs))

    return call_filter


class _BudgetedEnvironment(ImmutableSandboxedEnvironment):
    """Consumes budget for operators and calls."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    @override
    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _check_integer_size(operator, left, right)
        elif operator == "*":
            _account_for_repetition(left, right)
        elif operator == "%":
            _account_for_allocation("format", left, [])
        return _account_for_size(super().call_binop(context, operator, left, right))

    @override
    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _consume_budget(_STEP_COST)
        if callable(function) and not isinstance(function, jinja2.Undefined):
            method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
            method_name = getattr(method, "__name__", "")
            receiver = getattr(method, "__self__", None)
            _account_for_allocation(method_name, receiver, [*args, *kwargs.values()])
        return _account_for_size(super().call(context, function, *args, **kwargs))


def _create_filter_node(name: str, node: Any) -> nodes.Filter:
    """Return the AST of the expression `node | name`."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _BudgetInstrumenter(NodeTransformer):
    """Wraps loop iterables, output and inline-built values of a template's AST in the filters that consume budget."""

    @override
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        is_tuple_literal = isinstance(node, nodes.Tuple) and node.ctx == "load"
        if isinstance(node, nodes.For):
            node.iter = _create_filter_node(_ITERATION_FILTER, node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_create_filter_node(_SIZE_FILTER, child) for child in node.nodes]
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict) or is_tuple_literal:
            return _create_filter_node(_SIZE_FILTER, node)
        return node


def _create_environment() -> _BudgetedEnvironment:
    # The optimizer, and filters that take no context, would fold constants at compile time, outside any budget.
    environment = _BudgetedEnvironment(undefined=jinja2.StrictUndefined, optimized=False)
    environment.globals.clear()  # A column may be named `range`.
    filters = {name: _wrap_filter(name, function) for name, function in environment.filters.items()}
    filters[_SIZE_FILTER] = jinja2.pass_context(lambda _, value: _account_for_size(value))
    filters[_ITERATION_FILTER] = jinja2.pass_context(lambda _, items: _account_for_iterations(items))
    environment.filters = filters
    return environment


_ENVIRONMENT = _create_environment()


class SandboxedTemplate:
    """A compiled Jinja template. `variable_names` are the variables that it reads."""

    def __init__(self, source: str) -> None:
        tree: Any = _BudgetInstrumenter().visit(_ENVIRONMENT.parse(source))
        tree.set_environment(_ENVIRONMENT)
        self.variable_names = frozenset(jinja2.meta.find_undeclared_variables(tree))
        self._template = _ENVIRONMENT.from_string(tree)

    def render(self, variables: dict[str, Any]) -> str:
        """Render the template with a new budget, and raise `TemplateLimitError` if that is exceeded."""
        _remaining_budget.set(MAX_TEMPLATE_CHARACTERS)
        return self._template.render(variables)
