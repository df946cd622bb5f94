"""Score a model at other image sizes: python eval_extrapolation.py checkpoint=RUN sizes=[224,384]"""

from localformer.cli.eval_extrapolation import main

if __name__ == "__main__":
    main()
