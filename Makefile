PYTHON ?= python3
VENV ?= .venv
# Where there is a GPU, its tests need the CUDA builds, which must not mix with the CPU ones.
GPU_VENV ?= $(if $(shell command -v nvidia-smi),.venv-gpu,$(VENV))
# RLlib 1.13, a peer in the benchmarks, runs on nothing newer.
PYTHON38 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.8*/bin/python) python3.8)
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
TEST_EXTRAS := dev,atari,docs,envpool,gym,mlflow,mujoco,multiagent,offline,onnx,plot,rllib,server,tf-cpu,video,wandb
PEERS := sb3 sbx torchrl pufferlib rejax rllib1
PACKAGES_sb3 := stable-baselines3 ale-py opencv-python-headless
PACKAGES_sbx := sbx-rl
PACKAGES_torchrl := torchrl==0.15.0 gymnasium
PACKAGES_pufferlib := torch gymnasium gym psutil pyro-ppl rich rich-argparse setuptools wheel
PACKAGES_rejax := rejax==0.1.3 gymnax==0.0.9

.PHONY: demo test test-slow test-gpu test-gpu-tf test-install learning scores lint format bench docs rllib

demo: $(VENV)/.core  ## Watch PPO solve CartPole on the compiled learner.
	$(BIN)/rollflow train experiments/cartpole-ppo.yaml

test: $(VENV)/.dev  ## The quick tests.
	$(PYTEST)

test-slow: $(VENV)/.dev  ## Compiling, processes, failures, clusters and exporting.
	$(PYTEST) -m "slow and not learning"

test-gpu: $(GPU_VENV)/.ready  ## PyTorch's GPU tests, which skip without one, and the GPU benchmark.
	PYTHON=$(GPU_VENV)/bin/python tests/gpu/run

test-gpu-tf: .venv-gpu-tf/.ready  ## TensorFlow's GPU tests.
	NVIDIA_TF32_OVERRIDE=0 .venv-gpu-tf/bin/python -m pytest -m gpu tests/gpu

test-install: $(VENV)/.dev  ## The last commit, installed from a wheel and from git.
	$(BIN)/python -m pytest -m install

learning: $(VENV)/.dev  ## The long runs that show each algorithm learns.
	$(BIN)/python -m pytest -m learning -s

scores: $(VENV)/.dev  ## PPO on MuJoCo, beside CleanRL's published returns.
	$(BIN)/python benchmarks/scores.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.dev  ## Build the manual. Open site/index.html to read it.
	$(BIN)/python docs/generate_config.py
	$(BIN)/python docs/generate_rllib_keys.py
	$(BIN)/mkdocs build

rllib: $(VENV)/.dev  ## Count those of RLlib 1.13's examples and tests of workers that pass.
	$(BIN)/python -m tests.rllib.wheel.examples
	$(BIN)/python -m tests.rllib.wheel.unit_tests

bench: $(VENV)/.dev $(PEERS:%=.peers/%/.ready)  ## Run nothing beside it.
	$(BIN)/python benchmarks/speed.py --peers .peers --chart docs/speed.svg
	$(BIN)/python benchmarks/cold_start.py --peers .peers
	$(BIN)/python benchmarks/rllib_program.py
	$(BIN)/python benchmarks/scale.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/driver.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/workers.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/large_league.py
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/transport.py
	$(BIN)/python benchmarks/link_delay.py
	$(BIN)/python benchmarks/plan_overhead.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rollflow needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(TEST_EXTRAS)]'
	touch $@ $(VENV)/.core

$(VENV)/.ready: $(VENV)/.dev
	touch $@

.venv-gpu/.ready: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# TensorFlow needs CUDA 12 and PyTorch CUDA 13, and either may load the other's libraries.
.venv-gpu-tf/.ready: tests/gpu/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-gpu-tf
	.venv-gpu-tf/bin/python -m pip install --quiet --constraint constraints.txt --requirement $< 'tensorflow[and-cuda]'
	touch $@

.peers/rllib1/.ready:
	$(PYTHON38) -m venv .peers/rllib1
	.peers/rllib1/bin/python -m pip install --quiet 'pip<24' setuptools==65.5.0 wheel==0.38.4
	.peers/rllib1/bin/python -m pip install --quiet --no-build-isolation 'ray[rllib]==1.13.0' \
		gym==0.21.0 'numpy<1.24' 'protobuf<3.21' torch==1.12.1
	touch $@

.peers/%/.ready: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt $(PACKAGES_$*)
	$(if $(filter pufferlib,$*),benchmarks/install_pufferlib.sh $(@D))
	touch $@
