# make table1 [PROFILE=smoke|quick|standard|paper] [SYND=rendered] [SEEDS=3] [ARGS='--methods mine.yaml']
REQUIRED := $(shell cat .python-version)
PYTHON ?= $(if $(shell python$(REQUIRED) -V 2>/dev/null),python$(REQUIRED),python3)
STORE ?= results/store
OUT ?= results

BIN := .venv/bin
PYTEST := $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal
WUDABENCH := $(BIN)/wudabench
# Install only wheels, so that a missing wheel fails in seconds, not after minutes of compiling.
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt \
	--only-binary :all:
version_of = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
VERSION := $(call version_of,$(PYTHON))
OTHER_VENV := $(if $(filter $(VERSION),$(call version_of,$(BIN)/python)),,other-python)
OPTIONS = --store "$(STORE)" --out "$(OUT)" $(if $(PROFILE),--profile $(PROFILE)) \
	$(if $(SEEDS),--seeds $(SEEDS)) $(ARGS)
STAND_INS = $(if $(filter rendered,$(SYND)),--stand-ins)
TABLES := table1 table2 table3 table4 table5 table6 table7
FIGURES := figure2 figure4 figure5
# The families whose leaderboard also has a figure, and those that use a backbone.
FIGURE_FAMILIES := office31 crowd
BACKBONE_FAMILIES := office31 office31-finetune pacs officehome
LEADERBOARDS := $(addprefix leaderboard-,$(sort $(FIGURE_FAMILIES) $(BACKBONE_FAMILIES) cifar10n))
BACKBONES := .venv/installed-backbones

.PHONY: help $(TABLES) $(FIGURES) $(LEADERBOARDS) all report publish sweep-files test test-slow \
	test-slurm lint bench bench-scale bench-agreement bench-losses bench-fit gpu-check gpu-libraries other-python \
	published-table1 backbones-office31 reference

help:
	@echo "table1 … table7, figure2, figure4, figure5   train the missing runs, then write the output to $(OUT)/"
	@echo "leaderboard-FAMILY   the same for office31, office31-finetune, pacs, officehome, cifar10n or crowd"
	@echo "backbones-office31   the same for Office-31 on ResNet-50 and on DINOv2"
	@echo "all, report          train and write every output; write outputs from stored results only"
	@echo "test, lint           the tests; ruff, mypy and the import rules"
	@echo "test-slow            the slow tests: graph replay, process termination, wandb, documented commands"
	@echo "test-slurm           a sweep on a real Slurm installation"
	@echo "bench                speed against plain PyTorch; also bench-scale, -agreement, -losses, -fit"
	@echo "gpu-check            the GPU tests, and speed and accuracy against plain PyTorch on a GPU"
	@echo "publish              add the store's results to reports/ and regenerate its outputs"
	@echo "reference            write the API reference to build/reference"

other-python:

.venv/installed: pyproject.toml constraints.txt $(OTHER_VENV)
	@printf '%s\n' $(REQUIRED) "$(VERSION)" | sort -c -t. -k1,1n -k2,2n 2>/dev/null || { \
		echo "wudabench needs Python $(REQUIRED) or later, and $(PYTHON) is $(or $(VERSION),missing)." \
			"Install it, or name it as in: make PYTHON=/path/to/python$(REQUIRED)" >&2; exit 2; }
	@echo "Installing into .venv, which takes a few minutes the first time" >&2
	@$(PYTHON) -m venv $(if $(OTHER_VENV),--clear) .venv
	@$(PIP) --editable ".[dev]"
	@touch $@

$(BACKBONES): .venv/installed
	@echo "Installing timm and sentence-transformers" >&2
	@$(PIP) --editable ".[backbones]"
	@touch $@

.venv/installed-bench: .venv/installed
	@echo "Installing the libraries that the benchmarks compare with. One of them, POT, compiles for several minutes" >&2
	@$(PIP) --no-binary POT --editable ".[bench]"
	@touch $@

# `wudabench table 1` prints this too, but in a fresh clone only after minutes of installing.
FIRST_TABLE1 := $(if $(PROFILE)$(wildcard .venv/installed),,$(filter table1,$(MAKECMDGOALS)))
.venv/installed: | $(if $(FIRST_TABLE1),published-table1)
published-table1:
	@printf 'Published results, which were not trained on this machine:\n\n'
	@cat reports/standard/table1.md
	@echo

$(TABLES): table%: .venv/installed
	@$(WUDABENCH) table $* $(STAND_INS) $(OPTIONS)

$(FIGURES): figure%: .venv/installed
	@$(WUDABENCH) figure $* $(STAND_INS) $(OPTIONS)

$(LEADERBOARDS): leaderboard-%: .venv/installed
	@$(WUDABENCH) table $@ $(OPTIONS)
	@$(if $(findstring --dry-run,$(ARGS)),,$(if $(filter $*,$(FIGURE_FAMILIES)),$(WUDABENCH) figure $* $(OPTIONS)))

backbones-office31: .venv/installed
	@$(WUDABENCH) table $@ $(OPTIONS)

$(addprefix leaderboard-,$(BACKBONE_FAMILIES)) backbones-office31 all: \
	$(if $(filter smoke,$(PROFILE)),,$(BACKBONES))
$(TABLES) $(FIGURES) $(LEADERBOARDS) all: $(if $(findstring backbone=,$(ARGS)),$(BACKBONES))

all: .venv/installed
	@$(WUDABENCH) all $(STAND_INS) $(OPTIONS)

report: .venv/installed
	@$(WUDABENCH) report --store "$(STORE)" --out "$(OUT)" $(ARGS)

publish: .venv/installed
	$(WUDABENCH) merge reports/runs.jsonl.gz --store "$(STORE)"
	$(WUDABENCH) report --store "$(STORE)" --out reports --archive reports/runs.jsonl.gz \
		--cited-by README.md,docs

reference: .venv/installed
	$(BIN)/python docs/build_reference.py build/reference

sweep-files: .venv/installed
	for n in 1 2 3 4 5 6 7; do $(WUDABENCH) sweep-file $$n > tasks/wandb/table$$n.yaml; done

test: $(BACKBONES)
	$(PYTEST) -m 'not (slow or slurm or gpu)' $(ARGS)
	$(if $(shell command -v nvidia-smi),$(BIN)/pytest --quiet -m gpu)

test-slow: $(BACKBONES)
	$(PYTEST) -m slow $(ARGS)

test-slurm: .venv/installed
	tests/sweep/with-slurm.sh $(BIN)/pytest --quiet -m slurm

lint: $(BACKBONES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench $(BACKBONES)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-scale: .venv/installed
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-agreement: .venv/installed
	$(BIN)/python -m benchmarks.agreement --store "$(STORE)" $(ARGS)

bench-losses: .venv/installed-bench
	$(BIN)/python -m benchmarks.peer_losses

bench-fit: .venv/installed-bench $(BACKBONES)
	$(BIN)/python -m benchmarks.fit_quality $(ARGS)

# Without a matching .venv, use $(PYTHON) directly if it has torch: a GPU machine may be offline.
HAS_TORCH := import importlib.util as u; print(u.find_spec("torch") and "yes" or "")
gpu-check: OWN_TORCH = $(and $(OTHER_VENV),$(shell $(PYTHON) -c '$(HAS_TORCH)'))
gpu-check:
	@$(if $(OWN_TORCH),,$(MAKE) --silent .venv/installed)
	@$(if $(OWN_TORCH),PYTHONPATH=".gpu-libraries:$$PYTHONPATH" $(PYTHON),$(BIN)/python) \
		-m benchmarks.gpu_check --out "$(OUT)/gpu-check.md" $(ARGS)

# The packages that an offline GPU machine commonly lacks, to copy there with the source tree.
GPU_PYTHON ?= 3.12
gpu-libraries: .venv/installed
	$(PIP) --target .gpu-libraries --upgrade --python-version $(GPU_PYTHON) --no-deps \
		msgspec platformdirs mlxtend
