"""The image classification task: training, evaluation and prediction."""
