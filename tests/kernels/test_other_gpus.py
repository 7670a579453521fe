"""Dense convolutions on the GPUs that the rest of the suite does not emulate.

Their plans follow the size of shared memory, and their copies the presence of TMA.
"""

import pytest

from tests import checks
from tests.support import BF16, F32

pytestmark = pytest.mark.host

# (batch, channels, length, width) and options.
LAYERS = {
    "many-channels": ((2, 520, 40, 3), dict(outs=24)),
    "many-taps": ((1, 16, 96, 70), dict(outs=48, padding=(35, 34))),
    "many-tiles": ((140, 32, 72, 3), dict(outs=40, padding=(1, 1))),
    "dilated": ((1, 16, 1200, 3), dict(outs=16, dilation=512, padding=(512, 512))),
    "strided": ((2, 24, 2000, 5), dict(outs=32, stride=4)),
    "one-channel": ((2, 1, 3000, 10), dict(outs=40, stride=5)),
    "one-out": ((14, 16, 704, 7), dict(outs=1, padding=(3, 3))),
}


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.emulates("8.0", "10.0 reversed")
def test_dense(layer, dtype, data_format):
    shape, options = LAYERS[layer]
    checks.conv1d(*shape, groups=1, dtype=dtype, data_format=data_format, **options)
