# The original ESPNet's optimiser, schedule and class weights, in one stage and on square crops.
model: espnet
epochs: 300
batch: 6
crop: 512
scale: [0.5, 1.0]
color: 0.0
optimizer: adam
lr: 0.0005
weight_decay: 0.0005
schedule: step
decay_epochs: 100
decay_factor: 0.5
warmup: 0.0
class_weights: log
loss: cross_entropy
rare_crops: 0.0
ema: 0.0
