// The instruction sets that this build has and this processor runs.
#pragma once

#include <string>
#include <vector>

#include "layer.h"

namespace rondel {

struct Isa {
  std::string name;
  const Kernels* kernels;
  // Further instructions of AVX-512. No machine has tested them, so they serve only on request.
  bool vnni = false, bfloat16 = false;
};

// Best first, apart from those that serve only on request, which are last.
const std::vector<Isa>& supported_isas();

}  // namespace rondel
