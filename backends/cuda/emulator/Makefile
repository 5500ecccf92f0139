# Builds the kernels for the host's processor, into a stand-in for the driver: $(OUT)/libcuda.so.1. For x86-64 Linux.
#
#     make -C backends/cuda/emulator CHIP=hopper
#     LD_LIBRARY_PATH=target/cuda-emulator/hopper tensorite check --quick --device cuda0

CHIP ?= hopper
TARGET ?= ../../../target
OUT := $(TARGET)/cuda-emulator/$(CHIP)
# The crate's build script writes these headers.
WRITTEN := $(dir $(firstword $(shell ls -t $(TARGET)/*/build/tensorite-cuda-*/out/args.cuh)))
HEADERS := $(OUT)/args.cuh $(OUT)/codebooks.cuh

hopper := -DCAPABILITY=90 -DSHARED_KB=227 -DHOPPER_PATH
ada := -DCAPABILITY=89 -DSHARED_KB=99
turing := -DCAPABILITY=75 -DSHARED_KB=64 -DSYNCHRONOUS_COPIES

# A misaligned access is a fault on a GPU, so it is one here.
FLAGS := -std=c++20 -O1 -mf16c -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -Wno-attributes \
	-fsanitize=alignment -fsanitize-undefined-trap-on-error -I. -I../kernels -I$(OUT) $($(CHIP)) $(CXXFLAGS)
SOURCES := $(notdir $(wildcard ../kernels/*.cu *.cpp))
VPATH := ../kernels

$(OUT)/libcuda.so.1: $(SOURCES:%=$(OUT)/%.o)
	$(CXX) -shared -Wl,-soname,libcuda.so.1 $^ -o $@

$(OUT)/%.o: % $(wildcard ../kernels/*.cuh *.cuh *.h) $(HEADERS)
	$(CXX) $(FLAGS) -x c++ -c $< -o $@

$(HEADERS): $(OUT)/%: $(WRITTEN)%
	mkdir -p $(OUT) && (cmp -s $< $@ || cp $< $@)
