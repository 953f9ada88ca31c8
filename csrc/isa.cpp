#include "isa.h"

#ifdef __x86_64__
#include "x86.h"
#endif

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
    const X86Features cpu = x86_features();
    if (cpu.avx512) found.push_back({"avx512", &avx512::kernels, cpu.vnni, cpu.bfloat16, cpu.amd});
    if (cpu.avx2) found.push_back({"avx2", &avx2::kernels});
#endif
    found.push_back({"baseline", &baseline::kernels});
    return found;
  }();
  return isas;
}

}  // namespace rondel
