# `make help` lists the targets. Each creates .venv as needed. To use another environment, add PYTHON=python.

PYTHON ?= .venv/bin/python
SCALE = paper
RUNS = runs
OUT = results
RUN =
DATA =
MIXERS =
ORDERS =
NAMES =
SEEDS =
BUDGET =
ARGS =
CHECKPOINTS = hf:google/vit-base-patch16-224
IMAGES = data/imagenet/val

HERE := $(filter-out ./,$(dir $(lastword $(MAKEFILE_LIST))))
OWN := $(filter .venv/bin/python,$(PYTHON))
SEG := $(if $(OWN),.venv/.seg)
BASE := $(if $(OWN),.venv/.base)
FULL := $(if $(OWN),.venv/.full)

# mmseg brings the build of OpenCV that needs libGL, which compute nodes often lack. This puts ours back on top.
HEADLESS = $(PYTHON) -m pip install -q --force-reinstall --no-deps opencv-python-headless

# A variable's text as one shell word. Neither make nor the shell expands anything in it.
quoted = '$(subst ','\'',$(value $1))'
unexport SCALE RUNS OUT RUN DATA MIXERS ORDERS NAMES SEEDS BUDGET ARGS CHECKPOINTS IMAGES
TABLES = $(PYTHON) $(HERE)analysis/tables.py --scale=$(call quoted,SCALE) --runs=$(call quoted,RUNS) \
	--out=$(call quoted,OUT) --run=$(call quoted,RUN) --data=$(call quoted,DATA) \
	--seeds=$(call quoted,SEEDS) --budget=$(call quoted,BUDGET) --args=$(call quoted,ARGS) \
	--mixers=$(call quoted,MIXERS) --orders=$(call quoted,ORDERS) --names=$(call quoted,NAMES)
# The tables of one command line share one plan and one submission, which the first of them makes.
TABLE_TARGETS = $(addprefix table,1 2 3 4 5 6 7 8) study orders tables
ASKED = $(filter $(TABLE_TARGETS),$(MAKECMDGOALS))
TOGETHER = $(if $(filter $@,$(ASKED)),$(if $(filter $@,$(firstword $(ASKED))),$(ASKED)),$@)
# For a script: CHECKPOINTS and ARGS are split into words as a shell would, and nothing in them is run.
SPLIT = $(PYTHON) $(HERE)scripts/with_words.py
FIGURES = --out=$(call quoted,OUT)/figures
DRAW = $(SPLIT) $(call quoted,CHECKPOINTS) $(call quoted,ARGS) --
LOOK = --images=$(call quoted,IMAGES) $(FIGURES)

QUICK_TESTS = tests/config tests/measures tests/curves/test_curves.py \
	$(addprefix tests/data/test_,datasets.py image_files.py own_folders.py sampling.py) \
	$(addprefix tests/models/test_,localformer.py readings.py symmetry.py) tests/training/test_optimizer.py

.DEFAULT_GOAL := help
.PHONY: help install demo doctor compare test test-all test-gpu lint benchmark study orders tables status manual claims scans figures gallery windows $(addprefix table,1 2 3 4 5 6 7 8) \
	$(addprefix figure,1 2 3 4 7 8 9 10 11)

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z].*## / {printf "  %-22s %s\n", $$1, $$2}' Makefile
	@echo 'Tables take: SCALE=paper|medium|matched|small|smoke RUN=plan|local|slurm DATA=cifar10 SEEDS="0 1 2" BUDGET=400 RUNS=runs OUT=results ARGS="key=value ..." NAMES="zigzag=Rows ..."'
	@echo 'Without RUN they train nothing. RUN=plan shows what is missing, and what it will cost.'
	@echo 'Figures of models take: CHECKPOINTS="RUN hf:REPO timm:NAME ..." IMAGES=PATH OUT=results ARGS="--option ..."'

.venv/.base: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -e '.[scan]'
	@touch $@

.venv/.seg: .venv/.base
	.venv/bin/python -m pip install -q -e '.[seg]'
	$(HEADLESS)
	@touch $@

.venv/.full: .venv/.base
	.venv/bin/python -m pip install -q -e '.[scan,seg,onnx,dev]'
	$(HEADLESS)
	@touch .venv/.seg $@

install: $(BASE) ## create .venv

demo: $(BASE) ## train a ViT and a Localformer on digits, and compare them
	@$(PYTHON) analysis/demo.py --runs=$(call quoted,RUNS)

doctor: $(BASE) ## rehearse the training run of ARGS, here or with RUN=slurm in one short job
	@$(SPLIT) $(call quoted,ARGS) -- -m localformer.cli.doctor --run=$(call quoted,RUN)

compare: $(BASE) ## compare the runs in RUNS over their seeds; ARGS="--help" lists its options
	@$(SPLIT) $(call quoted,ARGS) -- -m localformer.cli.compare $(call quoted,RUNS)

table1: ## DeGrid: how much of the grid each curve keeps
table2: ## dilation
table3: ## scale robustness, by DTW
table4: ## ViT against Localformer
table5: ## semantic segmentation
table6: ## resolution extrapolation
table7: ## the order and the aggregator, one at a time
table8: ## Mixer, FPN-MLP and Swin
study: ## other readings of the models: screened, then confirmed
orders: ## which order suits a scan, a convolution and windows; it also takes DATA=folder, MIXERS and ORDERS
tables: ## all tables
status: ## every run in RUNS and in the tables: its state, epoch, latest score and time left
DENSE = $(filter table5 tables,$(ASKED)) $(filter camvid seg_folder ade20k digit_scenes,$(value DATA))
table5 tables $(if $(strip $(DENSE)),$(ASKED)): $(SEG)
$(TABLE_TARGETS) status: $(BASE)
	@$(if $(TOGETHER),$(TABLES) $(TOGETHER),:)

figures: figure2 figure3 figure4 figure11 gallery ## the figures of the curve study
gallery: $(BASE) ## every curve, and a table of their locality
	@$(SPLIT) $(call quoted,ARGS) -- analysis/gallery.py $(FIGURES)
figure2: $(BASE) ## two points, folded at several scales
	@$(PYTHON) analysis/folding.py $(FIGURES)
figure3: $(BASE) ## DeGrid on an 8x8 grid
	@$(SPLIT) $(call quoted,ARGS) -- analysis/degrid.py $(FIGURES)
figure4: $(BASE) ## the toy shapes
	@$(PYTHON) analysis/toy_shapes.py $(FIGURES)
figure11: $(BASE) ## the Hilbert curve on other grids
	@$(PYTHON) analysis/any_size.py $(FIGURES)
windows: $(BASE) ## a large image, its windows, and its features by full attention, windows and tiles
	@$(SPLIT) $(call quoted,ARGS) -- analysis/window_features.py $(FIGURES)
manual: $(BASE) ## write the figures of the manual's tables from the records
	@$(PYTHON) analysis/manual.py
claims: $(BASE) ## the paper's gains beside ours, and the headline's learning curves
	@$(PYTHON) analysis/claims.py $(FIGURES)
scans: $(BASE) ## the scan's top-1 against straightness and DeGrid, and its gap by epoch, from the records
	@$(PYTHON) analysis/scans.py $(FIGURES) --runs=$(call quoted,RUNS)
figure1: $(BASE) ## token similarity
	@$(DRAW) analysis/token_similarity.py $(LOOK)
figure7: $(SEG) ## segmentations, side by side
	@$(DRAW) analysis/segmentations.py $(LOOK)
figure8: $(BASE) ## CKA within models, and against ResNet-50
	@$(DRAW) analysis/cka.py $(LOOK)
figure9: $(BASE) ## the same, under the name that the paper gives it for its L/14 models
	@$(DRAW) analysis/cka.py $(LOOK) --name=figure9
figure10: $(BASE) ## similarity of position embeddings, before and after resizing
	@$(DRAW) analysis/position_similarity.py $(FIGURES)

benchmark: $(BASE) ## our speed against timm's and the bare step's; ARGS="--help" lists its options
	@$(SPLIT) $(call quoted,ARGS) -- scripts/benchmark.py --out=$(call quoted,OUT)

test-gpu: $(FULL) ## run the tests that need CUDA
	$(PYTHON) -m pytest -m gpu

# One worker more than there are cores, because many tests wait for other processes.
WORKERS = -n $$(( $$(nproc) + 1 )) --maxprocesses=4 --dist=loadfile

test: $(FULL) ## run the quick tests, which need no network and no data
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(WORKERS) $(QUICK_TESTS)

test-all: $(FULL) ## run all the tests that need no GPU
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(WORKERS)

lint: $(FULL) ## run ruff, mypy and import-linter
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'
