"""Copies between the host and a device."""

from unittest.mock import Mock

import pytest
import torch

from workbench.optimizations.packed import packing


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_copy_to_the_host_is_queued_only_if_it_is_then_waited_for(kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", stream := Mock())
    tensor = Mock(device=torch.device(kind), is_cuda=kind == "cuda")
    packing.on_host(tensor, None)
    assert tensor.to.call_args.kwargs["non_blocking"] == stream().synchronize.called == (kind == "cuda")


def test_a_copy_to_mps_ends_before_its_array_can_be_freed(monkeypatch):
    monkeypatch.setattr(packing, "pinned", pinned := Mock())
    packing.to_device(None, torch.device("mps"))
    assert not pinned().to.call_args.kwargs["non_blocking"]
