/* refcomp replaces this example unless it was edited: 91d4de99 */
/* Usage: main [in_a.bin] [in_b.bin] [out_c.bin]
   Each file holds an array's raw bytes. Without its file, an input is zeros and an output is only printed. */
#include <stdio.h>
#include "matmul.h"

static float in_a[MATMUL_IN_A_COUNT];
static float in_b[MATMUL_IN_B_COUNT];
static float out_c[MATMUL_OUT_C_COUNT];

static int transfer(const char *path, void *data, size_t bytes, int write) {
    FILE *file = fopen(path, write ? "wb" : "rb");
    int ok = file && (write ? fwrite(data, 1, bytes, file) : fread(data, 1, bytes, file)) == bytes;
    ok = ok && (write || fgetc(file) == EOF);
    if ((file && fclose(file)) || !ok) {
        fprintf(stderr, "cannot %s %s as %lu bytes\n", write ? "write" : "read", path, (unsigned long)bytes);
        return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc > 1 && transfer(argv[1], in_a, MATMUL_IN_A_COUNT * sizeof *in_a, 0)) return 2;
    if (argc > 2 && transfer(argv[2], in_b, MATMUL_IN_B_COUNT * sizeof *in_b, 0)) return 2;
    int failed = matmul_run(in_a, in_b, out_c);
    if (failed) {
        fprintf(stderr, "kernel %d failed\n", failed);
        return 1;
    }
    printf("out_c:");
    for (int i = 0; i < MATMUL_OUT_C_COUNT && i < 16; i++) printf(" %g", (double)out_c[i]);
    printf("\n");
    if (argc > 3 && transfer(argv[3], out_c, MATMUL_OUT_C_COUNT * sizeof *out_c, 1)) return 2;
    return 0;
}
