# MBA-ASPP on VOC 2012 with SBD. The paper's starred runs go on to --steps 60000.
model: deeplabv3plus_mba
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
cap_reset: powers_of_two
