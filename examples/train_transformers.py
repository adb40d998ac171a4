"""A tiny GPT-2 learns to count under Hugging Face's Trainer, and one callback tells Trainbeat about it.

pip install transformers accelerate torch ./client
python examples/train_transformers.py
"""

import tempfile
from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from trainbeat.transformers import TrainbeatCallback


def counting_trainer(folder: str, callbacks: list[Any], **arguments: Any) -> Trainer:
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [[(start + offset) % 32 for offset in range(8)] for start in range(64)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    usual = {"max_steps": 10_000, "learning_rate": 0.01, "logging_steps": 10, "eval_steps": 50, "save_steps": 200}
    args = TrainingArguments(folder, eval_strategy="steps", report_to=[], use_cpu=True, **(usual | arguments))
    return Trainer(GPT2LMHeadModel(config), args, train_dataset=data, eval_dataset=data[:16], callbacks=callbacks)


if __name__ == "__main__":
    target = {"metric": "eval_loss", "mode": "min", "value": 0.01, "action": "stop"}
    with tempfile.TemporaryDirectory() as folder:
        counting_trainer(folder, [TrainbeatCallback("counting", rules={"target": target})]).train()
