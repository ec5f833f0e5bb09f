# The improved ESPNet. SGD and the number of steps are the paper's; the rest is our choice.
model: espnet_dbaspp
steps: 4200
batch: 16
crop: 512
scale: [0.5, 2.0]
color: 0.0
optimizer: sgd
lr: 0.01
weight_decay: 0.0005
schedule: poly
warmup: 0.0
class_weights: log
loss: cross_entropy
rare_crops: 0.0
ema: 0.0
