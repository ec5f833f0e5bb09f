# MPFANet on VOC 2012 with SBD. The crop follows from the paper's 41x41 feature map.
model: mpfanet
steps: 20000
batch: 8
crop: 321
scale: [0.5, 2.0]
color: 0.0
optimizer: adam
lr: 0.00001
backbone_lr_scale: 1.0
weight_decay: 0.0
schedule: constant
warmup: 0.0
class_weights: none
