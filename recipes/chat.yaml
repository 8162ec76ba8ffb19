# A chat model with LoRA. The run saves the adapter; merge_lora saves a whole model instead.
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: sample:chats.jsonl
lora: true
batch_size: 8
num_train_epochs: 2
learning_rate: 3.0e-4
max_length: 512
max_new_tokens: 64
