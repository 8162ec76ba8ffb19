# A small Llama from scratch. Its shape is in small_llama/config.json, and its vocabulary is the tokenizer's.
# For a corpus of your own, give --train_data, and raise the shape, block_size and batch_size.
task: causal-lm
model: recipes/small_llama
from_scratch: true
tokenizer_name: openai-community/gpt2
train_data: sample:notes.txt
block_size: 64
batch_size: 8
num_train_epochs: 10
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.1
weight_decay: 0.1
adam_beta2: 0.95
