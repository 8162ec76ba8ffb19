# Extractive question answering. The sample only shows that it runs: it needs thousands of questions.
task: examples/question_answering.py:QuestionAnswering
batch_size: 8
num_train_epochs: 3
learning_rate: 1.0e-4
warmup_steps: 0.1
