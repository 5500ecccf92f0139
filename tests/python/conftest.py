"""The tests import `tensorite`, so run them where the wheel is installed. They need `requirements.txt` and PyTorch.

`WHEEL` names the wheel, for the tests that install it anew.
"""

import pytest
import tensorite

# With quantized weights, a cached prefix or a batch can change a reply by rounding.
SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct:f16"


@pytest.fixture(scope="session")
def model() -> tensorite.Model:
    return tensorite.Model(SMOLLM2)
