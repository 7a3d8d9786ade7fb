"""Steps through the syntax tree of TorchScript code, which is a graph written as a small part of Python.

No name in it is looked up in Python. It reaches its own classes and functions, the modules' attributes, and what
`functions.py` lists.
"""

import ast
import math
import operator
from collections import namedtuple
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cimc.frontend.export_graph import Unsupported
from cimc.frontend.torchscript import functions
from cimc.frontend.torchscript.archive import Code, Member
from cimc.frontend.torchscript.functions import Number, plain

Scope = dict[str, Any]

_MOST_STEPS = 10**6  # statements in one call of the model; a loop that never ends must not hang the compile
_NAMESPACES = ("torch.", "ops.aten.", "ops.prim.")
_TYPES: dict[str, Any] = {
    "Tensor": Tensor | Number,
    "int": int | torch.SymInt,
    "float": float | torch.SymFloat,
    "bool": bool,
    "str": str,
    "NoneType": type(None),
    "List": list,
    "Tuple": tuple,
    "Dict": dict,
}
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "int": lambda value: torch.sym_int(plain(value)),
    "float": lambda value: torch.sym_float(plain(value)),
    "bool": lambda value: bool(plain(value)),
    "str": str,
    "range": range,
    "print": lambda *_: None,
}


@dataclass(frozen=True)
class Name:
    """A dotted name that does not start at a variable."""

    text: str


@dataclass
class Instance:
    """An object of one of the file's classes that is no module."""

    class_name: str
    attributes: dict[str, Any] = field(default_factory=dict)


class Scripted:
    """What the interpreter needs of a module."""

    class_name: str

    def attribute(self, name: str) -> Any:
        raise NotImplementedError


@dataclass
class Interpreter:
    """For one call of a model."""

    code: Code
    model: Scripted
    constants: Scripted  # whose attributes c0, c1, ... are the file's constant tensors
    training: bool
    steps: int = 0

    def run(self, function: ast.FunctionDef, /, *args: Any, **kwargs: Any) -> Any:
        names = [parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)]
        defaults = zip(reversed(names), reversed(function.args.defaults), strict=False)
        scope = {name: self._value(default, {}) for name, default in defaults}
        scope |= dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or scope.keys() != set(names):
            raise TypeError(f"{function.name} takes the arguments {', '.join(names)}")
        *body, last = function.body  # torch turns every early return into a branch
        if not isinstance(last, ast.Return) or last.value is None:
            raise Unsupported(f"a function {function.name} that does not end in a return")
        self._block(body, scope)
        return self._value(last.value, scope)

    def _block(self, statements: Iterable[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise Unsupported(f"a loop of more than {_MOST_STEPS:,} steps")
            self._statement(statement, scope)

    def _statement(self, statement: ast.stmt, scope: Scope) -> None:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.If(test, body, otherwise):
                self._block(body if self._value(test, scope) else otherwise, scope)
            case ast.For(target, items, body):
                for item in self._value(items, scope):
                    self._assign(target, item, scope)
                    self._block(body, scope)
            case ast.While(test, body):
                while self._value(test, scope):
                    self._block(body, scope)
            case ast.With([ast.withitem(manager)], body):  # others, such as autocast and profiling, change no result
                stops_gradients = self._value(manager, scope).class_name.endswith(".no_grad")
                with torch.no_grad() if stops_gradients else nullcontext():
                    self._block(body, scope)
            case ast.Pass():
                pass
            case _:
                raise Unsupported(f"the statement `{ast.unparse(statement)[:60]}`")

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                for part, item in zip(targets, value, strict=True):
                    self._assign(part, item, scope)
            case ast.Attribute(owner, name) if isinstance(instance := self._value(owner, scope), Instance):
                instance.attributes[name] = value
            case _:
                raise Unsupported(f"a change of {ast.unparse(target)} as it runs")

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return scope.get(
                    name, {"inf": math.inf, "nan": math.nan, "CONSTANTS": self.constants}.get(name, Name(name))
                )
            case ast.List(items):
                return [self._value(item, scope) for item in items]
            case ast.Tuple(items):
                return tuple(self._value(item, scope) for item in items)
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return {self._value(key, scope): self._value(value, scope) for key, value in pairs if key}
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand, scope)
            case ast.Subscript(items, index):
                return operator.getitem(self._value(items, scope), self._value(index, scope))
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Call(ast.Name("annotate"), [kind, value]):
                return self._annotated(ast.unparse(kind), self._value(value, scope))
            case ast.Call(ast.Name("unchecked_cast"), [_, value]):
                return self._value(value, scope)
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Name("isinstance"), [value, kinds]):
                return self._is_instance(self._value(value, scope), kinds)
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return self._attribute(self._value(owner, scope), name)
            case ast.Call(function, arguments, keywords):
                args = [self._value(argument, scope) for argument in arguments]
                kwargs = {str(keyword.arg): self._value(keyword.value, scope) for keyword in keywords}
                return self._call(self._value(function, scope), args, kwargs)
        raise Unsupported(f"the expression `{ast.unparse(node)[:60]}`")

    @staticmethod
    def _annotated(kind: str, value: Any) -> Any:
        """It also turns a tensor without axes into a number."""
        if kind not in ("number", "int", "float"):
            return value
        return value.item() if isinstance(value, Tensor) else plain(value)

    def _is_instance(self, value: Any, kinds: ast.expr) -> bool:
        if isinstance(kinds, ast.Tuple):
            return any(self._is_instance(value, kind) for kind in kinds.elts)
        name = ast.unparse(kinds).partition("[")[0]
        return isinstance(value, _TYPES[name]) if name in _TYPES else getattr(value, "class_name", None) == name

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Name) and self.code.base(owner.text) == "Enum":
            return Member(self.code.class_value(owner.text, name))
        if isinstance(owner, Name):
            return Name(f"{owner.text}.{name}")
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if not isinstance(owner, Scripted | Instance):
            raise Unsupported(f"a use of the attribute {name} of a {type(owner).__name__}")
        if owner is not self.constants and (method := self.code.method(owner.class_name, name)):
            if callable(owner) and owner is not self.model:  # so that the capture knows which operators are its own
                return _Method(partial(owner, self, method))
            return _Method(partial(self.run, method, owner))
        return owner.attributes[name] if isinstance(owner, Instance) else owner.attribute(name)

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, _Method):
            return function.bound(*args, **kwargs)
        name = function.text if isinstance(function, Name) else type(function).__name__
        namespace, _, last = name.rpartition(".")
        if name in _BUILT_IN:
            return _BUILT_IN[name](*args)
        if f"{namespace}." in _NAMESPACES:
            return functions.call(last, args, kwargs, self.training)
        if last == "__new__" and namespace in self.code.definitions:
            return Instance(namespace)
        match self.code.definitions.get(name):
            case ast.FunctionDef() as definition:
                return self.run(definition, *args, **kwargs)
            case ast.ClassDef(bases=[ast.Name("NamedTuple")], body=members):
                fields = [ast.unparse(member.target) for member in members if isinstance(member, ast.AnnAssign)]
                return namedtuple("Result", fields, rename=True)(*args, **kwargs)
        raise Unsupported(f"a call of {name}")


@dataclass(frozen=True)
class _Method:
    bound: Callable[..., Any]
