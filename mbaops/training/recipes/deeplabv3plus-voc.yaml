# The MBA-ASPP paper's baseline. For its wide variant, add --model deeplabv3plus_wide.
model: deeplabv3plus
steps: 30000
horizon: 60000
batch: 16
crop: 513
scale: [0.5, 2.0]
color: 0.0
optimizer: sgd
lr: 0.01
backbone_lr_scale: 0.1
backbone_bn_momentum: 0.01
weight_decay: 0.0001
schedule: poly
warmup: 0.0
class_weights: none
