#include HEADER
#define EXPORT(name) __attribute__((export_name(#name))) name

static NET(state) state;
static float x[SIZE(INPUTS)], y[SIZE(OUTPUTS)];

int EXPORT(inputs)(void) { return SIZE(INPUTS); }
int EXPORT(outputs)(void) { return SIZE(OUTPUTS); }
float *EXPORT(reset)(void) { return NET(reset)(&state), x; }
#ifdef TOKENS
float *EXPORT(step)(void) { return NET(step)(&state, (int)x[0], y), y; }
#else
float *EXPORT(step)(void) { return NET(step)(&state, x, y), y; }
#endif
