"""Which length limit holds, where the checkpoint sets one and the user another."""

import pytest
import torch
from small_models import generator

from workbench.models.generation import decoding_of


@pytest.mark.parametrize(
    ("asked", "length"), [({}, 12), ({"max_length": 6}, 6), ({"max_length": 6, "max_new_tokens": 2}, 5)]
)
def test_a_limit_that_is_asked_for_overrules_the_checkpoints(asked, length):
    model, batch = generator("gpt2"), {"input_ids": torch.tensor([[5, 6, 7]])}
    model.generation_config.update(max_new_tokens=9, eos_token_id=None)
    decoding = decoding_of(model, asked)
    assert decoding.generate(model, batch).shape[1] == length
    assert decoding.new_tokens in (0, length - 3)
