# Programs that run the kernels without JAX. Needs nvcc on the PATH.
ROOT := ../..
BUILD ?= $(ROOT)/build/native
ARCH ?= native
NVCC := nvcc -std=c++17 -O3 -lineinfo $(NVCC_FLAGS) -arch=$(ARCH) -I$(ROOT)/cc
HEADERS := $(wildcard $(ROOT)/cc/cuda/*h) harness.cuh
SOURCES := $(notdir $(wildcard $(ROOT)/cc/cuda/*.cc $(ROOT)/cc/cuda/*.cu))
VPATH := $(ROOT)/cc/cuda

.PHONY: all check
.SECONDARY:

PROGRAMS := $(addprefix $(BUILD)/,streams sweep variants)

all: $(PROGRAMS)

check: $(BUILD)/variants $(BUILD)/streams
	compute-sanitizer --error-exitcode 1 --tool memcheck $<
	compute-sanitizer --error-exitcode 1 --tool racecheck $<
	$(BUILD)/streams

$(BUILD)/%.o: % $(HEADERS)
	mkdir -p $(BUILD)
	$(NVCC) -c $< -o $@

$(PROGRAMS): $(BUILD)/%: $(BUILD)/%.cu.o $(SOURCES:%=$(BUILD)/%.o)
	$(NVCC) $^ -o $@
