/* refcomp export 1: a model compiled for cortex-m7. Its code and weights are in matmul.o. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* How many elements each row-major array has. */
#define MATMUL_IN_A_COUNT 48 /* float32[6, 8] */
#define MATMUL_IN_B_COUNT 128 /* float32[8, 16] */
#define MATMUL_OUT_C_COUNT 96 /* float32[6, 16] */

/* The size of the static arena. Because of it, two calls must not overlap. */
#define MATMUL_ARENA_BYTES 0

#ifdef __cplusplus
extern "C"
#endif
/* Returns 0, or else the number of a kernel that met an index out of range or failed an assertion.
   An output must not overlap another array. */
int matmul_run(const float *in_a, const float *in_b, float *out_c);
