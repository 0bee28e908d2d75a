// Every task of the reference.
#pragma once

#include "reference/attention.cuh"
#include "reference/attention_backward.cuh"
#include "reference/contents.cuh"
#include "reference/merge.cuh"
#include "reference/pointwise.cuh"
#include "reference/product.cuh"
#include "reference/reduce.cuh"
#include "reference/scaling.cuh"
