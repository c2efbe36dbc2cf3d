"""Origins, rescues and running statistics in models from the Hugging Face hub."""

import math

import peft
import pytest
import torch
import transformers
from fast_half import FastHalf
from flan_t5 import DEVICE, batches, load, loss_of, train
from helpers import step_on
from scalekeeper import GradScaler, TrainingFailed, keep_in_fp32, locate

SMALL, BASE = "google/flan-t5-small", "google/flan-t5-base"


def wo(*blocks):
    return {f"encoder.block.{n}.layer.1.DenseReluDense.wo" for n in blocks}


def in_fp16(function):
    with FastHalf(), torch.autocast(DEVICE, torch.float16):
        return function()


def skips(scaler):
    return scaler.metrics()["scalekeeper/skips"]


def test_flan_t5_small_trains_as_in_fp32(tmp_path):
    data, model = batches(SMALL, 100), load(SMALL)
    scaler = GradScaler(DEVICE, model=model, rescue=True)
    losses = train(model, scaler, data)
    assert wo(2, 6, 7) <= set(scaler.fp32_modules) and len(scaler.fp32_modules) <= 6
    assert skips(scaler) <= 8
    reference = train(load(SMALL), torch.amp.GradScaler(DEVICE, enabled=False), data)
    assert sum(reference[-20:]) < 0.7 * sum(reference[:20])
    assert sum(losses[-20:]) == pytest.approx(sum(reference[-20:]), rel=0.02)

    model.save_pretrained(tmp_path)
    saved = load(tmp_path).eval()
    keep_in_fp32(saved, scaler.fp32_modules)
    assert list(saved.state_dict()) == list(model.state_dict())
    assert in_fp16(lambda: loss_of(saved, data[0])) == in_fp16(
        lambda: loss_of(model.eval(), data[0])
    )


def test_flan_t5_base_trains():
    model = load(BASE)
    scaler = GradScaler(DEVICE, model=model, rescue=True)
    losses = train(model, scaler, batches(BASE, 2).repeat(5, 1, 1))
    assert 0 < len(scaler.fp32_modules) <= 8 and set(scaler.fp32_modules) & wo(1, 2, 8, 11)
    first = next(loss for loss in losses if math.isfinite(loss))
    assert sum(losses[-2:]) / 2 < 0.9 * first


def test_without_the_keyword_the_failure_names_the_module_and_the_keyword():
    model = load(SMALL)
    with pytest.raises(TrainingFailed, match="rescue=True") as caught:
        train(model, GradScaler(DEVICE, model=model, patience=2), batches(SMALL, 40))
    # The dropout after `wo` overflows if `wo` nearly does.
    assert caught.value.origin.module.startswith(
        tuple(f"encoder.block.{n}.layer.1." for n in (2, 6, 7))
    )
    assert "modeling_t5.py" in caught.value.origin.source


def test_under_lora_and_activation_checkpointing():
    model = load(SMALL)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q", "wo"]))
    data = batches(SMALL, 8)
    origin = in_fp16(lambda: locate(model, lambda: loss_of(model, data[0])))
    assert origin.module in {f"base_model.model.{name}.base_layer" for name in wo(2, 6, 7)}
    scaler = GradScaler(DEVICE, model=model, rescue=True)
    train(model, scaler, data)
    assert 0 < len(scaler.fp32_modules) <= 6 and skips(scaler) <= 6


def test_nothing_moves_in_t5_small():
    model = load("google-t5/t5-small")
    scaler = GradScaler(DEVICE, model=model, rescue=True)
    assert all(map(math.isfinite, train(model, scaler, batches("google-t5/t5-small", 8))))
    assert not scaler.fp32_modules


def test_nothing_moves_in_distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE).train()
    scaler = GradScaler(DEVICE, model=model, rescue=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    data = batches(name, 6)
    assert in_fp16(lambda: locate(model, lambda: model(data[0], labels=data[0]).loss)) is None
    for rows in data:
        with FastHalf():
            step_on(scaler, optimizer, in_fp16(lambda rows=rows: model(rows, labels=rows).loss))
    assert not scaler.fp32_modules and not scaler.last_step.skipped


def test_one_bad_batch_does_not_spoil_a_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    scaler = GradScaler(DEVICE, model=model.to(DEVICE).train())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    images, labels = torch.randn(2, 3, 64, 64, device=DEVICE), torch.arange(2, device=DEVICE)
    before = [buffer.clone() for buffer in model.buffers()]
    with FastHalf():
        step_on(scaler, optimizer, in_fp16(lambda: model(images * 1e6, labels=labels).loss))
    torch.testing.assert_close(list(model.buffers()), before, rtol=0, atol=0)
    assert model.eval()(images).logits.isfinite().all()
