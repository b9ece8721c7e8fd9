# uv finds the interpreters and installs the pinned versions. It is itself installed into .uv on first use.
# PYTHON=... names an interpreter to use in place of the one in .python-version.
WANTED = $(or $(PYTHON),$(shell cat .python-version))
BIN = .venv/bin
UV = .uv/bin/uv --quiet --no-python-downloads
VENV = $(UV) venv --no-project --allow-existing --python
INSTALL = $(UV) pip install --constraints requirements/pins.txt --python
# Bytecode is cached as it is needed: the tests start many processes, and import little of what is installed.
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(1)/bin/pytest -n 2 --dist loadfile
MISSING = { echo "This needs Python $(1). Install it, as with: .uv/bin/uv python install $(1)" >&2; exit 1; }
SETUP = pyproject.toml requirements/pins.txt | .uv/bin/uv

.PHONY: run test test-3.15 docs bench pins

run: .venv/run
	$(BIN)/dwindle train

test: .venv/dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(call PYTEST,.venv)

test-3.15: .venv-3.15/test
	$(call PYTEST,.venv-3.15) tests/optim

docs: .venv/dev
	$(BIN)/mkdocs build

bench: .venv/dev
	$(BIN)/python benchmarks/step.py $(SUITES)
	$(BIN)/python benchmarks/report.py

pins: | .uv/bin/uv
	$(UV) pip compile pyproject.toml --all-extras --group dev --group setup --upgrade --universal \
		--python-version $(shell cat .python-version) --no-header --no-annotate --output-file requirements/pins.txt

# From outside the clone, since inside it pyenv has no python3 unless it has the one in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --constraint requirements/pins.txt uv

# Training needs no Ray, so the default python3 will do. The tests' Python comes first, to share one download.
.venv/run: $(SETUP)
	$(VENV) $(WANTED) .venv 2>/dev/null || $(VENV) $(or $(PYTHON),.uv/bin/python) .venv
	$(INSTALL) .venv --editable ".[study]"
	touch $@

.venv/dev: $(SETUP)
	@$(VENV) $(WANTED) .venv || $(call MISSING,$(WANTED))
	$(INSTALL) .venv --editable ".[study,jax,ray]" --group dev
	touch $@ .venv/run

.venv-3.15/test: $(SETUP)
	@cd / && "$(CURDIR)"/$(VENV) 3.15 "$(CURDIR)/.venv-3.15" || $(call MISSING,3.15)
	$(INSTALL) .venv-3.15 --editable . --group test
	touch $@
