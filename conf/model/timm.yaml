# @package _global_
# Any model that timm knows, or that a module in imports= registers: model=timm model.name=resnet18
model:
  name: ???
