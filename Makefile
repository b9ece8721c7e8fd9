PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --no-compile --constraint requirements/pins.txt
# pip compiles on one core. Some packages ship files that are not meant to compile, so failures pass, as in pip.
COMPILE = $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true

.PHONY: run test bench pins

run: .venv/run
	$(BIN)/dwindle train

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

bench: .venv/dev
	$(BIN)/python benchmarks/step.py $(SUITES)
	$(BIN)/python benchmarks/report.py

pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu//' > requirements/pins.txt

.venv/run: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[study]"
	$(COMPILE)
	touch $@

# timm comes without torchvision, which does not load beside every build of torch and which the tests do not use.
.venv/dev: pyproject.toml requirements/pins.txt requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[study,jax,ray]" --requirement requirements/dev.txt
	$(INSTALL) --no-deps timm
	$(COMPILE)
	touch $@ .venv/run
