# DistilGPT-2 learns from GPT-2. Any two language models with one tokenizer will do.
task: examples/distillation.py:Distillation
model: distilbert/distilgpt2
teacher: openai-community/gpt2
batch_size: 8
num_train_epochs: 2
