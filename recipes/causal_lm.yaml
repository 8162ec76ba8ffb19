# A language model on documents, one to a line. Add block_size to join them into blocks instead.
task: causal-lm
model: distilbert/distilgpt2
train_data: sample:notes.txt
batch_size: 8
num_train_epochs: 2
