"""A pretrained language model under transformers."""

import copy
import tempfile

import torch
from torch import nn
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

MODEL = "distilbert/distilgpt2"
WORDS = "The allocator keeps each freed block until every stream has finished with it. " * 4

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token


def trainer() -> tuple[list, nn.Module]:
    model = GPT2LMHeadModel.from_pretrained(MODEL)
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        num_train_epochs=1,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    texts = [tokenizer(WORDS[:length]) for length in (40, 200, 90, 60, 130, 25)]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    job = Trainer(model, arguments, data_collator=collate, train_dataset=texts)
    job.train()
    assert model.device.type == "cuda"
    return [torch.tensor(line["loss"]) for line in job.state.log_history if "loss" in line], model


def generate() -> tuple[list, nn.Module]:
    model = GPT2LMHeadModel.from_pretrained(MODEL)
    prompts = tokenizer(["One, two, three,", WORDS[:100]], padding=True, return_tensors="pt")
    options = {"max_new_tokens": 6, "pad_token_id": tokenizer.eos_token_id}
    on_the_cpu = model.generate(**prompts, **options)
    model, prompts = model.cuda(), prompts.to("cuda")
    assistant = copy.deepcopy(model)
    ways = ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3})
    tokens = [model.generate(**prompts, **options, **way) for way in ways]
    assert tokens[0].tolist() == on_the_cpu.tolist()
    longest = {name: rows[1:] for name, rows in prompts.items()}
    tokens.append(model.generate(**longest, **options, assistant_model=assistant))
    return tokens, model
