"""The selector's picks, against the times that were measured on an H100."""

import functools

import numpy as np
import pytest

from bench.tuning import data, fit
from jax_ops._conv.xla_rates import RATES

records = functools.cache(data.load)


@pytest.mark.parametrize("is_depthwise", [False, True])
def test_little_time_is_lost_on_layers_held_out_of_the_fit(is_depthwise):
    losses = fit.losses(
        record
        for record in records()
        if record.layer.is_held_out
        and record.layer.is_depthwise == is_depthwise
        and len(record.us) > 1
    )
    assert len(losses) > 400
    assert fit.geometric_mean(losses) < 1.03
    assert sum(loss > 1.25 for loss in losses) < 0.03 * len(losses)


def test_no_layer_of_the_benchmark_gets_a_poor_plan():
    passes = "fprop", "fprop, saving", "backward"
    own = [r for r in records() if not r.layer.is_random and r.call in passes]
    assert max(fit.losses(own)) < 1.12


def test_little_time_is_lost_to_the_wrong_side():
    losses = fit.side_losses(records(), list(zip(*RATES.values(), strict=True)))
    assert len(losses) > 100
    assert fit.geometric_mean(losses) < 1.02


def test_a_fit_finds_the_rates_that_made_the_times():
    counts = np.random.default_rng(0).uniform(0, 1, (200, 3))
    found = fit.fitted(counts.dot, np.arange(200) // 4, counts @ [2, 5, 9], np.ones(200), [3, 3, 3])
    np.testing.assert_allclose(found, [2, 5, 9], rtol=0.02)
