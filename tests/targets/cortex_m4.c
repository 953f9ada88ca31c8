/* All that the board needs before the C library starts: a stack, and its floating-point unit. */
#include <stdint.h>

void _start(void);

static void start(void) {
  *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20;
  __asm__ volatile("dsb\n\tisb");
  _start();
}

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t stack;
  void (*reset)(void);
} vectors = {0x20400000, start};
