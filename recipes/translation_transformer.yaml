# A model of your own, from scratch. The sample only shows that it runs: it needs thousands of pairs.
task: examples/translation_transformer.py:Translation
batch_size: 64
num_train_epochs: 4
learning_rate: 2.0e-3
warmup_steps: 0.1
max_new_tokens: 60
width: 256  # this and `layers` are the task's own flags
layers: 2
