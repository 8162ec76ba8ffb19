# A model of your own, on data of its own making.
task: examples/coordinates_cnn.py:Coordinates
batch_size: 32
num_train_epochs: 8
learning_rate: 3.0e-3
