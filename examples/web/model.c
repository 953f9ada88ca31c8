/* What the page calls of the model in net.h. */
#include "net.h"

#define EXPORT(name) __attribute__((export_name(#name))) name

static net_state state;
static float probabilities[NET_OUTPUTS];

int EXPORT(tokens)(void) { return NET_TOKENS; }

const char *EXPORT(label)(int token) { return net_labels[token]; }

void EXPORT(reset)(void) { net_reset(&state); }

const float *EXPORT(step)(int token) {
  net_step(&state, token, probabilities);
  return probabilities;
}
