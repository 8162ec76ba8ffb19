# Translation with T5. For summaries, change the data and the prefix ("summarize: ").
task: seq2seq
model: google-t5/t5-small
train_data: sample:translations.tsv
prefix: "translate English to German: "
batch_size: 16
num_train_epochs: 2
learning_rate: 3.0e-4
