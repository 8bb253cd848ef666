import torch

from loggers import read_run
from loggers.charts.overlay import Overlay
from tests.support.training import Net, make_runner, probe, train


def test_a_live_run_shows_each_param_groups_own_plan():
    extra = [{"params": [torch.zeros(1, requires_grad=True)], "lr": 0.8**n} for n in range(1, 12)]
    model = Net()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "name": "head"}, *extra], lr=1)
    runner = make_runner(model=model, optimizer=optimizer, max_iters=20)
    runner.register_training_hooks(
        {"policy": "CosineAnnealing", "min_lr": 0.01}, log_config={"hooks": [{"type": "TextLoggerHook"}]}
    )
    records = probe(runner, "after_train_iter", lambda runner: read_run("work"))
    train(runner)

    def traces(record):
        overlay = Overlay.of_runs([record])
        return {trace.group: trace for trace in overlay.traces(overlay.panels()[0])[record.id]}

    live, done = traces(records[5]), traces(read_run("work"))
    assert list(live) == list(done) == [*(f"group_{n}" for n in range(1, 12)), "head"]
    for group, trace in live.items():
        assert [*trace.y, *trace.plan[1][1:]] == list(done[group].y)
