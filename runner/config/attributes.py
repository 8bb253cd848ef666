"""A dict whose keys can be read as attributes, as mmcv's configs can."""

from __future__ import annotations

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import yaml

from loggers.errors import suggest


class ConfigDict(dict[Any, Any]):
    """It is dumped and pickled as a plain mapping, so that checkpoints and YAML files open without us."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name!r}. {suggest(name, map(str, self))}")
        return self[name]

    __setattr__ = dict.__setitem__

    def copy(self) -> ConfigDict:
        return ConfigDict(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> ConfigDict:
        return ConfigDict(deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `weights_only=True` refuses `dict` here


for _representer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
    _representer.add_representer(ConfigDict, yaml.representer.SafeRepresenter.represent_dict)
