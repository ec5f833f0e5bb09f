# The MBA-ASPP paper's aggregator study. It states no decay factor, weight decay or augmentation.
model: googlenet
epochs: 1000
batch: 128
optimizer: sgd
lr: 0.1
weight_decay: 0.0005
schedule: step
decay_epochs: 40
decay_factor: 0.1
warmup: 0.0
color: 0.0
