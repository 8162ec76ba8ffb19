# The default job, spelled out: sentiment on a small model-written, model-labelled sample.
task: text-classification
model: sentence-transformers/all-MiniLM-L6-v2
train_data: sample:reviews.csv
batch_size: 8
num_train_epochs: 3
learning_rate: 5.0e-5
