# Change one with optimizer.groups.head.lr_scale=10, or add one with
# '+optimizer.groups.stem={match:[patch_embed.*],lr_scale:0.1}'.
no_decay: # as in DeiT
  match: ["*pos_embed", "*cls_token", "*relative_position_bias_table"]
  max_dims: 1
  weight_decay: 0
head:
  match: ["head.*", "*_head.*"]
  lr_scale: 1
aggregator:
  match: ["*aggregator.*"]
  lr_scale: 1
