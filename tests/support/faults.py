"""Faults that optimizations really have, and honest variants, as functions for `compare`."""

import torch
from transformers import GenerationMixin
from transformers.pytorch_utils import Conv1D

import workbench as wb
from workbench.models.anatomy import ANATOMY
from workbench.models.anatomy.lowering import decoder_of, encoder_of
from workbench.models.generation.settings import prompt_length
from workbench.runtime.ops import Linear, Positions, of_kind


def zeros(model):
    return _changing(model, outputs=torch.zeros_like)


def dropped_mask(model):
    return _changing(model, mask=torch.ones_like)


def wrong_mask(model):
    """Each row gets its neighbour's."""
    return _changing(model, mask=lambda mask: mask.roll(1, 0))


def missing_block(model):
    """The middle layer has no feed-forward block."""
    layers = _stack(model).layers
    down = of_kind(Linear, layers[len(layers) // 2])[-1]
    for part in (down.weight, down.bias):
        if part is not None:
            part.zero_()
    return model


def one_wrong_row(model):
    """The first row of a batch gets the answer that is least like its own."""

    def swap(value):
        farthest = (value - value[0]).float().reshape(len(value), -1).norm(dim=1).argmax()
        return torch.cat([value[farthest][None], value[1:]])

    return _changing(model, outputs=swap)


def one_wrong_output(model):
    """Only the last output is wrong, and the task's metric may not read it."""
    return _changing(model, outputs=lambda value: value.flip(-1), only_last=True)


def shifted_position(model):
    table = _stack(model).find(Positions).weight
    table.copy_(table.roll(-1, 0))
    return model


def constant_answer(model):
    """The commonest one, so that it is often right."""

    def constant(value):
        if not value.is_floating_point():
            return value[:1].expand_as(value)
        return value.flatten(0, max(0, value.ndim - 2)).median(dim=0).values.expand_as(value)

    return _changing(model, outputs=constant)


def reused_buffer(model):
    """As with I/O binding, each call writes its answer into the buffer of its shape."""
    buffers = {}

    def in_buffer(value):
        return buffers.setdefault(value.shape, value.clone()).copy_(value)

    if not model.can_generate():
        return _changing(model, outputs=in_buffer)
    model.generate = lambda **batch: in_buffer(GenerationMixin.generate(model, **batch))
    return model


def past_token(cut):
    """Faults that leave the first `cut` tokens of every input alone, or nearly."""

    def with_tail(change):
        return lambda value: torch.cat([value[:, :cut], change(value[:, cut:])], dim=1) if value.ndim > 2 else value

    def zeroed_tail(model):
        return _changing(model, outputs=with_tail(torch.zeros_like))

    def misplaced_tail(model):
        return _changing(model, outputs=with_tail(lambda tail: tail.roll(1, 1)))

    def unread_tail(model):
        return _changing(model, mask=lambda mask: mask * (torch.arange(mask.shape[1], device=mask.device) < cut))

    return zeroed_tail, misplaced_tail, unread_tail


def faults_for(subject, cut=None):
    """Those that can happen to this model. `cut` is a length that a few of the inputs pass."""
    task, model = subject.task, subject.model
    found = [zeros, missing_block, one_wrong_row, constant_answer, reused_buffer]
    if cut and task.takes_text and not task.generates:
        found += past_token(cut)[2 if task.pools or len(task.outputs) > 1 else 0 :]
    found += [dropped_mask, wrong_mask] if task.takes_text else []
    found += [shifted_position] if _stack(model).find(Positions) else []
    has_several = len(task.outputs) > 1 or (not task.has_head and getattr(model, "pooler", None) is not None)
    return found + ([one_wrong_output] if has_several else [])


def as_lossy(fault):
    """The fault, hidden in a lossy precision."""

    def variant(model):
        return fault(int8_weights(model))

    variant.__name__ = fault.__name__
    return wb.lossy(variant)


def int8_weights(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings():
            step = module.weight.abs().amax(dim=int(isinstance(module, torch.nn.Linear)), keepdim=True) / 127
            module.weight.copy_((module.weight / step).round().nan_to_num() * step)
    return model


def in_bfloat16(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):  # the first to see audio
            module.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    return model.bfloat16()


def eager_attention(model):
    """The same arithmetic, rounded at other places."""
    model.set_attn_implementation("eager")
    return model


def _stack(model):
    return decoder_of(model) if model.can_generate() and ANATOMY[model.config.model_type].decoder else encoder_of(model)


def _changing(model, outputs=lambda value: value, mask=lambda mask: mask, only_last=False):
    """A generator's output is what follows its prompt."""

    def masked(batch):
        return {name: mask(value) if name == "attention_mask" else value for name, value in batch.items()}

    def generate(**batch):
        tokens, prompt = GenerationMixin.generate(model, **masked(batch)), prompt_length(model, batch)
        return torch.cat([tokens[:, :prompt], outputs(tokens[:, prompt:])], dim=1)

    def forward(**batch):
        output = type(model).forward(model, **masked(batch))
        names = [name for name, value in output.items() if isinstance(value, torch.Tensor)]
        for name in names[-1:] if only_last else names:
            output[name] = outputs(output[name])
        return output

    setattr(model, *(("generate", generate) if model.can_generate() else ("forward", forward)))
    return model
