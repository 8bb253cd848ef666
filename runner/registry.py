"""Building objects from `dict(type=..., ...)` configs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, overload

from loggers.errors import ArgumentError
from runner.arguments import argument_names, check, mapping, one_of, reject_unknown, takes_no_other_arguments

Factory = TypeVar("Factory", bound=Callable[..., Any])


def construct(factory: Callable[..., Any], arguments: Mapping[str, Any], label: str | None = None) -> Any:
    """Call `factory`, turning Python's complaints about the arguments into advice."""
    try:
        return factory(**arguments)
    except TypeError as error:
        label = label or factory.__name__
        parameters = inspect.signature(factory).parameters.values()
        if takes_no_other_arguments(factory):
            reject_unknown(label, arguments, argument_names(factory))
        required = [p.name for p in parameters if p.default is p.empty and p.name in argument_names(factory)]
        if missing := " and ".join(repr(name) for name in required if name not in arguments):
            raise ArgumentError(f"{label} needs {missing}. Add it to the config.") from error
        raise


class Registry:
    """Classes by name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module_dict: dict[str, Any] = {}

    def __contains__(self, key: object) -> bool:
        return key in self.module_dict

    def __iter__(self) -> Iterator[str]:
        return iter(self.module_dict)

    def __len__(self) -> int:
        return len(self.module_dict)

    def get(self, key: str) -> Any:
        return self.module_dict.get(key)

    @overload
    def register_module(self, name: str | None = ..., force: bool = ...) -> Callable[[Factory], Factory]: ...

    @overload
    def register_module(self, name: str | None = ..., force: bool = ..., *, module: Factory) -> Factory: ...

    def register_module(self, name: str | None = None, force: bool = False, module: Any = None) -> Any:
        """Add `module` or, without one, return a decorator that does."""
        check(name is None or isinstance(name, str), "Write @register_module() with its parentheses.")

        def add(factory: Factory) -> Factory:
            key = name or factory.__name__
            check(
                force or key not in self,
                f"A {self.name} named {key!r} is already registered. Pass force=True to replace it.",
            )
            self.module_dict[key] = factory
            return factory

        return add if module is None else add(module)

    def lookup(self, kind: Any) -> Any:
        """The class that a config's `type` stands for."""
        if callable(kind):
            return kind
        exact = self.get(kind) if isinstance(kind, str) else None
        return exact or self.module_dict[one_of(self.name, kind, self.module_dict)]

    def build(self, cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> Any:
        arguments = {**(default_args or {}), **mapping(f"The {self.name}'s config", cfg)}
        check("type" in arguments, f"The {self.name}'s config needs a 'type'; it has only {list(cfg)}.")
        return construct(self.lookup(arguments.pop("type")), arguments)


HOOKS = Registry("hook")
RUNNERS = Registry("runner")
RUNNER_BUILDERS = Registry("runner constructor")
OPTIMIZERS = Registry("optimizer")
OPTIMIZER_BUILDERS = Registry("optimizer constructor")


@RUNNER_BUILDERS.register_module()
class DefaultRunnerConstructor:
    def __init__(self, runner_cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> None:
        self.runner_cfg = runner_cfg
        self.default_args = default_args

    def __call__(self) -> Any:
        return RUNNERS.build(self.runner_cfg, self.default_args)


def build_runner(cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> Any:
    runner_cfg = mapping("The runner's config", cfg)
    constructor = RUNNER_BUILDERS.lookup(runner_cfg.pop("constructor", "DefaultRunnerConstructor"))
    return constructor(runner_cfg=runner_cfg, default_args=default_args)()


def obj_from_dict(
    info: Mapping[str, Any], parent: object = None, default_args: Mapping[str, Any] | None = None
) -> Any:
    """Build `info`, whose `type` is a class or the name of one in `parent`, such as `torch.optim`."""
    registry = Registry("type")
    registry.module_dict = {name: getattr(parent, name) for name in dir(parent) if not name.startswith("_")}
    return registry.build(info, default_args)
