/* Starts a program on the Cortex-M boards mps2-an386 and mps2-an500. Link it with --specs=rdimon.specs. */
#include <stdint.h>
#include <unistd.h>

void _start(void);

static void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* CPACR: turn the FPU on */
    __asm__ volatile("dsb; isb");
    _start();
}

static void fault(void) { _exit(70); }

/* The stack pointer at the end of RAM, then the handlers for reset, NMI and every fault. */
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)0x20400000, reset, fault, fault};
