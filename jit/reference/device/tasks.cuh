// Every task of the reference.
#pragma once

#include "jit/reference/device/attention.cuh"
#include "jit/reference/device/attention_backward.cuh"
#include "jit/reference/device/contents.cuh"
#include "jit/reference/device/elementwise.cuh"
#include "jit/reference/device/gather.cuh"
#include "jit/reference/device/matmul.cuh"
#include "jit/reference/device/merge.cuh"
#include "jit/reference/device/scaling.cuh"
