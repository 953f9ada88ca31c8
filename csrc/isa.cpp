#include "isa.h"

namespace rondel {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = [] {
    std::vector<Isa> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512vl"))
        found.push_back({"avx512", &avx512::kernels});
      found.push_back({"avx2", &avx2::kernels});
    }
#endif
    found.push_back({"baseline", &baseline::kernels});
    return found;
  }();
  return isas;
}

}  // namespace rondel
