"""Score a model at other image sizes: python eval_extrapolation.py checkpoint=RUN sizes=[224,384]"""

from localformer.cli.commands import eval_extrapolation

if __name__ == "__main__":
    eval_extrapolation()
