# A small ResNet from scratch, on class folders of drawn shapes. To fine-tune a pretrained model, set
# model to microsoft/resnet-50 or google/vit-base-patch16-224, and drop from_scratch and image_size.
task: image-classification
model: recipes/small_resnet
from_scratch: true
image_size: 32
train_data: sample:shapes
augment: [crop]  # add flip where a mirrored image keeps its class
batch_size: 32
num_train_epochs: 15
learning_rate: 3.0e-3
