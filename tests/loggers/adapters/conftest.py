import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def own_accelerator_state():
    """Accelerate keeps its settings for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
