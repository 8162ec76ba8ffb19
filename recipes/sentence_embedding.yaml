# Vectors for search, from pairs of texts that belong together.
task: examples/sentence_embedding.py:SentenceEmbedding
group_size: 16  # pairs that are each other's negatives
batch_size: 2  # groups in a step: at least as many as there are devices
num_train_epochs: 3
learning_rate: 1.0e-4
warmup_steps: 0.1
