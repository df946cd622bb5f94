# timm's Muon, whose updates are as large as AdamW's. So it takes the recipe's learning rate and weight decay.
defaults:
  - groups: standard

name: muon
momentum: 0.95
betas: [0.9, 0.95] # of the head, the tables and the 1-D parameters, which take AdamW's update
