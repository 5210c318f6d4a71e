import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
