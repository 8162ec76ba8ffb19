# More pretraining for a BERT, on text of your own field.
task: examples/masked_lm.py:MaskedLM
batch_size: 16
num_train_epochs: 3
learning_rate: 3.0e-4
warmup_steps: 0.1
