from types import SimpleNamespace

import pynvml

from loggers.courier import system


def test_a_gpu_query_that_is_refused_costs_that_figure_alone(mocker):
    def utilisation(device):
        if device == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=50)

    mocker.patch.multiple(
        pynvml,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUtilizationRates=utilisation,
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=1 << 20),
    )
    refused, notices = set(), []
    for _ in range(2):
        values = system._sample_gpus(pynvml, refused, notices.append)
        assert values == {"gpu0_memory_mb": 1, "gpu1_percent": 50, "gpu1_memory_mb": 1}
    assert ["without gpu0_percent" in str(each) for each in notices] == [True]
