#include "layer.h"

namespace rondel {

CellLayout::CellLayout(Cell cell, Index input, Index hidden, Index projection, bool normed)
    : Layout{cell}, projected(projection > 0), normed(normed), input(input), hidden(hidden) {
  const bool lstm = cell == Cell::lstm, cho = cell == Cell::gru_cho;
  gates = lstm ? 4 : cell == Cell::gru || cho ? 3 : 1;
  stages = projected || cho ? 2 : 1;
  output = projected ? projection : hidden;
  H = padded(hidden);
  R = padded(output);
  width = gates * H;
  state = R + (lstm ? H : 0);
  operands = R + (stages == 2 ? H : 0);
  products = width + (projected ? R : 0);
  second = cho ? 2 * H : width;
  normed_at = state + width + (cell == Cell::gru ? H : 0);
  record = normed_at + (normed ? 2 * width + kPad : 0);

  inputs = {input};
  outputs = {output};
  const Index units = gates * hidden;
  parameters = {units * input, units * output, units,  units, output * hidden,
                units,         units,          hidden, hidden};
  carried = {{0, output}};
  if (lstm) carried.push_back({R, hidden});
  carried_back = carried;
  recurrent = width * output;
  hoisted = width * input;
  frame = width + input;
}

Weight CellLayout::input_weight(const Parameters& p) const {
  return {p.weight_ih, gates, hidden, input};
}

Weight CellLayout::stage_weight(const Parameters& p, int stage) const {
  if (stage == 0) return {p.weight_hh, second / H, hidden, output};
  if (projected) return {p.weight_hr, 1, output, hidden};
  return {p.weight_hh ? p.weight_hh + 2 * hidden * hidden : nullptr, 1, hidden, hidden};
}

}  // namespace rondel
