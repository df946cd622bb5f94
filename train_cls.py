"""Train a classifier: python train_cls.py model=localformer_b16 flatten=hilbert"""

from localformer.cli.commands import train_cls

if __name__ == "__main__":
    train_cls()
