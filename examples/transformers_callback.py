"""Fine-tunes distilgpt2 on Python's own help texts, and reports real tokens a second."""

import argparse
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from otel_steptime.integrations.transformers import StepTimeCallback

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
steps = parser.parse_args().steps

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [p for text in topics.values() for p in text.split("\n\n") if len(p) > 40][:500]
Trainer(
    AutoModelForCausalLM.from_pretrained(MODEL),
    TrainingArguments(
        "runs/distilgpt2",
        max_steps=steps,
        per_device_train_batch_size=4,
        logging_steps=10,
        save_strategy="no",
    ),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(p, truncation=True, max_length=64) for p in paragraphs],
    callbacks=[StepTimeCallback()],
).train()
