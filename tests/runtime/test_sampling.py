"""Sampling draws from the distribution that transformers' warpers leave."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from workbench.runtime.search.sampling import Sampling


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(1.0, 0, 1, 0), (0.6, 20, 0.9, 0), (2.0, 0, 0.5, 0), (1.0, 90, 1, 0.1)]
)
def test_its_distribution_and_its_draws(temperature, top_k, top_p, min_p):
    scores = (2 * np.random.default_rng(0).normal(size=60)).astype(np.float32)
    scores[::7], warped = -np.inf, torch.from_numpy(scores)[None]
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 60), TopPLogitsWarper(top_p)
    for warper in (*warpers, MinPLogitsWarper(min_p)):
        warped = warper(None, warped)
    sampling, expected, random = (
        Sampling(temperature, top_k, top_p, min_p),
        warped.softmax(1)[0],
        np.random.default_rng(1),
    )
    np.testing.assert_allclose(np.bincount(*sampling.distribution(scores), 60), expected, atol=1e-6)
    drawn = np.bincount([sampling.draw(scores, random) for _ in range(2000)], minlength=60)
    np.testing.assert_allclose(drawn / 2000, expected, atol=0.03)


@pytest.mark.parametrize(
    "wrong", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 1.5}, {"top_p": 2}, {"seed": "a"}]
)
def test_bad_options_are_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        Sampling(**wrong)
