# Preference tuning on rows of prompt, chosen and rejected. With --lora, raise the rate about tenfold.
task: examples/dpo.py:DPO
beta: 0.1
batch_size: 8
num_train_epochs: 2
learning_rate: 5.0e-6
