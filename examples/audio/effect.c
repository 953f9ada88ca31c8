/* Runs the model of net.h on a mono WAV file of 16 bits: effect IN.wav OUT.wav */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static void fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(2);
}

static uint32_t little_endian(const unsigned char *bytes, int count) {
  return count ? bytes[0] | little_endian(bytes + 1, count - 1) << 8 : 0;
}

static void process(unsigned char *samples, size_t count) {
  net_state state;
  net_reset(&state);
  for (; count > 0; --count, samples += 2) {
    float x = (int16_t)little_endian(samples, 2) / 32768.0f, y;
    net_step(&state, &x, &y);
    const uint16_t sample = (uint16_t)lrintf(32767 * fmaxf(-1, fminf(1, y)));
    samples[0] = sample & 255;
    samples[1] = sample >> 8;
  }
}

int main(int argc, char **argv) {
  if (argc != 3) fail("expected IN.wav OUT.wav");
  FILE *in = fopen(argv[1], "rb");
  if (!in || fseek(in, 0, SEEK_END)) fail("cannot read the input");
  const size_t size = ftell(in);
  unsigned char *file = malloc(size + 1);
  rewind(in);
  if (!file || fread(file, 1, size, in) != size) fail("cannot read the input");
  fclose(in);
  if (size < 12 || memcmp(file, "RIFF", 4) || memcmp(file + 8, "WAVE", 4)) fail("no WAV file");

  /* Its chunks each have a name and a length. The samples are changed where they lie. */
  int fits = 0, found = 0;
  for (size_t at = 12, length; at + 8 <= size; at += 8 + length + length % 2) {
    unsigned char *content = file + at + 8;
    length = little_endian(file + at + 4, 4);
    if (length > size - at - 8) length = size - at - 8;
    if (!memcmp(file + at, "fmt ", 4) && length >= 16)
      fits = little_endian(content + 2, 2) == 1 && little_endian(content + 14, 2) == 16;
    if (!memcmp(file + at, "data", 4) && fits) {
      process(content, length / 2);
      found = 1;
    }
  }
  if (!found) fail("expected one channel of 16 bits");

  FILE *out = fopen(argv[2], "wb");
  if (!out || fwrite(file, 1, size, out) != size || fclose(out)) fail("cannot write the output");
  free(file);
  return 0;
}
