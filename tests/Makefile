# What the tests need besides the executables. They run this themselves, with OUT below target/.
OUT ?= ../target/tmp
TOOLS := $(OUT)/tools
NVIDIA := $(TOOLS)/nvidia

INCLUDES = -isystem $(NVIDIA)/nccl/include -isystem ../crates/nccl-sys/include \
	-isystem $(NVIDIA)/cuda_runtime/include $(patsubst -I%,-isystem %,$(filter -I%,$(shell mpicc -show)))
FLAGS = -std=c++20 -O2 -Wall -Wextra -Werror -Wno-unknown-pragmas -fno-strict-aliasing $(INCLUDES) \
	-DSIM_REAL_LIBFABRIC=\"$(realpath $(shell $(CXX) -print-file-name=libfabric.so.1))\"
LIBRARY = $(CXX) $(FLAGS) -fPIC -shared -Wl,-soname,$(@F) -o $@ $(filter %.cpp,$|)
# A name that changes with the files' contents. Their times would not do: a fresh clone has new ones.
stamp = $(OUT)/stamps/$(1).$(firstword $(shell cat $(2) | cksum))
SOURCES := $(call stamp,sources,Makefile $(wildcard sim/* ../kernels/*.cu*)) $(TOOLS)/installed
DRIVER := $(OUT)/driver/libcuda.so.1

all: $(DRIVER) $(OUT)/driver/libnvidia-ml.so.1 $(OUT)/libmpi_faults.so $(OUT)/fabric/libfabric.so.1 \
	$(OUT)/nccl-23207/libnccl.so.2 $(OUT)/nccl-22105/libnccl.so.2 $(OUT)/nccl-21803/libnccl.so.2

$(OUT)/stamps/%:
	mkdir -p $(@D)
	rm -f $(basename $@).*
	touch $@

# Unpacked, not installed: pip would leave out MPICH's library.
$(TOOLS)/installed: $(call stamp,wheels,requirements.txt)
	rm -rf $(TOOLS)
	python3 -m pip download --quiet --no-deps --only-binary :all: --dest $(TOOLS) -r requirements.txt
	cd $(TOOLS) && for wheel in *.whl; do unzip -q -o $$wheel && rm $$wheel || exit; done
	mv $(TOOLS)/mpich-*.data/data $(TOOLS)/mpich
	touch $@

# The bare name is tried first, and would otherwise find a real driver where there is one.
$(DRIVER): $(SOURCES) | $(wildcard sim/cuda*.cpp)
	mkdir -p $(@D)
	$(LIBRARY)
	ln -sf $(@F) $(@D)/libcuda.so

$(OUT)/driver/libnvidia-ml.so.1: $(DRIVER) | sim/nvml.cpp
	$(LIBRARY)

$(OUT)/nccl-%/libnccl.so.2: $(DRIVER) | $(wildcard sim/nccl*.cpp)
	mkdir -p $(@D)
	$(LIBRARY) -DSIM_NCCL_VERSION=$* $(DRIVER)

$(OUT)/fabric/libfabric.so.1: $(DRIVER) | sim/fabric.cpp
	mkdir -p $(@D)
	$(LIBRARY) $(DRIVER)

$(OUT)/libmpi_faults.so: $(SOURCES) | sim/mpi_faults.cpp
	$(LIBRARY)

lint: $(OUT)/linted

$(OUT)/linted: $(SOURCES) $(call stamp,lint,../.clang-* ../benches/*.c gpu/*.py)
	clang-format --dry-run --Werror sim/*.cpp sim/*.h ../kernels/*.cu* ../benches/*.c
	printf '%s\n' sim/*.cpp | xargs -P 2 -I {} clang-tidy --quiet {} -- $(FLAGS) -DSIM_NCCL_VERSION=23207
	flake8 --max-line-length 100 gpu
	mypy --strict --ignore-missing-imports --cache-dir $(OUT)/mypy gpu
	clang-tidy --quiet ../benches/*.c -- -Wall -Wextra $(INCLUDES)
	touch $@

.PHONY: all lint
