/* Runs one job of the kernel, read from stdin with its addresses as offsets, and writes the memory back. */
#include "../cimc/kernels/csrc/fused.c"
#include <stdio.h>

int main(void) {
    int64_t size, count, place;
    if (strcmp(cimc_paths(), "dotprod") || !fread(&size, 8, 1, stdin) || !fread(&count, 8, 1, stdin)) return 1;
    char *memory = aligned_alloc(64, size);
    if (!fread(memory, size, 1, stdin)) return 1;
    while (count-- && fread(&place, 8, 1, stdin)) *(int64_t *)(memory + place) += (int64_t)memory;
    return cimc_product_dotprod((Job *)memory) || !fwrite(memory, size, 1, stdout);
}
