"""Training by mmengine's `param_scheduler`: a scheduler's config, a list of them, or a dict of those by optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loggers.errors import ArgumentError
from runner.arguments import argument_names, check, mapping, number, one_of, reject_unknown, whole_number
from runner.hooks.lr_updater import LrUpdaterHook
from runner.hooks.momentum_updater import MomentumUpdaterHook
from runner.param_groups import by_name, named_optimizers
from runner.registry import construct
from runner.schedules.compound import Compound, Placed
from runner.schedules.stages import STAGES, Window
from runner.schedules.timeline import Timeline
from runner.schedules.updater import ScheduleHook

_PARAMS = {"LR": "lr", "Momentum": "momentum", "WeightDecay": "weight_decay", "ParamScheduler": None}
_TYPES = {kind + suffix: (kind, param) for kind in STAGES for suffix, param in _PARAMS.items()}
_COMMON = ("begin", "end", "by_epoch", "convert_to_iter_based", "verbose", "last_step")
_ALL = ""
"""In place of an optimizer's name."""


class _Scheduler:
    """One checked config, which a run's length turns into a stage."""

    def __init__(self, config: Any) -> None:
        self.arguments = arguments = mapping("Each scheduler", config)
        arguments.pop("_scope_", None)
        check("type" in arguments, f"Each scheduler needs a 'type'; one has only {list(arguments)}.")
        self.name = _type_name(arguments.pop("type"))
        check(
            "plateau" not in self.name.lower(),
            f"{self.name} depends on the run's results. Use ParamSchedulerHook('ReduceLROnPlateau').",
        )
        kind, param = _TYPES[one_of("scheduler type", self.name, _TYPES)]
        self.param, self._make = param or arguments.pop("param_name", None), STAGES[kind]
        check(self.param, f"{self.name} needs a param_name.")
        reject_unknown(self.name, arguments, argument_names(self._make) - {"window"} | {*_COMMON})
        check(arguments.get("last_step", -1) == -1, "Leave last_step out: a resume finds its own place.")
        for flag in ("by_epoch", "convert_to_iter_based"):
            check(arguments.get(flag) in (None, True, False), f"{flag} must be True or False.")
        self.in_epochs = bool(arguments.get("by_epoch", True))
        self.converted = bool(arguments.get("convert_to_iter_based"))
        check(self.in_epochs or not self.converted, "convert_to_iter_based needs by_epoch=True.")
        self.by_epoch = self.in_epochs and not self.converted

    def place(self, timeline: Timeline) -> tuple[Placed, list[str]]:
        # To mmengine, a run that counts iterations is one long epoch.
        epochs = timeline.total_epochs if timeline.by_epoch else 1
        begin, end = self.arguments.get("begin", 0), self.arguments.get("end")
        if end is None:
            end = epochs if self.in_epochs else timeline.total_steps
            check(end is not None, f"{self.name} needs an end, since a train loader has no length.")
        if self.converted:
            check(
                timeline.steps_per_epoch, "convert_to_iter_based needs an epoch's length, which is unknown."
            )
            stretch = timeline.steps_per_epoch or 1
            window = Window(
                int(number("begin", begin, 0) * stretch), int(number("end", end, 0) * stretch), stretch
            )
        else:
            window = Window(whole_number("begin", begin, 0), whole_number("end", end, 0))
        check(window.length > 0, f"{self.name} has end={end}, which must be later than begin={begin}.")
        own = {name: value for name, value in self.arguments.items() if name not in _COMMON}
        stage = construct(self._make, {"window": window, **own}, self.name)
        total = epochs if self.by_epoch else timeline.total_steps
        if self.by_epoch and not timeline.by_epoch:
            warnings = ["It counts epochs, so it never steps in a run of iterations. Set by_epoch=False."]
        elif total is not None and window.begin >= total:
            warnings = [f"It has begin={begin}, and the run ends before that."]
        else:
            warnings = stage.review(min(window.end, total or window.end) - window.begin)
            if stage.warms_up and total is not None and window.end > total:
                warnings.append("The warm-up outlasts the run.")
        return Placed(stage, window, self.by_epoch), [f"{self.name}: {warning}" for warning in warnings]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.arguments.items())})"


def _type_name(kind: Any) -> str:
    """Without its scope, as in `mmdet.QuadraticWarmupLR`."""
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


class _ListHook(ScheduleHook):
    def __init__(self, schedulers: Mapping[str, list[_Scheduler]]) -> None:
        super().__init__()  # type: ignore[call-arg]  # The LR's or the momentum's hook comes next.
        self._schedulers = schedulers
        self._curves: dict[str, Compound] = {}
        self._warmup_steps = 0

    def bind(self, runner: Any) -> list[str]:
        timeline, self._curves, self._warmup_steps = runner.timeline, {}, 0
        names = named_optimizers(runner.optimizer).keys()
        for name in self._schedulers.keys() - {_ALL}:
            check(name in names, f"There are schedulers for {name!r}, and no optimizer of that name.")
        units = {one.by_epoch for row in self._schedulers.values() for one in row}
        self.by_epoch = timeline.by_epoch and False not in units
        check(
            len(units) < 2 or timeline.total_steps is not None,
            "Schedulers by epoch and by iteration can only be mixed if the train loader has a length.",
        )
        warnings: dict[str, None] = {}
        for name in names:
            stages: list[Placed] = []
            base = None
            for scheduler in self._schedulers.get(name, self._schedulers.get(_ALL, [])):
                placed, found = scheduler.place(timeline)
                warnings |= dict.fromkeys(found)
                if (
                    placed.stage.warms_up
                    and placed.window.begin == 0
                    and timeline.by_epoch >= placed.by_epoch
                ):
                    end = timeline.steps_before(placed.window.end) if placed.by_epoch else placed.window.end
                    self._warmup_steps = max(self._warmup_steps, end)
                base = base if placed.stage.own_base is None else placed.stage.own_base
                stages.append(placed._replace(base=base))
            # Where only epochs count they are the steps, and in a run of iterations no epoch ends.
            starts = int if self.by_epoch else timeline.steps_before if timeline.by_epoch else _never
            self._curves[name] = Compound(stages, starts)
        self.curve = next(iter(self._curves.values()), None)
        return [*warnings, *super().bind(runner)]

    @property
    def warmup_steps(self) -> int:
        return self._warmup_steps

    def regular_values(self, runner: Any) -> Any:
        step, total = self.progress(runner)
        rows = {}
        for name, bases in by_name(self.bases).items():
            values = {base: self._curves[name](base, step, total) for base in set(bases)}
            rows[name] = [values[base] for base in bases]
        return rows if isinstance(self.bases, dict) else rows[""]

    def describe(self) -> str:
        lists = (f"{name} {row}".strip() for name, row in self._schedulers.items())
        return f"{self.tag}: {'; '.join(lists)}"


def _never(epoch: int) -> int:
    return epoch * 2**62


class _LrListHook(_ListHook, LrUpdaterHook):
    pass


class _MomentumListHook(_ListHook, MomentumUpdaterHook):
    pass


def is_scheduler_list(config: Any) -> bool:
    """Whether `config` is a `param_scheduler`, rather than an `lr_config`."""
    if not isinstance(config, Mapping):
        return isinstance(config, list | tuple)
    if "type" in config:
        return _type_name(config["type"]).lower().endswith(("lr", "momentum", "paramscheduler"))
    return bool(config) and "policy" not in config and all(map(_holds_configs, config.values()))


def _holds_configs(value: Any) -> bool:
    return all(isinstance(one, Mapping) for one in (value if isinstance(value, list | tuple) else [value]))


def build_list_hooks(
    config: Any, *, skipped: list[str] | None = None
) -> tuple[ScheduleHook, ScheduleHook | None]:
    """The hooks for the LR and the momentum. A scheduler of anything else is an error, or is named in `skipped`."""
    lists = config if isinstance(config, Mapping) and "type" not in config else {_ALL: config}
    by_param: dict[str, dict[str, list[_Scheduler]]] = {"lr": {}, "momentum": {}}
    for name, row in lists.items():
        for scheduler in map(_Scheduler, row if isinstance(row, list | tuple) else [row]):
            if scheduler.param in by_param:
                by_param[scheduler.param].setdefault(name, []).append(scheduler)
            elif skipped is None:
                raise ArgumentError(f"Only lr and momentum can be scheduled, not {scheduler.param!r}.")
            else:
                skipped.append(scheduler.param)
    return _LrListHook(by_param["lr"]), _MomentumListHook(by_param["momentum"]) if by_param[
        "momentum"
    ] else None
