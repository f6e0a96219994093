"""Generate text with distilgpt2 greedily, by beams and by sampling, then fine-tune it with `Trainer`."""

import tempfile

from material import show
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
prompt = tokenizer("The lighthouse keeper opened the door and", return_tensors="pt")
for settings in {}, {"num_beams": 3, "no_repeat_ngram_size": 2}, {"do_sample": True, "top_p": 0.9}:
    tokens = model.generate(**prompt, max_new_tokens=24, pad_token_id=tokenizer.eos_token_id, **settings)
    print(repr(tokenizer.decode(tokens[0])))

words = tokenizer(" ".join(f"{n} times {n} is {n * n}." for n in range(60)))["input_ids"]
rows = [{"input_ids": words[at : at + 32], "labels": words[at : at + 32]} for at in range(0, 256, 32)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, num_train_epochs=1, logging_steps=1, save_strategy="no",
        disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    show("losses", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    model.save_pretrained(folder)
    show("reloaded", AutoModelForCausalLM.from_pretrained(folder)(**prompt, labels=prompt["input_ids"]).loss)
