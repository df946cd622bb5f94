# @package _global_
# The dataset's recipe as it is. With init= and no experiment=, the command chooses one of the other files.
