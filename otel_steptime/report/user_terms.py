"""Says a fix in the terms of whatever runs the user's loop: PyTorch, Lightning or Transformers."""

from __future__ import annotations

from otel_steptime.aggregate.totals import Totals

TRAINER = (
    "trainer"  # the name of the monitor that says which trainer ran, and which arguments it has
)
# For each setting: the arguments of `TrainingArguments` that have set it, the newest first.
TRANSFORMERS_ARGUMENTS = {
    "workers": ("dataloader_num_workers={}",),
    "persistent_workers": ("dataloader_persistent_workers=True",),
    "pin_memory": ("dataloader_pin_memory=True",),
    "fused_optimizer": ('optim="adamw_torch_fused"',),
    "no_recomputation": ("gradient_checkpointing=False",),
    "tf32": ("tf32=True",),
    "bf16": ("bf16=True",),
    "compile": ("torch_compile=True",),
    "group_by_length": ('train_sampling_strategy="group_by_length"', "group_by_length=True"),
    "eval_batch_size": ("per_device_eval_batch_size={}",),
    "validate_less": ("eval_steps",),
    "save_less": ("save_steps",),
    "all_weights_used": ("ddp_find_unused_parameters=False",),
}
_LIGHTNING = {
    "bf16": 'Trainer(precision="bf16-mixed")',
    "cudnn_benchmark": "Trainer(benchmark=True)",
    "no_anomaly_mode": "Trainer(detect_anomaly=False)",
    "no_profiler": "Trainer(profiler=None)",
    "validate_less": "Trainer(check_val_every_n_epoch, val_check_interval)",
    "save_less": "ModelCheckpoint(every_n_epochs, every_n_train_steps)",
    "all_weights_used": 'Trainer(strategy="ddp")',
}
_PYTORCH = {
    "workers": "DataLoader(..., num_workers={})",
    "persistent_workers": "DataLoader(..., persistent_workers=True)",
    "pin_memory": "DataLoader(..., pin_memory=True)",
    "fused_optimizer": "{}(..., fused=True)",
    "channels_last": "model.to(memory_format=torch.channels_last)",
    "tf32": 'torch.set_float32_matmul_precision("high")',
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = True",
    "bf16": 'with torch.autocast("{}", torch.bfloat16):',
    "compile": "model.compile()",
    "threads": "torch.set_num_threads({})",
    "eval_batch_size": "DataLoader(..., batch_size={})",
    "no_anomaly_mode": "torch.autograd.set_detect_anomaly(False)",
    "all_weights_used": "DistributedDataParallel(..., find_unused_parameters=False)",
}


def code_for(setting: str, totals: Totals, value: object = "") -> str | None:
    """Return the code that changes this setting in the user's job, or None if we know of none."""
    trainer = totals.monitors.get(TRAINER, {})
    return code_under(trainer.get("name"), trainer.get("arguments", ()), setting, value)


def code_under(
    trainer: str | None, arguments: list[str], setting: str, value: object
) -> str | None:
    """Return the code for a setting, given the trainer's name and the arguments that it has."""
    # `optim` can only choose among the optimizers that the trainer makes itself.
    if trainer == "transformers" and (setting != "fused_optimizer" or value == "AdamW"):
        for argument in TRANSFORMERS_ARGUMENTS.get(setting, ()):
            if argument.partition("=")[0] in arguments:
                return f"TrainingArguments({argument.format(value)})"
    if trainer == "transformers" and setting == "keep_less_in_validation":
        return "Trainer(preprocess_logits_for_metrics=...)"
    if trainer == "lightning" and setting in _LIGHTNING:
        return _LIGHTNING[setting]
    return _PYTORCH[setting].format(value) if setting in _PYTORCH else None


def quoted(setting: str, totals: Totals, value: object = "") -> str:
    return f"`{code_for(setting, totals, value)}`"


def hint(setting: str, totals: Totals) -> str:
    """Return a sentence that names the trainer's setting for a piece of advice, if it has one."""
    code = code_for(setting, totals)
    return f" See `{code}`." if code else ""
