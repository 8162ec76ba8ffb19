# Named entities from a CoNLL file. A cased model, such as google-bert/bert-base-cased, does better.
task: token-classification
model: sentence-transformers/all-MiniLM-L6-v2
train_data: sample:entities.conll
batch_size: 8
num_train_epochs: 8
learning_rate: 2.0e-4
