"""`accelerate`, and how one instance's `forward` enters recurra while its class stays as it is."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any, Self, TypeVar

from torch import nn

from recurra.compiler.torch_private import REPLICATE, calling_module
from recurra.nn.rnn_operators import call_with_scans

Model = TypeVar("Model", bound=nn.Module)
Wrapper = Callable[..., Any]  # (the class's function, module, *args, **kwargs); pickled by its name


def accelerate(model: Model) -> Model:
    """Run every `torch.nn.RNN`, `GRU` and `LSTM` in `model` as a compiled scan, and return `model`.

    It works in place. Each layer stays the same object of the same class, with its parameters and hooks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        if not isinstance(module, nn.RNNBase):
            continue
        if "forward" not in vars(module):
            wrap_forward(module, call_with_scans)
        elif not isinstance(module.forward, _WrappedMethod):
            warnings.warn(
                f"{name or 'The model'} is left as it is: its forward was replaced on the instance. "
                "Call accelerate before the code that replaces it.",
                stacklevel=2,
            )
    return model


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """`module.forward(...)` becomes `wrapper(type(module).forward, module, ...)`, in its copies too."""
    # A shallow copy takes the instance's attributes, and would otherwise run the original.
    _wrap(module, {"forward": wrapper, "__reduce_ex__": _reduce, REPLICATE: _replicate})


class _WrappedMethod(partial[Any]):
    """An instance's attribute that stands in for the class's bound method.

    A bound method would keep its module alive until the cycle collector runs. This keeps only the module's
    attributes, and leaves them when the module goes, so that a `forward` which outlives it still works.

    To `inspect`, and so to TorchScript, it is the bound method. To Dynamo it is a partial of the class's
    function: any other object would make it compile again for each instance.
    """

    __slots__ = ("_attributes", "_class", "_module", "_name", "_wrapper")

    def __new__(cls, module: nn.Module, name: str, wrapper: Wrapper) -> Self:
        return super().__new__(cls, getattr(type(module), name))

    def __init__(self, module: nn.Module, name: str, wrapper: Wrapper) -> None:
        self._name, self._wrapper, self._class, self._attributes = name, wrapper, type(module), vars(module)
        self._module = weakref.ref(module, partial(_unwrap, vars(module)))
        self.__module__, self.__doc__ = getattr(self.func, "__module__", __name__), self.func.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = calling_module()  # which is another one if code copied the `__dict__` by hand
        if module is None or vars(module).get(self._name) is not self:
            module = self.__self__
        return self._wrapper(getattr(type(module), self._name), module, *args, **kwargs)

    @property
    def args(self) -> tuple[nn.Module]:
        return (self.__self__,)

    @property
    def __self__(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = object.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    @property
    def __wrapped__(self) -> MethodType:
        module = self.__self__
        return MethodType(getattr(type(module), self._name), module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WrappedMethod, (self.__self__, self._name, self._wrapper)


def _wrap(module: Model, wrappers: Mapping[str, Wrapper]) -> Model:
    vars(module).update({name: _WrappedMethod(module, name, each) for name, each in wrappers.items()})
    return module


def _wrappers(attributes: Mapping[str, Any]) -> dict[str, Wrapper]:
    return {
        name: value._wrapper
        for name, value in attributes.items()
        if isinstance(value, _WrappedMethod) and value._name == name
    }


def _unwrap(attributes: dict[str, Any], _: object) -> None:
    for name in _wrappers(attributes):
        del attributes[name]


def _replicate(replicate: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
    return _wrap(replicate(module), _wrappers(vars(module)))


def _reduce(reduce: Callable[..., Any], module: nn.Module, protocol: int) -> tuple[Any, ...]:
    create, arguments, *rest = reduce(module, protocol)
    wrappers = _wrappers(vars(module))
    if rest and isinstance(rest[0], dict):
        rest[0] = {name: value for name, value in rest[0].items() if name not in wrappers}
    return _create, (create, arguments, wrappers), *rest


def _create(create: Callable[..., nn.Module], arguments: Any, wrappers: Mapping[str, Wrapper]) -> nn.Module:
    return _wrap(create(*arguments), wrappers)
