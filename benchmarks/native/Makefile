# Programs that run the kernels without JAX. Needs nvcc on the PATH.
ROOT := ../..
BUILD ?= $(ROOT)/build/native
# Hopper runs other products under its own name, and Ampere's under `ARCH=90`.
ARCH ?= $(patsubst 90,90a,$(subst .,,$(firstword \
  $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader))))
NVCC := nvcc -std=c++17 -O3 --expt-relaxed-constexpr $(NVCC_FLAGS) \
  -gencode=arch=compute_$(ARCH),code=sm_$(ARCH) -I$(ROOT)/cc

objects = $(patsubst $(ROOT)/cc/%,$(BUILD)/%.o,$(wildcard $(foreach f,$1,$(ROOT)/cc/cuda/$f/*.c[cu])))
NORM_PROGRAMS := $(addprefix $(BUILD)/,streams sweep variants)
LINEAR_PROGRAMS := $(addprefix $(BUILD)/,linear_sweep linear_variants)
POOL_PROGRAMS := $(BUILD)/pool_variants
DEPTHWISE_PROGRAMS := $(addprefix $(BUILD)/,depthwise_sweep depthwise_variants)
STREAMING_PROGRAMS := $(BUILD)/streaming_variants
PROJECTION_PROGRAMS := $(addprefix $(BUILD)/,projection_sweep projection_variants)
STEM_PROGRAMS := $(BUILD)/stem_variants
MAXIMUM_PROGRAMS := $(BUILD)/maximum_variants
WEIGHTS_PROGRAMS := $(BUILD)/weights_variants
PROGRAMS := $(NORM_PROGRAMS) $(LINEAR_PROGRAMS) $(POOL_PROGRAMS) $(DEPTHWISE_PROGRAMS) \
  $(STREAMING_PROGRAMS) $(PROJECTION_PROGRAMS) $(STEM_PROGRAMS) $(MAXIMUM_PROGRAMS) \
  $(WEIGHTS_PROGRAMS)
VARIANTS := $(filter %variants,$(PROGRAMS))

.PHONY: all check
.SECONDARY:

all: $(PROGRAMS)

check: $(VARIANTS) $(BUILD)/streams
	for tool in memcheck racecheck; do for program in $(VARIANTS); do \
	  compute-sanitizer --error-exitcode 1 --tool $$tool $$program || exit; done; done
	$(BUILD)/streams

$(BUILD)/%.o: $(ROOT)/cc/%
	mkdir -p $(@D)
	$(NVCC) -MMD -MP -c $< -o $@

$(BUILD)/%.o: %
	mkdir -p $(@D)
	$(NVCC) -MMD -MP -c $< -o $@

$(NORM_PROGRAMS): $(call objects,common planner norm)
$(LINEAR_PROGRAMS): $(call objects,common linear)
$(POOL_PROGRAMS): $(call objects,common pool)
$(DEPTHWISE_PROGRAMS): $(call objects,common depthwise)
$(STREAMING_PROGRAMS): $(call objects,common streaming)
$(PROJECTION_PROGRAMS): $(call objects,common projection)
$(STEM_PROGRAMS): $(call objects,common stem)
$(MAXIMUM_PROGRAMS): $(call objects,common maximum)
$(WEIGHTS_PROGRAMS): $(call objects,common weights)
$(PROGRAMS): $(BUILD)/%: $(BUILD)/%.cu.o
	$(NVCC) $^ -o $@

-include $(wildcard $(BUILD)/*.d $(BUILD)/cuda/*/*.d)
