// The instruction sets that this build has and this processor runs.
#pragma once

#include <string>
#include <vector>

#include "layer.h"

namespace rondel {

struct Isa {
  std::string name;
  const Kernels* kernels;
  bool vnni = false, bfloat16 = false;  // further instructions of AVX-512
  bool amd = false;
};

// Best first.
const std::vector<Isa>& supported_isas();

}  // namespace rondel
