"""The Hugging Face Trainer, with one callback added. The model is built here, so nothing is downloaded."""

from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from loggers.adapters.transformers import HooklineCallback

set_seed(0)
config = BertConfig(
    vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": [n % 16, n % 5], "labels": n % 2} for n in range(160)]

arguments = TrainingArguments(
    output_dir="work/transformers",
    num_train_epochs=3,
    learning_rate=0.01,
    logging_steps=10,
    save_strategy="epoch",
    report_to="none",
)
callback = HooklineCallback(backends=["tensorboard"])
Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows, callbacks=[callback]).train()
